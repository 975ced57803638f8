noinst_LIBRARIES += frontend/text/reply/libreply.a
frontend_text_reply_libreply_a_SOURCES = \
	frontend/text/reply/calls.c frontend/text/reply/calls.h \
	frontend/text/reply/channels.c frontend/text/reply/channels.h \
	frontend/text/reply/deltas.c frontend/text/reply/deltas.h \
	frontend/text/reply/reply.c frontend/text/reply/reply.h \
	frontend/text/reply/style.c

# Link $(GRAMMAR_LIBS) after this.
REPLY_LIBS = frontend/text/reply/libreply.a
