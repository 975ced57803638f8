noinst_LIBRARIES += frontend/text/prompt/libprompt.a
frontend_text_prompt_libprompt_a_SOURCES = \
	frontend/text/prompt/continuation.c frontend/text/prompt/continuation.h \
	frontend/text/prompt/conversation.c frontend/text/prompt/conversation.h \
	frontend/text/prompt/dialect.c frontend/text/prompt/dialect.h \
	frontend/text/prompt/harmony.c frontend/text/prompt/harmony.h \
	frontend/text/prompt/history.c frontend/text/prompt/history.h \
	frontend/text/prompt/infill.c frontend/text/prompt/infill.h \
	frontend/text/prompt/marks.c frontend/text/prompt/marks.h \
	frontend/text/prompt/messages.c frontend/text/prompt/messages.h \
	frontend/text/prompt/scans.c frontend/text/prompt/scans.h \
	frontend/text/prompt/template.c frontend/text/prompt/template.h \
	frontend/text/prompt/members.h \
	frontend/text/prompt/writer.c frontend/text/prompt/writer.h

# Link $(JINJA_LIBS) after this.
PROMPT_LIBS = frontend/text/prompt/libprompt.a $(REPLY_LIBS) $(GRAMMAR_LIBS)
