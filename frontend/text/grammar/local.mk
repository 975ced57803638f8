noinst_LIBRARIES += frontend/text/grammar/libgrammar.a
frontend_text_grammar_libgrammar_a_SOURCES = \
	frontend/text/grammar/arena.c frontend/text/grammar/arena.h \
	frontend/text/grammar/fit.c \
	frontend/text/grammar/formats.c frontend/text/grammar/formats.h \
	frontend/text/grammar/grammar.c frontend/text/grammar/grammar.h \
	frontend/text/grammar/graph.c frontend/text/grammar/graph.h \
	frontend/text/grammar/interner.c frontend/text/grammar/interner.h \
	frontend/text/grammar/lark.c frontend/text/grammar/lark.h \
	frontend/text/grammar/matcher.c frontend/text/grammar/matcher.h \
	frontend/text/grammar/number.c frontend/text/grammar/number.h \
	frontend/text/grammar/pattern.c frontend/text/grammar/pattern.h \
	frontend/text/grammar/property.c frontend/text/grammar/property.h \
	frontend/text/grammar/quoted.c frontend/text/grammar/quoted.h \
	frontend/text/grammar/regex.c frontend/text/grammar/regex.h \
	frontend/text/grammar/rules.c frontend/text/grammar/rules.h \
	frontend/text/grammar/scalars.c frontend/text/grammar/scalars.h \
	frontend/text/grammar/scan.h \
	frontend/text/grammar/schema.c frontend/text/grammar/schema.h \
	frontend/text/grammar/sets.c frontend/text/grammar/sets.h \
	frontend/text/grammar/stack.c frontend/text/grammar/stack.h \
	frontend/text/grammar/terms.c frontend/text/grammar/terms.h

# Link $(TEXT_LIBS), $(JANSSON_LIBS) and shared/libshared.a after this.
GRAMMAR_LIBS = frontend/text/grammar/libgrammar.a
