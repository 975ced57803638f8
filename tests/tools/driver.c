/* driver SOCKET: lets tests speak the worker's protocol. tests/support/driver.py is the other end.
 *
 * Each line of standard input is a JSON object with a "command". Each answer is a line of JSON,
 * and after that of "finish" come the step's logits as they lie in memory, so that no bit is lost.
 */
#include <errno.h>
#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "frontend/engine/client.h"
#include "shared/util.h"

/* A step between "begin" and "finish". */
struct flight {
    struct client_call call;
    void *payload; /* NULL while the place is free */
    size_t payload_bytes;
};

struct exchange {
    struct client *client;
    struct flight *flights; /* WORK_MAX_IN_FLIGHT, by ticket */
    const json_t *request;
    json_t *answer;
    void *payload;
    size_t payload_bytes;
};

static json_int_t argument(const struct exchange *x, const char *key) {
    return json_integer_value(json_object_get(x->request, key));
}

/* The caller frees it. */
static int32_t *array_argument(const struct exchange *x, const char *key, uint32_t *count) {
    const json_t *array = json_object_get(x->request, key);
    *count = json_array_size(array);
    int32_t *values = xcalloc(*count + 1, sizeof *values);
    for (uint32_t i = 0; i < *count; i++) values[i] = json_integer_value(json_array_get(array, i));
    return values;
}

static void put(json_t *object, const char *key, uint64_t value) {
    json_object_set_new(object, key, json_integer((json_int_t)value));
}

#define PUT_FIELD(x, record, field) put((x)->answer, #field, (record)->field)

static void put_tiers(struct exchange *x, const char *key, const uint64_t values[WORK_N_TIERS]) {
    json_t *tiers = json_object();
    put(tiers, "vram", values[WORK_TIER_VRAM]);
    put(tiers, "ram", values[WORK_TIER_RAM]);
    put(tiers, "storage", values[WORK_TIER_STORAGE]);
    json_object_set_new(x->answer, key, tiers);
}

static void put_model(struct exchange *x, const struct work_model *model) {
    PUT_FIELD(x, model, n_vocab);
    PUT_FIELD(x, model, n_layers);
    PUT_FIELD(x, model, ctx_size);
    PUT_FIELD(x, model, train_ctx_size);
    PUT_FIELD(x, model, vram_total_bytes);
    PUT_FIELD(x, model, ram_total_bytes);
    PUT_FIELD(x, model, kv_bytes);
    PUT_FIELD(x, model, staging_bytes);
    PUT_FIELD(x, model, kv_tokens);
    PUT_FIELD(x, model, kv_type);
    PUT_FIELD(x, model, draft);
    PUT_FIELD(x, model, n_draft_layers);
    PUT_FIELD(x, model, draft_bytes);
    PUT_FIELD(x, model, n_experts);
    PUT_FIELD(x, model, n_choices);
    PUT_FIELD(x, model, expert_bytes);
    PUT_FIELD(x, model, dense_bytes);
    json_object_set_new(x->answer, "backend", json_string(model->backend));
    json_object_set_new(x->answer, "device", json_string(model->device));
    json_object_set_new(x->answer, "io_method", json_string(model->io_method));

    json_t *skipped = json_array();
    for (uint32_t layer = 0; layer < model->n_layers; layer++)
        if (work_is_skipped(model, layer)) json_array_append_new(skipped, json_integer(layer));
    json_object_set_new(x->answer, "skipped_layers", skipped);

    put_tiers(x, "weight_bytes", model->weight_bytes);
    const float *hits = model->expected_hits;
    json_object_set_new(x->answer, "expected_hits",
                        json_pack("{s:f,s:f,s:f}", "vram", hits[WORK_TIER_VRAM], "ram",
                                  hits[WORK_TIER_RAM], "storage", hits[WORK_TIER_STORAGE]));
}

static int do_describe(struct exchange *x, struct err *err) {
    (void)err;
    put_model(x, client_model(x->client));
    return 0;
}

static int ask(struct exchange *x, uint32_t kind, struct client_call *call, struct err *err) {
    if (client_submit(x->client, call, (struct work_request){.kind = kind}, err) < 0) return -1;
    return client_wait(x->client, call, err);
}

static int do_await(struct exchange *x, struct err *err) {
    struct client_call call = {0};
    if (ask(x, WORK_AWAIT, &call, err) < 0) return -1;
    put_model(x, &call.reply.model);
    return 0;
}

static int do_stats(struct exchange *x, struct err *err) {
    struct work_stats stats;
    if (client_stats(x->client, &stats, err) < 0) return -1;
    PUT_FIELD(x, &stats, worker_pid);
    PUT_FIELD(x, &stats, ioserver_pid);
    PUT_FIELD(x, &stats, is_loaded);
    PUT_FIELD(x, &stats, n_sequences);
    PUT_FIELD(x, &stats, passes);
    PUT_FIELD(x, &stats, pass_ns);
    PUT_FIELD(x, &stats, nodes);
    PUT_FIELD(x, &stats, h2d_bytes);
    PUT_FIELD(x, &stats, read_bytes);
    PUT_FIELD(x, &stats, draft_passes);
    PUT_FIELD(x, &stats, kv_bytes);
    PUT_FIELD(x, &stats, kv_used_tokens);
    PUT_FIELD(x, &stats, kv_idle_tokens);
    PUT_FIELD(x, &stats, cache_ram_bytes);
    PUT_FIELD(x, &stats, restored_tokens);
    PUT_FIELD(x, &stats, is_saving);
    PUT_FIELD(x, &stats, checkpoint_bytes);
    put_tiers(x, "choices", stats.experts.choices);
    PUT_FIELD(x, &stats.experts, cpu_choices);
    PUT_FIELD(x, &stats.experts, missed_bytes);
    PUT_FIELD(x, &stats.experts, guesses);
    PUT_FIELD(x, &stats.experts, right_guesses);
    return 0;
}

static int do_replan(struct exchange *x, struct err *err) {
    if (client_replan(x->client, argument(x, "vram"), argument(x, "ram"), NULL, err) < 0) return -1;
    return do_describe(x, err);
}

static int do_unload(struct exchange *x, struct err *err) {
    return ask(x, WORK_UNLOAD, &(struct client_call){0}, err);
}

static int do_open(struct exchange *x, struct err *err) {
    struct client_call call = {0};
    uint32_t n_tokens;
    int32_t *tokens = array_argument(x, "tokens", &n_tokens);
    struct client_opening opening = {argument(x, "model"), argument(x, "background"),
                                     .salt = argument(x, "salt")};
    int32_t *marks = array_argument(x, "marks", &opening.n_marks);
    memcpy(opening.marks, marks, opening.n_marks * sizeof *marks);
    int status = client_submit_open(x->client, &call, tokens, n_tokens, &opening, err);
    free(marks);
    free(tokens);
    if (status < 0 || client_wait(x->client, &call, err) < 0) return -1;
    PUT_FIELD(x, &call.reply.opened, sequence);
    PUT_FIELD(x, &call.reply.opened, n_cached);
    return 0;
}

static int do_close(struct exchange *x, struct err *err) {
    return client_close(x->client, argument(x, "sequence"), err);
}

static struct work_node *nodes_argument(const struct exchange *x, uint32_t *n_nodes) {
    uint32_t n_values;
    int32_t *pairs = array_argument(x, "nodes", &n_values);
    *n_nodes = n_values / 2;
    struct work_node *nodes = xcalloc(*n_nodes + 1, sizeof *nodes);
    for (size_t i = 0; i < *n_nodes; i++)
        nodes[i] = (struct work_node){.token = pairs[2 * i], .parent = pairs[2 * i + 1]};
    free(pairs);
    return nodes;
}

/* The payload is the whole rows; or each row's log-sum-exp, and then each row's candidates. */
static void point_at_payload(struct flight *flight, uint32_t n_vocab, struct client_step *step) {
    size_t row_bytes = step->n_top ? sizeof *step->log_sums + step->n_top * sizeof *step->top
                                   : n_vocab * sizeof *step->logits;
    flight->payload_bytes = step->n_rows * row_bytes;
    flight->payload = xcalloc(step->n_rows + 1, row_bytes);
    if (step->n_top) {
        step->log_sums = flight->payload;
        step->top = (struct work_candidate *)(step->log_sums + step->n_rows);
    } else {
        step->logits = flight->payload;
    }
}

static int do_begin(struct exchange *x, struct err *err) {
    struct flight *flight = x->flights;
    while (flight->payload)
        if (++flight == x->flights + WORK_MAX_IN_FLIGHT)
            return err_set(err, EAGAIN, "too many steps are unfinished");
    struct client_step step = {
        .sequence = argument(x, "sequence"),
        .commit = argument(x, "commit"),
        .n_guesses = argument(x, "n_guesses"),
        .n_keep = argument(x, "n_keep"),
        .is_for_mtp = argument(x, "mtp"),
        .n_top = argument(x, "n_top"),
    };
    struct work_node *nodes = nodes_argument(x, &step.n_nodes);
    int32_t *rows = array_argument(x, "rows", &step.n_rows);
    step.nodes = nodes;
    step.rows = rows;
    point_at_payload(flight, client_model(x->client)->n_vocab, &step);

    int status = client_submit_step(x->client, &flight->call, &step, err);
    free(rows);
    free(nodes);
    if (status < 0) {
        free(flight->payload);
        *flight = (struct flight){0};
        return -1;
    }
    if (argument(x, "cancel")) client_cancel(x->client, &flight->call);
    put(x->answer, "ticket", flight - x->flights);
    return 0;
}

static int do_finish(struct exchange *x, struct err *err) {
    uint64_t ticket = argument(x, "ticket");
    if (ticket >= WORK_MAX_IN_FLIGHT || !x->flights[ticket].payload)
        return err_set(err, EINVAL, "no step has this ticket");
    struct flight *flight = &x->flights[ticket];
    if (argument(x, "cancel") && !flight->call.is_done) client_cancel(x->client, &flight->call);
    int status = client_wait(x->client, &flight->call, err);
    x->payload = flight->payload;
    x->payload_bytes = flight->payload_bytes;
    *flight = (struct flight){0};
    return status;
}

static int execute(struct exchange *x, struct err *err) {
    static const struct {
        const char *name;
        int (*run)(struct exchange *x, struct err *err);
    } commands[] = {
        {"describe", do_describe}, {"stats", do_stats},   {"replan", do_replan},
        {"open", do_open},         {"close", do_close},   {"begin", do_begin},
        {"finish", do_finish},     {"unload", do_unload}, {"await", do_await},
    };
    const char *name = json_string_value(json_object_get(x->request, "command"));
    for (size_t i = 0; name && i < ARRAY_SIZE(commands); i++)
        if (strcmp(name, commands[i].name) == 0) return commands[i].run(x, err);
    return err_set(err, EINVAL, "the driver has no such command");
}

static void serve(struct client *client, struct flight *flights, const char *line) {
    json_t *request = json_loads(line, 0, NULL);
    struct exchange x = {
        .client = client, .flights = flights, .request = request, .answer = json_object()};
    struct err err;
    if (execute(&x, &err) < 0) {
        put(x.answer, "code", err.code);
        json_object_set_new(x.answer, "error", json_string(err.text));
    }
    if (x.payload) put(x.answer, "payload_bytes", x.payload_bytes);
    json_dumpf(x.answer, stdout, JSON_COMPACT);
    putchar('\n');
    if (x.payload) fwrite(x.payload, 1, x.payload_bytes, stdout);
    fflush(stdout);
    free(x.payload);
    json_decref(x.answer);
    json_decref(request);
}

int main(int argc, char **argv) {
    if (argc != 2) {
        fputs("usage: driver SOCKET\n", stderr);
        return 2;
    }
    struct err err;
    struct client *client = client_connect(argv[1], &err);
    if (!client) {
        fprintf(stderr, "driver: %s\n", err.text);
        return 1;
    }
    struct flight flights[WORK_MAX_IN_FLIGHT] = {0};
    char *line = NULL;
    size_t capacity = 0;
    while (getline(&line, &capacity, stdin) > 0) serve(client, flights, line);
    free(line);
    client_free(client);
    for (size_t i = 0; i < ARRAY_SIZE(flights); i++) free(flights[i].payload);
    return 0;
}
