#include "frontend/server/http/status.h"

#include <stdlib.h>
#include <sys/queue.h>
#include <unistd.h>

#include "frontend/engine/monitor/report.h"
#include "frontend/text/field.h"
#include "shared/util.h"

/* A measurement asks the worker these in turn. The trace rings are kept for the next one. */
enum status_step {
    ASK_IOSERVER_RING,
    ASK_WORKER_RING,
    ASK_STATS_BEFORE, /* and then the interval passes */
    ASK_PLAN,
    ASK_STATS_AFTER,
};

static const struct work_request requests[] = {
    [ASK_IOSERVER_RING] = {.kind = WORK_TRACE_RING, .trace_ring.is_of_ioserver = true},
    [ASK_WORKER_RING] = {.kind = WORK_TRACE_RING},
    [ASK_STATS_BEFORE] = {.kind = WORK_STATS},
    [ASK_PLAN] = {.kind = WORK_DESCRIBE},
    [ASK_STATS_AFTER] = {.kind = WORK_STATS},
};

struct status_waiter {
    LIST_ENTRY(status_waiter) link;
    struct exchange *exchange;
};

struct status {
    const struct model *model;
    LIST_HEAD(, status_waiter) waiters;

    bool is_measuring, is_asking;
    enum status_step step;
    struct client_call call;
    uv_timer_t interval;

    struct daemon_trace_rings trace_rings;
    struct snapshot before, after;
    uint64_t tokens_before;
    struct usage usage;
};

/* Gives every waiter the report, or if that is NULL, the failure. */
static void finish(struct status *status, json_t *report) {
    struct api_error error;
    api_fail(&error, HTTP_UNAVAILABLE, "worker_unresponsive", NULL,
             "ntx-gpuworker gave no report; try again");
    for (struct status_waiter *waiter = LIST_FIRST(&status->waiters), *next; waiter;
         waiter = next) {
        next = LIST_NEXT(waiter, link);
        if (report)
            exchange_respond_json(waiter->exchange, json_incref(report));
        else
            exchange_fail(waiter->exchange, &error);
        free(waiter);
    }
    LIST_INIT(&status->waiters);
    json_decref(report);
    status->is_measuring = false;
}

/* A client has no business with the server's folders. */
static void replace_paths(json_t *plan, const struct model *model) {
    json_object_set_new(plan, "model", field_of_bytes(span_of(model->name)));
    const char *slash = strrchr(client_model(model->client)->draft_name, '/');
    if (slash)
        json_object_set_new(json_object_get(plan, "draft"), "path",
                            field_of_bytes(span_of(slash + 1)));
}

static json_t *new_report(struct status *status) {
    const struct model *model = status->model;
    status->after.model = *client_model(model->client);
    usage_between(&status->usage, &status->before, &status->after);
    json_t *report = report_json_without_processes(&status->usage);
    replace_paths(json_object_get(report, "plan"), model);
    struct generator_load load = generator_load(model->generator);
    double n_tokens = (double)(model->totals.generated_tokens - status->tokens_before);
    /* clang-format off */
    json_object_update_new(report, json_pack("{s:o,s:f,s:I,s:I}",
        "device_name", field_of_bytes(span_of(status->after.model.device)),
        "generated_tok_s", n_tokens / status->usage.interval_s,
        "choices_running", (json_int_t)load.n_running,
        "choices_waiting", (json_int_t)load.n_waiting));
    /* clang-format on */
    return report;
}

/* This process is the one frontend that the verdict may blame. */
static void take_snapshot(const struct status *status, struct snapshot *snapshot) {
    snapshot->stats = status->call.reply.stats;
    snapshot_read_counters(snapshot, &status->trace_rings);
    snapshot->n_frontends = 1;
    snapshot->frontends[0] = process_look(getpid());
}

static void on_reply(struct client_call *call);

static void ask(struct status *status, enum status_step step) {
    struct err ignored; /* the worker is lost, or the channel is full of others' calls */
    status->step = step;
    status->call = (struct client_call){.on_done = on_reply};
    status->is_asking =
        client_submit(status->model->client, &status->call, requests[step], &ignored) == 0;
    if (!status->is_asking) finish(status, NULL);
}

static void begin(struct status *status) {
    const struct daemon_trace_rings *rings = &status->trace_rings;
    status->is_measuring = true;
    ask(status, !rings->ioserver ? ASK_IOSERVER_RING
                : !rings->worker ? ASK_WORKER_RING
                                 : ASK_STATS_BEFORE);
}

static void take_ring(struct status *status, struct trace_ring_reader **ring, int fd) {
    *ring = trace_ring_reader_open(fd, &(struct err){0});
    if (*ring)
        begin(status);
    else
        finish(status, NULL);
}

static void on_interval(uv_timer_t *timer) {
    ask(timer->data, ASK_PLAN);
}

static void advance(struct status *status, int fd) {
    switch (status->step) {
    case ASK_IOSERVER_RING: take_ring(status, &status->trace_rings.ioserver, fd); break;
    case ASK_WORKER_RING: take_ring(status, &status->trace_rings.worker, fd); break;
    case ASK_STATS_BEFORE:
        take_snapshot(status, &status->before);
        status->tokens_before = status->model->totals.generated_tokens;
        uv_timer_start(&status->interval, on_interval, STATUS_INTERVAL_MS, 0);
        break;
    case ASK_PLAN: ask(status, ASK_STATS_AFTER); break;
    case ASK_STATS_AFTER:
        take_snapshot(status, &status->after);
        finish(status, new_report(status));
        break;
    }
}

static void on_reply(struct client_call *call) {
    struct status *status = CONTAINER_OF(call, struct status, call);
    status->is_asking = false;
    int fd = client_take_fd(status->model->client);
    if (call->reply.kind == WORK_DONE)
        advance(status, fd);
    else
        finish(status, NULL);
    if (fd >= 0) close(fd);
}

static void on_gone(void *context) {
    struct status_waiter *waiter = context;
    LIST_REMOVE(waiter, link);
    free(waiter);
}

void status_report(struct status *status, struct exchange *exchange) {
    struct status_waiter *waiter = xcalloc(1, sizeof *waiter);
    waiter->exchange = exchange;
    LIST_INSERT_HEAD(&status->waiters, waiter, link);
    exchange_watch(exchange, &(struct exchange_watcher){.on_gone = on_gone, .context = waiter});
    if (!status->is_measuring) begin(status);
}

struct status *status_open(uv_loop_t *loop, const struct model *model) {
    struct status *status = xcalloc(1, sizeof *status);
    status->model = model;
    uv_timer_init(loop, &status->interval);
    status->interval.data = status;
    return status;
}

static void on_closed(uv_handle_t *timer) {
    free(timer->data);
}

void status_close(struct status *status, json_t *last_report) {
    finish(status, last_report);
    if (status->is_asking) client_abandon(status->model->client, &status->call);
    daemon_trace_rings_fini(&status->trace_rings);
    uv_close((uv_handle_t *)&status->interval, on_closed);
}
