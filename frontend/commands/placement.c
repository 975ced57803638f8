/* `ntx plan`, `replan`, `up` and `status`: the commands that say where things are. */
#include <inttypes.h>
#include <stdio.h>

#include "frontend/cli/output.h"
#include "frontend/commands/commands.h"
#include "frontend/commands/setup.h"
#include "shared/util.h"

static json_t *plan_json(const struct work_model *model) {
    const uint64_t *weights = model->weight_bytes;
    /* clang-format off */
    return json_pack("{s:{s:I,s:I,s:I},s:I,s:I,s:I,s:o,s:o,s:o}",
        "weight_bytes",
            "vram", (json_int_t)weights[WORK_TIER_VRAM],
            "ram", (json_int_t)weights[WORK_TIER_RAM],
            "storage", (json_int_t)weights[WORK_TIER_STORAGE],
        "vram_total_bytes", (json_int_t)model->vram_total_bytes,
        "ram_total_bytes", (json_int_t)model->ram_total_bytes,
        "ctx_size", (json_int_t)model->ctx_size,
        "expected_decode_tok_s", output_json_number(model->expected_decode_tok_s),
        "model", output_json_text(model->source_name),
        "backend", output_json_text(model->backend));
    /* clang-format on */
}

static void print_plan(const struct work_model *model) {
    const uint64_t *weights = model->weight_bytes;
    printf("model      ");
    output_name(model->source_name);
    printf("\ndevice     %s, with --backend %s --io %s\n", model->device, model->backend,
           model->io_method);
    printf("context    %u tokens (trained for %u)\n", model->ctx_size, model->train_ctx_size);
    printf("weights    %s in VRAM, %s in RAM, %s on storage\n",
           format_size(weights[WORK_TIER_VRAM]).text, format_size(weights[WORK_TIER_RAM]).text,
           format_size(weights[WORK_TIER_STORAGE]).text);
    printf("memory     %s of VRAM and %s of RAM, with %s for KV cache and %s for staging\n",
           format_size(model->vram_total_bytes).text, format_size(model->ram_total_bytes).text,
           format_size(model->kv_bytes).text, format_size(model->staging_bytes).text);
    printf("decode     about %.2f tok/s, projected from nominal bandwidths\n",
           model->expected_decode_tok_s);
}

static int report_plan(const struct client *client, const struct options *options,
                       struct err *err) {
    if (is_given(options->json)) return output_json(plan_json(client_model(client)), err);
    print_plan(client_model(client));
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
    struct tokenizer *tokenizer = header ? setup_tokenizer(client, header, err) : NULL;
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

static json_t *status_json(const struct work_model *model, const struct work_stats *stats) {
    /* clang-format off */
    return json_pack("{s:{s:i,s:I,s:I},s:{s:i,s:I,s:I,s:I,s:I,s:b},s:o}",
        "ioserver",
            "pid", stats->ioserver_pid,
            "uid", (json_int_t)stats->ioserver_uid,
            "read_bytes", (json_int_t)stats->read_bytes,
        "gpuworker",
            "pid", stats->worker_pid,
            "uid", (json_int_t)stats->worker_uid,
            "passes", (json_int_t)stats->passes,
            "h2d_bytes", (json_int_t)stats->h2d_bytes,
            "sequences", (json_int_t)stats->n_sequences,
            "loaded", stats->is_loaded != 0,
        "plan", plan_json(model));
    /* clang-format on */
}

int command_status(struct session *session, const struct options *options, struct err *err) {
    struct client *client = session_connect(session, options, err);
    struct work_stats stats;
    if (!client || client_stats(client, &stats, err) < 0) return -1;
    if (is_given(options->json)) return output_json(status_json(client_model(client), &stats), err);
    print_plan(client_model(client));
    printf("ioserver   pid %d, uid %u, %s read\n", stats.ioserver_pid, stats.ioserver_uid,
           format_size(stats.read_bytes).text);
    printf("gpuworker  pid %d, uid %u, %s, %u sequences, %" PRIu64 " passes, %s copied\n",
           stats.worker_pid, stats.worker_uid, stats.is_loaded ? "loaded" : "loading",
           stats.n_sequences, stats.passes, format_size(stats.h2d_bytes).text);
    return output_flush(err);
}
