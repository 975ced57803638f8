noinst_LIBRARIES += frontend/server/api/libopenai.a
frontend_server_api_libopenai_a_SOURCES = \
	frontend/server/api/openai.h \
	frontend/server/api/answer.c \
	frontend/server/api/body.c \
	frontend/server/api/choice.c frontend/server/api/choice.h \
	frontend/server/api/error.c frontend/server/api/error.h \
	frontend/server/api/fields.c frontend/server/api/fields.h \
	frontend/server/api/form.c frontend/server/api/form.h \
	frontend/server/api/logprobs.c frontend/server/api/logprobs.h \
	frontend/server/api/params.c frontend/server/api/params.h \
	frontend/server/api/request.c frontend/server/api/request.h \
	frontend/server/api/screen.c frontend/server/api/screen.h \
	frontend/server/api/service.c frontend/server/api/service.h
OPENAI_LIBS = frontend/server/api/libopenai.a
