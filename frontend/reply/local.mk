noinst_LIBRARIES += frontend/reply/libreply.a
frontend_reply_libreply_a_SOURCES = \
	frontend/reply/calls.c frontend/reply/calls.h \
	frontend/reply/channels.c frontend/reply/channels.h \
	frontend/reply/deltas.c frontend/reply/deltas.h \
	frontend/reply/reply.c frontend/reply/reply.h \
	frontend/reply/style.c

# Link $(GRAMMAR_LIBS) after this.
REPLY_LIBS = frontend/reply/libreply.a
