#include "frontend/server/models/instance.h"

#include <errno.h>
#include <malloc.h>
#include <stdlib.h>

#include "shared/log.h"
#include "shared/util.h"

static void set_state(struct instance *instance, enum instance_state state) {
    instance->state = state;
    instance->host->on_change(instance->host);
}

static void fail(struct instance *instance, const struct err *why) {
    if (instance->state >= INSTANCE_FAILED) return;
    if (!instance->failure.code)
        err_format(&instance->failure, why->code ? why->code : EIO, "%s", why->text);
    set_state(instance, INSTANCE_FAILED);
}

/* The worker */

static void on_channel(uv_poll_t *handle, int status, int events) {
    (void)status, (void)events;
    struct instance *instance = handle->data;
    struct err lost;
    if (client_dispatch(instance->client, &lost) < 0) fail(instance, &lost);
    if (work_is_on_gpu(client_model(instance->client))) busy_poll_beat(&instance->host->busy_poll);
}

static void on_loaded(struct client_call *call) {
    struct instance *instance = CONTAINER_OF(call, struct instance, call);
    if (call->reply.kind == WORK_FAILED)
        fail(instance, &call->reply.err);
    else if (instance->state == INSTANCE_LOADING)
        set_state(instance, INSTANCE_READY);
}

static int await_weights(struct instance *instance, struct err *err) {
    struct client *client = instance->client;
    int status = uv_poll_init(instance->host->loop, &instance->channel, client_poll_fd(client));
    if (status < 0) return err_set(err, -status, "cannot watch the worker: %s", strerror(-status));
    instance->is_watching = true;
    instance->channel.data = instance;
    uv_poll_start(&instance->channel, UV_READABLE, on_channel);
    instance->budgets = client_model(client)->budgets;
    instance->need = client_model(client)->need;
    instance->call = (struct client_call){.on_done = on_loaded};
    return client_submit(client, &instance->call, (struct work_request){.kind = WORK_AWAIT}, err);
}

static void connect_on_pool(uv_work_t *handle) {
    struct instance *instance = handle->data;
    const struct instance_host *host = instance->host;
    struct err *err = &instance->work_failure;
    instance->client = client_connect(instance->started.worker, err);
    if (instance->client)
        instance->model = host->open(host->open_context, &instance->listed, instance->client, err);
}

static void on_connected(uv_work_t *handle, int status) {
    (void)status;
    struct instance *instance = handle->data;
    if (instance->model && await_weights(instance, &instance->work_failure) == 0)
        set_state(instance, INSTANCE_LOADING);
    else
        fail(instance, &instance->work_failure);
}

static void end_shrinking(struct instance *instance, const struct err *failure) {
    if (failure) {
        log_debug("%s keeps all its memory: %s", instance->listed.name, failure->text);
        instance->need = instance->budgets;
    }
    instance->budgets = instance->need;
    instance->is_shrinking = false;
    instance->host->on_change(instance->host);
}

static void on_shrunk(struct client_call *call) {
    end_shrinking(CONTAINER_OF(call, struct instance, call),
                  call->reply.kind == WORK_FAILED ? &call->reply.err : NULL);
}

static uint64_t or_unchanged(uint64_t size_bytes) {
    return size_bytes ? size_bytes : WORK_SIZE_AUTO;
}

void instance_shrink(struct instance *instance) {
    struct work_request request = {WORK_REPLAN, .replan = {or_unchanged(instance->need.vram_bytes),
                                                           or_unchanged(instance->need.ram_bytes)}};
    struct err err;
    instance->is_shrinking = true;
    instance->call = (struct client_call){.on_done = on_shrunk};
    if (client_submit(instance->client, &instance->call, request, &err) < 0)
        end_shrinking(instance, &err);
}

/* The launcher */

/* Once there is a client, that notices the daemons' end by itself. The launcher knows the cause. */
static void on_report(void *context, const union launch_answer *answer) {
    struct instance *instance = context;
    if (answer && answer->report.err.code) {
        err_adopt(&instance->failure, &answer->report.err);
    } else if (answer && instance->state == INSTANCE_STARTING) {
        instance->started = answer->report;
        instance->work.data = instance;
        set_state(instance, INSTANCE_CONNECTING);
        uv_queue_work(instance->host->loop, &instance->work, connect_on_pool, on_connected);
    } else if (!answer) {
        launch_close(instance->launch);
        instance->launch = NULL;
        struct err err;
        err_format(&err, EPIPE, "its daemons were stopped while they started");
        if (instance->state == INSTANCE_STARTING) fail(instance, &err);
        if (instance->state == INSTANCE_STOPPING) set_state(instance, INSTANCE_ENDED);
    }
}

struct instance *instance_start(struct instance_host *host, const struct launch_model *listed,
                                struct work_memory budgets) {
    struct instance *instance = xcalloc(1, sizeof *instance);
    instance->host = host;
    instance->listed = *listed;
    struct launch_request request = {LAUNCH_START, .budgets = budgets};
    memcpy(request.source, listed->source, sizeof request.source);
    struct err err;
    instance->launch =
        launch_open(host->loop, host->launcher_fd, &request, on_report, instance, &err);
    if (!instance->launch) fail(instance, &err);
    return instance;
}

void instance_stop(struct instance *instance) {
    if (instance->state >= INSTANCE_STOPPING) return;
    if (instance->is_watching) uv_poll_stop(&instance->channel);
    model_free(instance->model);
    client_free(instance->client);
    instance->model = NULL;
    instance->client = NULL;
    malloc_trim(0);
    if (instance->launch) launch_stop(instance->launch);
    set_state(instance, instance->launch ? INSTANCE_STOPPING : INSTANCE_ENDED);
}

static void on_closed(uv_handle_t *handle) {
    free(handle->data);
}

void instance_free(struct instance *instance) {
    if (!instance) return;
    launch_close(instance->launch);
    instance->launch = NULL;
    while (instance->state == INSTANCE_CONNECTING) uv_run(instance->host->loop, UV_RUN_ONCE);
    bool is_watching = instance->is_watching;
    instance_stop(instance);
    if (is_watching)
        uv_close((uv_handle_t *)&instance->channel, on_closed);
    else
        free(instance);
}
