#include "frontend/server/http/metrics.h"

#include <inttypes.h>
#include <stdlib.h>

#include "shared/util.h"

#define NS_PER_S 1e9

static void append_new(struct buffer *text, char *lines) {
    buffer_append(text, span_of(lines));
    free(lines);
}

static void describe(struct buffer *text, const char *name, const char *help) {
    const char *type = strstr(name, "_total") ? "counter" : "gauge";
    append_new(text, xasprintf("# HELP ntx_%s %s\n# TYPE ntx_%s %s\n", name, help, name, type));
}

static void write_requests(struct buffer *text, const uint64_t *n_requests) {
    describe(text, "requests_total", "HTTP requests by outcome; 499 means that the client left.");
    for (unsigned status = 0; status < HTTP_STATUS_END; status++)
        if (n_requests[status] || status == HTTP_OK)
            append_new(text, xasprintf("ntx_requests_total{code=\"%u\"} %" PRIu64 "\n", status,
                                       n_requests[status]));
}

static void write_experts(struct buffer *text, const struct work_expert_stats *experts) {
    static const char *const tiers[WORK_N_TIERS] = {"vram", "ram", "storage"};
    describe(text, "expert_choices_total",
             "Uses of an expert by a token, by the tier that had it.");
    for (int tier = 0; tier < WORK_N_TIERS; tier++)
        append_new(text, xasprintf("ntx_expert_choices_total{tier=\"%s\"} %" PRIu64 "\n",
                                   tiers[tier], experts->choices[tier]));
    describe(text, "expert_cpu_choices_total", "Those that missed VRAM and went to the CPU.");
    append_new(text, xasprintf("ntx_expert_cpu_choices_total %" PRIu64 "\n", experts->cpu_choices));
}

void metrics_add_model(struct metrics *metrics, const struct model *model) {
    struct generator_load load = generator_load(model->generator);
    metrics->load.n_running += load.n_running;
    metrics->load.n_waiting += load.n_waiting;
    metrics->load.n_preemptions += load.n_preemptions;
    model_totals_add(&metrics->totals, &model->totals);
}

void metrics_write(const struct metrics *metrics, struct buffer *text) {
    const struct generator_load *load = &metrics->load;
    const struct model_totals *totals = &metrics->totals;
    const struct {
        const char *name;
        double value;
        const char *help;
    } series[] = {
        {"connections", metrics->n_connections, "Open connections."},
        {"choices_running", load->n_running, "Choices that hold room in the KV cache."},
        {"choices_waiting", load->n_waiting, "Choices that wait for room."},
        {"preemptions_total", load->n_preemptions, "Times that a choice gave up its room."},
        {"prompt_tokens_total", totals->prompt_tokens, "Prompt tokens of finished choices."},
        {"cached_tokens_total", totals->cached_tokens, "Those of them that were cached."},
        {"generated_tokens_total", totals->generated_tokens, "Tokens generated."},
        {"queue_seconds_total", totals->queue_ns / NS_PER_S, "Time that finished choices waited."},
        {"prefill_seconds_total", totals->prefill_ns / NS_PER_S, "Their time to the first token."},
        {"decode_seconds_total", totals->decode_ns / NS_PER_S,
         "Their time from there to the last."},
        {"decode_passes_total", totals->decode_passes, "Their passes of the model in that time."},
        {"unloads_total", metrics->n_unloads, "Times that a model gave its memory back."},
    };
    write_requests(text, metrics->n_requests);
    for (size_t i = 0; i < ARRAY_SIZE(series); i++) {
        describe(text, series[i].name, series[i].help);
        append_new(text, xasprintf("ntx_%s %.15g\n", series[i].name, series[i].value));
    }
    if (metrics->experts) write_experts(text, metrics->experts);
}
