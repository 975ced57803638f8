noinst_LIBRARIES += frontend/chat/libchat.a
frontend_chat_libchat_a_SOURCES = \
	frontend/chat/answer.c frontend/chat/answer.h \
	frontend/chat/conversation.c frontend/chat/conversation.h \
	frontend/chat/dialogue.c frontend/chat/dialogue.h \
	frontend/chat/editor.c frontend/chat/editor.h \
	frontend/chat/entry.c frontend/chat/entry.h \
	frontend/chat/history.c frontend/chat/history.h \
	frontend/chat/replace.c frontend/chat/replace.h
CHAT_LIBS = frontend/chat/libchat.a $(EDIT_LIBS)
