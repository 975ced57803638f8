noinst_LIBRARIES += frontend/cli/chat/libchat.a
frontend_cli_chat_libchat_a_SOURCES = \
	frontend/cli/chat/answer.c frontend/cli/chat/answer.h \
	frontend/cli/chat/conversation.c frontend/cli/chat/conversation.h \
	frontend/cli/chat/dialogue.c frontend/cli/chat/dialogue.h \
	frontend/cli/chat/editor.c frontend/cli/chat/editor.h \
	frontend/cli/chat/entry.c frontend/cli/chat/entry.h \
	frontend/cli/chat/history.c frontend/cli/chat/history.h \
	frontend/cli/chat/settings.c frontend/cli/chat/settings.h \
	frontend/cli/chat/window.c frontend/cli/chat/window.h
CHAT_LIBS = frontend/cli/chat/libchat.a $(EDIT_LIBS)
