noinst_LIBRARIES += frontend/text/jinja/libjinja.a
frontend_text_jinja_libjinja_a_SOURCES = \
	frontend/text/jinja/access.c frontend/text/jinja/access.h \
	frontend/text/jinja/builtin.c frontend/text/jinja/builtin.h \
	frontend/text/jinja/check.c \
	frontend/text/jinja/eval.c frontend/text/jinja/eval.h \
	frontend/text/jinja/filters.c \
	frontend/text/jinja/format.c frontend/text/jinja/format.h \
	frontend/text/jinja/globals.c \
	frontend/text/jinja/jinja.c frontend/text/jinja/jinja.h \
	frontend/text/jinja/lexer.c frontend/text/jinja/lexer.h \
	frontend/text/jinja/loop.c frontend/text/jinja/loop.h \
	frontend/text/jinja/methods.c \
	frontend/text/jinja/operators.c frontend/text/jinja/operators.h \
	frontend/text/jinja/parser.c frontend/text/jinja/parser.h \
	frontend/text/jinja/predicates.c \
	frontend/text/jinja/print.c frontend/text/jinja/print.h \
	frontend/text/jinja/statements.c \
	frontend/text/jinja/str.c frontend/text/jinja/str.h \
	frontend/text/jinja/syntax.h \
	frontend/text/jinja/unicode.c frontend/text/jinja/unicode.h \
	frontend/text/jinja/value.c frontend/text/jinja/value.h \
	frontend/text/jinja/vm.c frontend/text/jinja/vm.h

# Link $(JANSSON_LIBS) and $(TEXT_LIBS) after this.
JINJA_LIBS = frontend/text/jinja/libjinja.a
