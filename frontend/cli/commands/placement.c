/* `ntx plan`, `replan` and `up`: the commands that say where things are. */
#include "frontend/cli/commands/commands.h"
#include "frontend/cli/monitor/plan.h"
#include "frontend/cli/output.h"
#include "frontend/cli/setup.h"
#include "frontend/engine/monitor/plan.h"
#include "shared/log.h"

static int report_plan(const struct client *client, const struct options *options,
                       struct err *err) {
    if (is_given(options->json)) return output_json(plan_json(client_model(client)), err);
    plan_print(client_model(client));
    return output_flush(err);
}

int command_plan(struct session *session, const struct options *options, struct err *err) {
    struct client *client = session_connect(session, options, err);
    return client ? report_plan(client, options, err) : -1;
}

static uint64_t new_budget(struct setting setting) {
    return is_given(setting) ? setting.size_bytes : WORK_SIZE_AUTO;
}

int command_replan(struct session *session, const struct options *options, struct err *err) {
    struct client *client = session_connect(session, options, err);
    if (!client) return -1;
    const struct client_progress *bar =
        session_begin_progress(session, "moving weights", PROGRESS_BYTES, 0);
    int status = client_replan(client, new_budget(options->new_vram), new_budget(options->new_ram),
                               bar, err);
    session_end_progress(session);
    return status < 0 ? -1 : report_plan(client, options, err);
}

/* Better now than from every command after minutes of loading. */
static int check_tokenizer(const struct client *client, struct err *err) {
    struct gguf *header = client_read_header(client, err);
    struct tokenizer *tokenizer =
        header ? model_new_tokenizer(header, client_model(client), err) : NULL;
    int status = tokenizer ? 0 : -1;
    tokenizer_free(tokenizer);
    gguf_free(header);
    return status;
}

int command_up(struct session *session, const struct options *options, struct err *err) {
    struct client *client = session_connect(session, options, err);
    if (!client || check_tokenizer(client, err) < 0 || session_await(session, err) < 0) return -1;
    const struct work_model *model = client_model(client);
    if (is_given(options->json) && output_json(plan_json(model), err) < 0) return -1;
    log_note("%s is up; `ntx down` stops it", model->source_name);
    return 0;
}
