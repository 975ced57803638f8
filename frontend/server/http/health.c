#include "frontend/server/http/health.h"

#include <stdlib.h>
#include <sys/queue.h>

#include "shared/sysfs.h"
#include "shared/util.h"

struct health_waiter {
    LIST_ENTRY(health_waiter) link;
    struct exchange *exchange;
};

struct health {
    struct client *client;
    struct client_call call;
    bool is_asking;
    uint64_t asked_ns;
    uv_timer_t deadline;
    LIST_HEAD(, health_waiter) waiters;
    struct work_stats stats;
};

static void answer(struct exchange *exchange, bool is_well) {
    struct api_error error;
    api_fail(&error, HTTP_UNAVAILABLE, "worker_unresponsive", NULL,
             "ntx-gpuworker does not answer; it may be stopped");
    if (is_well)
        exchange_respond_json(exchange, json_pack("{s:s}", "status", "ok"));
    else
        exchange_fail(exchange, &error);
}

static void answer_all(struct health *health, bool is_well) {
    for (struct health_waiter *waiter = LIST_FIRST(&health->waiters), *next; waiter;
         waiter = next) {
        next = LIST_NEXT(waiter, link);
        answer(waiter->exchange, is_well);
        free(waiter);
    }
    LIST_INIT(&health->waiters);
}

static void on_reply(struct client_call *call) {
    struct health *health = CONTAINER_OF(call, struct health, call);
    health->is_asking = false;
    uv_timer_stop(&health->deadline);
    if (call->reply.kind == WORK_DONE) health->stats = call->reply.stats;
    answer_all(health, call->reply.kind == WORK_DONE);
}

static bool is_stopped(int32_t pid) {
    char *folder = xasprintf("/proc/%d", pid), *status = sysfs_read(folder, "status");
    const char *state = sysfs_after(status, "State:");
    bool is_found = state[strspn(state, " \t")] == 'T';
    free(status);
    free(folder);
    return is_found;
}

static void on_deadline(uv_timer_t *timer) {
    struct health *health = timer->data;
    bool is_silent = now_ns() - health->asked_ns > HEALTH_SILENCE_MS * UINT64_C(1000000);
    answer_all(health, !is_silent && !is_stopped(health->stats.worker_pid));
}

void health_refresh(struct health *health) {
    if (health->is_asking) return;
    struct err ignored; /* the worker is lost, or the channel is full of others' calls */
    health->call = (struct client_call){.on_done = on_reply};
    health->is_asking = client_submit(health->client, &health->call,
                                      (struct work_request){.kind = WORK_STATS}, &ignored) == 0;
    health->asked_ns = now_ns();
}

static void on_gone(void *context) {
    struct health_waiter *waiter = context;
    LIST_REMOVE(waiter, link);
    free(waiter);
}

void health_check(struct health *health, struct exchange *exchange) {
    health_refresh(health);
    if (!health->is_asking) {
        answer(exchange, !client_failure(health->client));
        return;
    }
    if (LIST_EMPTY(&health->waiters))
        uv_timer_start(&health->deadline, on_deadline, HEALTH_PATIENCE_MS, 0);
    struct health_waiter *waiter = xcalloc(1, sizeof *waiter);
    waiter->exchange = exchange;
    LIST_INSERT_HEAD(&health->waiters, waiter, link);
    exchange_watch(exchange, &(struct exchange_watcher){.on_gone = on_gone, .context = waiter});
}

const struct work_stats *health_stats(const struct health *health) {
    return &health->stats;
}

struct health *health_open(uv_loop_t *loop, struct client *client) {
    struct health *health = xcalloc(1, sizeof *health);
    health->client = client;
    uv_timer_init(loop, &health->deadline);
    health->deadline.data = health;
    health_refresh(health); /* for the worker's pid */
    return health;
}

static void on_closed(uv_handle_t *timer) {
    free(timer->data);
}

void health_close(struct health *health) {
    answer_all(health, false);
    if (health->is_asking) client_abandon(health->client, &health->call);
    uv_close((uv_handle_t *)&health->deadline, on_closed);
}
