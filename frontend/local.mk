noinst_LIBRARIES += frontend/engine/libengine.a frontend/cli/libcli.a
frontend_engine_libengine_a_SOURCES = \
	frontend/engine/client.c frontend/engine/client.h \
	frontend/engine/logits.c frontend/engine/logits.h \
	frontend/engine/sampler.c frontend/engine/sampler.h

frontend_cli_libcli_a_SOURCES = \
	frontend/cli/attach.c frontend/cli/attach.h \
	frontend/cli/foreign.c frontend/cli/foreign.h \
	frontend/cli/help.c frontend/cli/help.h \
	frontend/cli/limits.c frontend/cli/limits.h \
	frontend/cli/option_list.h \
	frontend/cli/options.c frontend/cli/options.h \
	frontend/cli/outcome.c frontend/cli/outcome.h \
	frontend/cli/output.c frontend/cli/output.h \
	frontend/cli/progress.c frontend/cli/progress.h \
	frontend/cli/question.c frontend/cli/question.h \
	frontend/cli/replace.c frontend/cli/replace.h \
	frontend/cli/result.c frontend/cli/result.h \
	frontend/cli/table.c frontend/cli/table.h \
	frontend/cli/terminal.c frontend/cli/terminal.h
CLI_LIBS = frontend/cli/libcli.a frontend/engine/libengine.a $(TEXT_LIBS) $(JANSSON_LIBS)

bin_PROGRAMS += ntx ntx-frontend

ntx_SOURCES = \
	frontend/launcher/candidates.c frontend/launcher/candidates.h \
	frontend/launcher/child.c frontend/launcher/child.h \
	frontend/launcher/daemons.c frontend/launcher/daemons.h \
	frontend/launcher/down.c frontend/launcher/down.h \
	frontend/launcher/frontend.c frontend/launcher/frontend.h \
	frontend/launcher/library.c frontend/launcher/library.h \
	frontend/launcher/listing.c frontend/launcher/listing.h \
	frontend/launcher/main.c \
	frontend/launcher/models.c frontend/launcher/models.h \
	frontend/launcher/nvidia.c frontend/launcher/nvidia.h \
	frontend/launcher/on_demand.c frontend/launcher/on_demand.h \
	frontend/launcher/prefixes.c frontend/launcher/prefixes.h \
	frontend/launcher/privilege.c frontend/launcher/privilege.h \
	frontend/launcher/show.c frontend/launcher/show.h \
	frontend/launcher/signals.c frontend/launcher/signals.h \
	frontend/launcher/up.c frontend/launcher/up.h \
	frontend/launcher/vet.c frontend/launcher/vet.h
ntx_LDADD = $(DOCTOR_LIBS) $(HUB_LIBS) $(REPLY_LIBS) $(CLI_LIBS) shared/libshared.a $(UV_LIBS) -lm

ntx_frontend_SOURCES = \
	frontend/cli/commands/batch.c \
	frontend/cli/commands/bench.c \
	frontend/cli/commands/chat.c \
	frontend/cli/commands/commands.h \
	frontend/cli/commands/perplexity.c \
	frontend/cli/commands/placement.c \
	frontend/cli/commands/run.c \
	frontend/cli/commands/serve.c \
	frontend/cli/commands/status.c \
	frontend/cli/commands/template.c \
	frontend/cli/commands/tokenize.c \
	frontend/cli/main.c \
	frontend/cli/session.c frontend/cli/session.h \
	frontend/cli/setup.c frontend/cli/setup.h

# Each of these may use those after it.
ntx_frontend_LDADD = $(CHAT_LIBS) $(BATCH_LIBS) $(REPORT_LIBS) frontend/cli/libcli.a \
	$(HTTP_LIBS) $(MODELS_LIBS) $(API_LIBS) $(MONITOR_LIBS) $(TURN_LIBS) \
	shared/libshared.a $(UV_LIBS) -lm

include frontend/text/jinja/local.mk
include frontend/text/prompt/local.mk
include frontend/text/grammar/local.mk
include frontend/text/reply/local.mk
include frontend/engine/speculation/local.mk
include frontend/engine/generation/local.mk
include frontend/engine/turn/local.mk
include frontend/engine/monitor/local.mk
include frontend/server/api/local.mk
include frontend/server/models/local.mk
include frontend/server/http/local.mk
include frontend/server/web/local.mk
include frontend/cli/batch/local.mk
include frontend/cli/chat/local.mk
include frontend/cli/monitor/local.mk
include frontend/libntx/local.mk
