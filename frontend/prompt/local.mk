noinst_LIBRARIES += frontend/prompt/libprompt.a
frontend_prompt_libprompt_a_SOURCES = \
	frontend/prompt/conversation.c frontend/prompt/conversation.h \
	frontend/prompt/harmony.c frontend/prompt/harmony.h \
	frontend/prompt/template.c frontend/prompt/template.h

# Link $(JINJA_LIBS) after this.
PROMPT_LIBS = frontend/prompt/libprompt.a
