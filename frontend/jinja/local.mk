noinst_LIBRARIES += frontend/jinja/libjinja.a
frontend_jinja_libjinja_a_SOURCES = \
	frontend/jinja/access.c frontend/jinja/access.h \
	frontend/jinja/builtin.c frontend/jinja/builtin.h \
	frontend/jinja/check.c \
	frontend/jinja/eval.c frontend/jinja/eval.h \
	frontend/jinja/filters.c \
	frontend/jinja/format.c frontend/jinja/format.h \
	frontend/jinja/globals.c \
	frontend/jinja/jinja.c frontend/jinja/jinja.h \
	frontend/jinja/lexer.c frontend/jinja/lexer.h \
	frontend/jinja/loop.c frontend/jinja/loop.h \
	frontend/jinja/methods.c \
	frontend/jinja/operators.c frontend/jinja/operators.h \
	frontend/jinja/parser.c frontend/jinja/parser.h \
	frontend/jinja/predicates.c \
	frontend/jinja/print.c frontend/jinja/print.h \
	frontend/jinja/statements.c \
	frontend/jinja/str.c frontend/jinja/str.h \
	frontend/jinja/syntax.h \
	frontend/jinja/unicode.c frontend/jinja/unicode.h \
	frontend/jinja/value.c frontend/jinja/value.h \
	frontend/jinja/vm.c frontend/jinja/vm.h

# Link $(JANSSON_LIBS) and $(TEXT_LIBS) after this.
JINJA_LIBS = frontend/jinja/libjinja.a
