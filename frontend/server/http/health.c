#include "frontend/server/http/health.h"

#include <stdlib.h>

#include "shared/sysfs.h"
#include "shared/util.h"

struct health {
    struct client *client;
    struct client_call call;
    bool is_asking;
    uint64_t asked_ns;
    struct work_stats stats;
};

static void on_reply(struct client_call *call) {
    struct health *health = CONTAINER_OF(call, struct health, call);
    health->is_asking = false;
    if (call->reply.kind == WORK_DONE) health->stats = call->reply.stats;
}

static bool is_stopped(int32_t pid) {
    char *folder = xasprintf("/proc/%d", pid), *status = sysfs_read(folder, "status");
    const char *state = sysfs_after(status, "State:");
    bool is_found = state[strspn(state, " \t")] == 'T';
    free(status);
    free(folder);
    return is_found;
}

void health_refresh(struct health *health) {
    if (health->is_asking) return;
    struct err ignored; /* the worker is lost, or the channel is full of others' calls */
    health->call = (struct client_call){.on_done = on_reply};
    health->is_asking = client_submit(health->client, &health->call,
                                      (struct work_request){.kind = WORK_STATS}, &ignored) == 0;
    health->asked_ns = now_ns();
}

int health_check(struct health *health, struct api_error *error) {
    health_refresh(health);
    bool is_silent = now_ns() - health->asked_ns > HEALTH_SILENCE_MS * UINT64_C(1000000);
    const char *stalled = NULL;
    if (client_failure(health->client) || is_silent || is_stopped(health->stats.worker_pid))
        stalled = "ntx-gpuworker";
    else if (is_stopped(health->stats.ioserver_pid))
        stalled = "ntx-ioserver";
    if (!stalled) return 0;
    return api_fail(error, HTTP_UNAVAILABLE, "worker_unresponsive", NULL,
                    "%s does not answer; it may be stopped", stalled);
}

const struct work_stats *health_stats(const struct health *health) {
    return &health->stats;
}

struct health *health_open(struct client *client) {
    struct health *health = xcalloc(1, sizeof *health);
    health->client = client;
    health_refresh(health); /* for the daemons' pids */
    return health;
}

void health_close(struct health *health) {
    if (health->is_asking) client_abandon(health->client, &health->call);
    free(health);
}
