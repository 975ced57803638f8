noinst_LIBRARIES += frontend/text/reply/libreply.a
frontend_text_reply_libreply_a_SOURCES = \
	frontend/text/reply/ambiguity.c frontend/text/reply/ambiguity.h \
	frontend/text/reply/calls.c frontend/text/reply/calls.h \
	frontend/text/reply/constraint.c frontend/text/reply/constraint.h \
	frontend/text/reply/cursor.c frontend/text/reply/cursor.h \
	frontend/text/reply/deltas.c frontend/text/reply/deltas.h \
	frontend/text/reply/form.c frontend/text/reply/form.h \
	frontend/text/reply/headers.c frontend/text/reply/headers.h \
	frontend/text/reply/keys.c frontend/text/reply/keys.h \
	frontend/text/reply/loose.c frontend/text/reply/loose.h \
	frontend/text/reply/markup.c frontend/text/reply/markup.h \
	frontend/text/reply/parameters.c frontend/text/reply/parameters.h \
	frontend/text/reply/parser.c frontend/text/reply/parser.h \
	frontend/text/reply/replay.c frontend/text/reply/replay.h \
	frontend/text/reply/reply.c frontend/text/reply/reply.h \
	frontend/text/reply/style.c frontend/text/reply/style.h \
	frontend/text/reply/types.c frontend/text/reply/types.h

# Link $(GRAMMAR_LIBS) after this.
REPLY_LIBS = frontend/text/reply/libreply.a
