noinst_LIBRARIES += frontend/libclient.a frontend/cli/libcli.a
frontend_libclient_a_SOURCES = frontend/client.c frontend/client.h

frontend_cli_libcli_a_SOURCES = \
	frontend/cli/attach.c frontend/cli/attach.h \
	frontend/cli/help.c frontend/cli/help.h \
	frontend/cli/options.c frontend/cli/options.h \
	frontend/cli/outcome.c frontend/cli/outcome.h \
	frontend/cli/output.c frontend/cli/output.h \
	frontend/cli/progress.c frontend/cli/progress.h \
	frontend/cli/result.c frontend/cli/result.h \
	frontend/cli/table.c frontend/cli/table.h \
	frontend/cli/terminal.c frontend/cli/terminal.h
CLI_LIBS = frontend/cli/libcli.a frontend/libclient.a $(JANSSON_LIBS) $(TEXT_LIBS)

bin_PROGRAMS += ntx ntx-frontend

ntx_SOURCES = \
	frontend/launcher/child.c frontend/launcher/child.h \
	frontend/launcher/daemons.c frontend/launcher/daemons.h \
	frontend/launcher/down.c frontend/launcher/down.h \
	frontend/launcher/frontend.c frontend/launcher/frontend.h \
	frontend/launcher/library.c frontend/launcher/library.h \
	frontend/launcher/main.c \
	frontend/launcher/models.c frontend/launcher/models.h \
	frontend/launcher/nvidia.c frontend/launcher/nvidia.h \
	frontend/launcher/privilege.c frontend/launcher/privilege.h \
	frontend/launcher/signals.c frontend/launcher/signals.h \
	frontend/launcher/up.c frontend/launcher/up.h
ntx_LDADD = $(DOCTOR_LIBS) $(HUB_LIBS) $(CLI_LIBS) shared/libshared.a $(UV_LIBS) -lm

ntx_frontend_SOURCES = \
	frontend/commands/batch.c \
	frontend/commands/bench.c \
	frontend/commands/chat.c \
	frontend/commands/commands.h \
	frontend/commands/perplexity.c \
	frontend/commands/placement.c \
	frontend/commands/run.c \
	frontend/commands/serve.c \
	frontend/commands/setup.c frontend/commands/setup.h \
	frontend/commands/status.c \
	frontend/commands/template.c \
	frontend/commands/tokenize.c \
	frontend/main.c \
	frontend/session.c frontend/session.h

# Each of these may use those after it.
ntx_frontend_LDADD = $(CHAT_LIBS) $(BATCH_LIBS) $(HTTP_LIBS) $(OPENAI_LIBS) $(GENERATE_LIBS) \
	$(REPLY_LIBS) $(GRAMMAR_LIBS) $(PROMPT_LIBS) $(JINJA_LIBS) $(MONITOR_LIBS) $(CLI_LIBS) \
	shared/libshared.a $(UV_LIBS) -lm

include frontend/jinja/local.mk
include frontend/prompt/local.mk
include frontend/grammar/local.mk
include frontend/reply/local.mk
include frontend/spec/local.mk
include frontend/generate/local.mk
include frontend/openai/local.mk
include frontend/http/local.mk
include frontend/batch/local.mk
include frontend/chat/local.mk
include frontend/monitor/local.mk
include frontend/libntx/local.mk
