noinst_LIBRARIES += frontend/openai/libopenai.a
frontend_openai_libopenai_a_SOURCES = \
	frontend/openai/openai.h \
	frontend/openai/answer.c \
	frontend/openai/body.c \
	frontend/openai/choice.c frontend/openai/choice.h \
	frontend/openai/error.c frontend/openai/error.h \
	frontend/openai/fields.c frontend/openai/fields.h \
	frontend/openai/form.c frontend/openai/form.h \
	frontend/openai/logprobs.c frontend/openai/logprobs.h \
	frontend/openai/params.c frontend/openai/params.h \
	frontend/openai/request.c frontend/openai/request.h \
	frontend/openai/screen.c frontend/openai/screen.h \
	frontend/openai/service.c frontend/openai/service.h
OPENAI_LIBS = frontend/openai/libopenai.a
