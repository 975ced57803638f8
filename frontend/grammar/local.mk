noinst_LIBRARIES += frontend/grammar/libgrammar.a
frontend_grammar_libgrammar_a_SOURCES = \
	frontend/grammar/arena.c frontend/grammar/arena.h \
	frontend/grammar/formats.c frontend/grammar/formats.h \
	frontend/grammar/grammar.c frontend/grammar/grammar.h \
	frontend/grammar/matcher.c frontend/grammar/matcher.h \
	frontend/grammar/number.c frontend/grammar/number.h \
	frontend/grammar/pattern.c frontend/grammar/pattern.h \
	frontend/grammar/pool.c frontend/grammar/pool.h \
	frontend/grammar/quoted.c frontend/grammar/quoted.h \
	frontend/grammar/regex.c frontend/grammar/regex.h \
	frontend/grammar/rules.c frontend/grammar/rules.h \
	frontend/grammar/scalars.c frontend/grammar/scalars.h \
	frontend/grammar/scan.h \
	frontend/grammar/schema.c frontend/grammar/schema.h \
	frontend/grammar/stack.c frontend/grammar/stack.h \
	frontend/grammar/terms.c frontend/grammar/terms.h

# Link $(TEXT_LIBS), $(JANSSON_LIBS) and shared/libshared.a after this.
GRAMMAR_LIBS = frontend/grammar/libgrammar.a
