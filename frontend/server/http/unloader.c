#include "frontend/server/http/unloader.h"

#include <errno.h>
#include <inttypes.h>
#include <malloc.h>
#include <stdlib.h>

#include "shared/log.h"
#include "shared/util.h"

struct unloader {
    struct client *client;
    uint64_t idle_s, n_unloads;
    unsigned n_holds;
    uv_timer_t timer;
    struct client_call call;
    bool is_calling, is_unloaded;
};

static void on_idle(uv_timer_t *timer);

static void start_waiting(struct unloader *unloader) {
    if (unloader->idle_s && unloader->n_holds == 0)
        uv_timer_start(&unloader->timer, on_idle, unloader->idle_s * 1000, 0);
}

/* A worker that is busy has other frontends, so it is asked again later. */
static void note_failure(struct unloader *unloader, const struct err *err) {
    bool is_busy = err->code == EBUSY || err->code == EAGAIN;
    log_line(is_busy ? LOG_VERBOSE : LOG_NORMAL, "cannot unload the model: %s", err->text);
    if (is_busy) start_waiting(unloader);
}

static void on_unloaded(struct client_call *call) {
    struct unloader *unloader = CONTAINER_OF(call, struct unloader, call);
    unloader->is_calling = false;
    if (call->reply.kind == WORK_FAILED) {
        note_failure(unloader, &call->reply.err);
        return;
    }
    unloader->n_unloads++;
    unloader->is_unloaded = unloader->n_holds == 0;
    malloc_trim(0);
    log_note("unloaded the model after %" PRIu64 " s without a request", unloader->idle_s);
}

static void on_idle(uv_timer_t *timer) {
    struct unloader *unloader = timer->data;
    if (unloader->is_calling) {
        start_waiting(unloader);
        return;
    }
    unloader->call = (struct client_call){.on_done = on_unloaded};
    struct work_request request = {.kind = WORK_UNLOAD};
    struct err err;
    unloader->is_calling = client_submit(unloader->client, &unloader->call, request, &err) == 0;
    if (!unloader->is_calling) note_failure(unloader, &err);
}

struct unloader *unloader_open(uv_loop_t *loop, struct client *client, uint64_t idle_s) {
    struct unloader *unloader = xcalloc(1, sizeof *unloader);
    *unloader = (struct unloader){.client = client, .idle_s = idle_s, .n_holds = 1};
    uv_timer_init(loop, &unloader->timer);
    unloader->timer.data = unloader;
    return unloader;
}

static void on_closed(uv_handle_t *timer) {
    free(timer->data);
}

void unloader_close(struct unloader *unloader) {
    if (unloader->is_calling) client_abandon(unloader->client, &unloader->call);
    uv_close((uv_handle_t *)&unloader->timer, on_closed);
}

void unloader_hold(struct unloader *unloader) {
    unloader->n_holds++;
    unloader->is_unloaded = false;
    uv_timer_stop(&unloader->timer);
}

void unloader_release(struct unloader *unloader) {
    unloader->n_holds--;
    start_waiting(unloader);
}

uint64_t unloader_n_unloads(const struct unloader *unloader) {
    return unloader->n_unloads;
}

bool unloader_is_unloaded(const struct unloader *unloader) {
    return unloader->is_unloaded;
}
