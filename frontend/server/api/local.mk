noinst_LIBRARIES += frontend/server/api/libapi.a
frontend_server_api_libapi_a_SOURCES = \
	frontend/server/api/answer.c frontend/server/api/answer.h \
	frontend/server/api/api.h \
	frontend/server/api/body.c \
	frontend/server/api/chat_request.c \
	frontend/server/api/choice.c frontend/server/api/choice.h \
	frontend/server/api/completions_request.c \
	frontend/server/api/custom.c frontend/server/api/custom.h \
	frontend/server/api/describe.c \
	frontend/server/api/error.c frontend/server/api/error.h \
	frontend/server/api/fields.c frontend/server/api/fields.h \
	frontend/server/api/infill.c \
	frontend/server/api/logprobs.c frontend/server/api/logprobs.h \
	frontend/server/api/messages_answer.c \
	frontend/server/api/messages_request.c \
	frontend/server/api/openai_answer.c \
	frontend/server/api/params.c frontend/server/api/params.h \
	frontend/server/api/request.c frontend/server/api/request.h \
	frontend/server/api/responses.h \
	frontend/server/api/responses_answer.c \
	frontend/server/api/responses_request.c \
	frontend/server/api/salt.c frontend/server/api/salt.h \
	frontend/server/api/screen.c frontend/server/api/screen.h \
	frontend/server/api/tokens.c \
	frontend/server/api/tools.c frontend/server/api/tools.h \
	frontend/server/api/transcript.c frontend/server/api/transcript.h

# Link $(TURN_LIBS) after this.
API_LIBS = frontend/server/api/libapi.a $(NETTLE_LIBS)
