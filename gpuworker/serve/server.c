#include "gpuworker/serve/server.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "gpuworker/io/fingerprint.h"
#include "gpuworker/serve/engine.h"
#include "shared/ipc/busy_poll.h"
#include "shared/ipc/daemon.h"
#include "shared/ipc/shm.h"
#include "shared/trace/trace_ring.h"
#include "shared/util.h"

enum { MAX_PEERS = TRACE_RING_PEERS, PROGRESS_PERIOD_MS = 100, REQUESTS_A_TURN = 32 };

struct peer {
    struct work_server *server;
    struct peer *next;
    struct cache_owner owner;
    struct channel *channel;
    uv_poll_t poll;
    bool is_dropped; /* it stays until the engine has stopped writing to its arena */
    bool has_more;   /* than its last turn took */
    bool wants_detail;
    uint32_t n_jobs;
    struct {
        struct job *job;
        uint64_t reported_percent;
    } jobs[WORK_MAX_IN_FLIGHT];
};

struct work_server {
    uv_loop_t *loop;
    const struct settings *settings;
    struct io_client *io;
    uint32_t n_vocab;
    uint64_t ctx_size, draft_ctx_size, kv_tokens; /* as the frontends know them */
    int header_fd;
    size_t header_bytes;
    struct work_fingerprint fingerprint;

    struct engine *engine;
    struct daemon *daemon;
    uv_async_t engine_news;
    uv_timer_t progress_timer;
    uv_idle_t next_turn;
    uv_poll_t ioserver;
    struct busy_poll busy_poll;
    bool is_on_gpu; /* else the kernels need every core */

    struct peer *peers;
    uint32_t n_peers, n_jobs;
    uint64_t last_peer_id;
    bool is_stopping, is_broken;
    bool has_served, has_told; /* a frontend has had a result, or the engine's failure */
    struct err failure;
};

static void stop(void *context);

static void finish_stopping(struct work_server *server) {
    if (!server->is_stopping || server->peers || uv_is_closing((uv_handle_t *)&server->engine_news))
        return;
    engine_free(server->engine);
    server->engine = NULL;
    uv_close((uv_handle_t *)&server->engine_news, NULL);
    uv_close((uv_handle_t *)&server->progress_timer, NULL);
    uv_close((uv_handle_t *)&server->next_turn, NULL);
    busy_poll_close(&server->busy_poll);
}

static void on_peer_closed(uv_handle_t *handle) {
    struct peer *peer = handle->data, **link = &peer->server->peers;
    struct work_server *server = peer->server;
    if (!server->is_stopping)
        engine_submit(server->engine, job_new(&(struct work_request){.kind = JOB_RELEASE},
                                              peer->owner, NULL, 0, NULL));
    while (*link != peer) link = &(*link)->next;
    *link = peer->next;
    server->n_peers--;
    if (peer->wants_detail) trace_ring_want_detail(false);
    trace_ring_peer_left(channel_peer(peer->channel).pid);
    channel_close(peer->channel);
    free(peer);
    finish_stopping(server);
}

/* `why` is what the frontend is told, if it is still there; or NULL. */
static void drop(struct peer *peer, const struct err *why) {
    if (peer->is_dropped) return;
    if (why) log_debug("dropping frontend %d: %s", channel_peer(peer->channel).pid, why->text);
    channel_hang_up(peer->channel, why);
    peer->is_dropped = true;
    uv_poll_stop(&peer->poll);
    for (uint32_t i = 0; i < peer->n_jobs; i++)
        engine_cancel(peer->server->engine, peer->jobs[i].job);
    if (peer->n_jobs == 0) uv_close((uv_handle_t *)&peer->poll, on_peer_closed);
}

static void reply(struct peer *peer, const struct work_reply *message, int fd) {
    struct err err;
    if (!peer->is_dropped && channel_send(peer->channel, message, sizeof *message, fd, &err) < 0)
        drop(peer, &err);
}

static void describe(struct work_server *server, struct work_model *model) {
    uint32_t count;
    const struct io_source *source = io_sources(server->io, &count);
    engine_describe(server->engine, model);
    model->header_bytes = server->header_bytes;
    model->fingerprint = server->fingerprint;
    model->source_device = source->device;
    model->source_inode = source->inode;
    model->source_bytes = source->size_bytes;
    model->source_modified_ns = source->modified_ns;
    snprintf(model->io_method, sizeof model->io_method, "%s", source->method);
    snprintf(model->source_name, sizeof model->source_name, "%s", source->name);
}

static void take_stats(struct work_server *server, struct work_stats *stats) {
    struct engine_state state;
    engine_state(server->engine, &state);
    *stats = state.stats;
    stats->worker_pid = getpid();
    stats->worker_uid = geteuid();
    stats->ioserver_pid = io_peer(server->io).pid;
    stats->ioserver_uid = io_peer(server->io).uid;
    stats->read_bytes = io_read_bytes(server->io);
}

/* At most a hundred messages for a job, so that a frontend suspended with Ctrl-Z keeps its place.
 */
static void on_progress_due(uv_timer_t *timer) {
    struct work_server *server = timer->data;
    struct engine_state state;
    engine_state(server->engine, &state);
    for (struct peer *peer = server->peers; peer; peer = peer->next) {
        for (uint32_t i = 0; i < peer->n_jobs; i++) {
            struct job *job = peer->jobs[i].job;
            bool waits_for_weights = !state.stats.is_loaded || job->request.kind == WORK_REPLAN;
            struct work_reply message = {.kind = WORK_PROGRESS, .id = job->request.id, .err = {0}};
            message.progress.done = waits_for_weights ? state.loaded_bytes : job->done;
            message.progress.total = waits_for_weights ? state.load_bytes : job->total;
            uint64_t percent = 100 * message.progress.done / max_u64(message.progress.total, 1);
            message.progress.is_waiting = job->is_waiting;
            if (message.progress.is_waiting) percent = UINT64_MAX;
            if (percent == peer->jobs[i].reported_percent) continue;
            peer->jobs[i].reported_percent = percent;
            reply(peer, &message, -1);
        }
    }
}

static int submit(struct peer *peer, const struct work_request *request, struct err *err) {
    struct work_server *server = peer->server;
    if (peer->n_jobs == WORK_MAX_IN_FLIGHT)
        return err_set(err, EAGAIN, "%d requests are under way, which is the limit",
                       WORK_MAX_IN_FLIGHT);
    struct job *job =
        job_new(request, peer->owner, channel_arena(peer->channel), server->n_vocab, err);
    if (!job) return -1;
    peer->jobs[peer->n_jobs].job = job;
    peer->jobs[peer->n_jobs++].reported_percent = 0;
    if (server->n_jobs++ == 0)
        uv_timer_start(&server->progress_timer, on_progress_due, PROGRESS_PERIOD_MS,
                       PROGRESS_PERIOD_MS);
    engine_submit(server->engine, job);
    return 0;
}

static void cancel(struct peer *peer, uint32_t id) {
    for (uint32_t i = 0; i < peer->n_jobs; i++)
        if (peer->jobs[i].job->request.id == id)
            engine_cancel(peer->server->engine, peer->jobs[i].job);
}

static int lend_trace_ring(struct peer *peer, const struct work_request *request) {
    if (request->trace_ring.wants_detail && !peer->wants_detail) {
        peer->wants_detail = true;
        trace_ring_want_detail(true);
    }
    return request->trace_ring.is_of_ioserver ? io_trace_ring_fd(peer->server->io)
                                              : trace_ring_fd();
}

static void serve_request(struct peer *peer, const struct work_request *request) {
    struct work_server *server = peer->server;
    struct work_reply answer = {.kind = WORK_DONE, .id = request->id, .err = {0}};
    int fd = -1;
    switch (request->kind) {
    case WORK_DESCRIBE:
        describe(server, &answer.model);
        fd = server->header_fd;
        break;
    case WORK_STATS: take_stats(server, &answer.stats); break;
    case WORK_TRACE_RING: fd = lend_trace_ring(peer, request); break;
    case WORK_CANCEL: cancel(peer, request->cancel.id); break;
    case WORK_AWAIT:
    case WORK_OPEN:
    case WORK_CLOSE:
    case WORK_STEP:
    case WORK_REPLAN:
    case WORK_MEASURE:
    case WORK_UNLOAD:
        if (submit(peer, request, &answer.err) == 0) return;
        answer.kind = WORK_FAILED;
        break;
    default:
        err_format(&answer.err, ENOSYS, "request %u is unknown", request->kind);
        answer.kind = WORK_FAILED;
    }
    reply(peer, &answer, fd);
}

static void on_next_turn(uv_idle_t *handle);

/* A turn is bounded, so that a peer that never stops asking cannot starve the others. */
static void take_turn(struct peer *peer) {
    struct work_request request;
    struct err err;
    int count = 1;
    for (int i = 0; i < REQUESTS_A_TURN && count > 0 && !peer->is_dropped; i++) {
        count = channel_receive(peer->channel, &request, sizeof request, NULL, &err);
        if (count > 0) serve_request(peer, &request);
    }
    if (count < 0) drop(peer, &err);
    peer->has_more = count > 0 && !peer->is_dropped;
    if (peer->has_more) uv_idle_start(&peer->server->next_turn, on_next_turn);
}

static void on_next_turn(uv_idle_t *handle) {
    struct work_server *server = handle->data;
    uv_idle_stop(handle);
    for (struct peer *peer = server->peers; peer; peer = peer->next)
        if (peer->has_more) take_turn(peer);
}

static void on_peer_readable(uv_poll_t *handle, int status, int events) {
    (void)status, (void)events;
    take_turn(handle->data);
}

static void on_peer(void *context, struct channel *channel) {
    struct work_server *server = context;
    struct peer *peer = xcalloc(1, sizeof *peer);
    if (server->n_peers == MAX_PEERS ||
        uv_poll_init(server->loop, &peer->poll, channel_poll_fd(channel)) < 0) {
        struct err why;
        err_format(&why, EAGAIN, "%u frontends are attached, which is the limit", server->n_peers);
        channel_hang_up(channel, &why);
        channel_close(channel);
        free(peer);
        return;
    }
    peer->server = server;
    peer->owner = (struct cache_owner){++server->last_peer_id, {.user = channel_peer(channel).uid}};
    peer->channel = channel;
    peer->poll.data = peer;
    peer->next = server->peers;
    server->peers = peer;
    server->n_peers++;
    trace_ring_peer_joined(channel_peer(channel).pid);
    uv_poll_start(&peer->poll, UV_READABLE, on_peer_readable);
}

static void announce_context(struct work_server *server, const struct peer *cause,
                             const struct work_model *model) {
    if (model->ctx_size == server->ctx_size && model->kv_tokens == server->kv_tokens &&
        model->draft_ctx_size == server->draft_ctx_size)
        return;
    server->draft_ctx_size = model->draft_ctx_size;
    server->ctx_size = model->ctx_size;
    server->kv_tokens = model->kv_tokens;
    struct work_reply news = {.kind = WORK_REPLANNED, .err = {0}};
    news.model = *model;
    for (struct peer *peer = server->peers; peer; peer = peer->next)
        if (peer != cause) reply(peer, &news, -1);
}

static void deliver(struct work_server *server, struct job *job) {
    struct peer *peer = server->peers;
    while (peer->owner.peer != job->owner.peer) peer = peer->next;
    bool has_new_plan = job->request.kind == WORK_REPLAN || job->request.kind == WORK_AWAIT;
    if (has_new_plan && job->reply.kind == WORK_DONE) {
        describe(server, &job->reply.model);
        announce_context(server, peer, &job->reply.model);
    }
    server->has_served |= job->reply.kind == WORK_DONE;
    server->has_told |= job->reply.kind == WORK_FAILED && server->is_broken;
    reply(peer, &job->reply, -1);

    uint32_t i = 0;
    while (peer->jobs[i].job != job) i++;
    peer->jobs[i] = peer->jobs[--peer->n_jobs];
    if (--server->n_jobs == 0) uv_timer_stop(&server->progress_timer);
    if (peer->is_dropped && peer->n_jobs == 0) uv_close((uv_handle_t *)&peer->poll, on_peer_closed);
}

static void on_engine_news(uv_async_t *handle) {
    struct work_server *server = handle->data;
    struct job_list jobs = engine_collect(server->engine);
    if (!server->is_stopping) server->is_broken = engine_failure(server->engine, &server->failure);
    for (struct job *job; (job = job_pop(&jobs)); job_free(job))
        if (job->request.kind != JOB_RELEASE) deliver(server, job);
    if (server->is_on_gpu) busy_poll_beat(&server->busy_poll);

    /* Under a launcher a frontend is the one to say it, so the worker stays until one has heard. */
    if (server->is_broken && (server->settings->launcher_fd < 0 || server->has_told)) stop(server);
}

/* An engine that is idle, or has all its weights, would not notice. */
static void on_ioserver_gone(uv_poll_t *handle, int status, int events) {
    (void)status, (void)events;
    struct work_server *server = handle->data;
    server->is_broken = true;
    err_format(&server->failure, EPIPE, "ntx-ioserver (process %d) has gone",
               io_peer(server->io).pid);
    stop(server);
}

static int watch_ioserver(struct work_server *server, struct err *err) {
    int status = uv_poll_init(server->loop, &server->ioserver, io_socket(server->io));
    if (status == 0) server->ioserver.data = server;
    if (status == 0) status = uv_poll_start(&server->ioserver, UV_DISCONNECT, on_ioserver_gone);
    return status < 0 ? err_set(err, -status, "cannot watch ntx-ioserver: %s", uv_strerror(status))
                      : 0;
}

static void notify(void *context) {
    uv_async_send(&((struct work_server *)context)->engine_news);
}

static void stop(void *context) {
    struct work_server *server = context;
    if (server->is_stopping) return;
    server->is_stopping = true;
    daemon_close(server->daemon);
    io_ring_abandon(server->io);
    if (server->engine) engine_stop(server->engine);
    if (server->ioserver.data) uv_close((uv_handle_t *)&server->ioserver, NULL);
    for (struct peer *peer = server->peers; peer; peer = peer->next)
        drop(peer, server->is_broken ? &server->failure : NULL);
    finish_stopping(server);
}

struct work_server *server_open(uv_loop_t *loop, const struct settings *settings,
                                struct io_client *io, const struct models *models,
                                struct err *err) {
    struct work_server *server = xcalloc(1, sizeof *server);
    *server = (struct work_server){
        .loop = loop, .settings = settings, .io = io, .n_vocab = models->target->n_vocab};
    const void *header = gguf_header(shards_metadata(models->shards), &server->header_bytes);
    server->header_fd = shm_seal_copy(header, server->header_bytes, err);
    uv_timer_init(loop, &server->progress_timer);
    uv_async_init(loop, &server->engine_news,
                  on_engine_news); /* on a descriptor of the loop's own */
    uv_idle_init(loop, &server->next_turn);
    busy_poll_init(&server->busy_poll, loop);
    server->progress_timer.data = server->engine_news.data = server->next_turn.data = server;

    struct daemon_config config = {.address = settings->address,
                                   .protocol = &work_protocol,
                                   .launcher_fd = settings->launcher_fd,
                                   .context = server,
                                   .on_peer = on_peer,
                                   .on_stop = stop,
                                   .group = settings->group,
                                   .n_peers = &server->n_peers};
    if (server->header_fd >= 0 &&
        fingerprint_take(io, shards_metadata(models->shards), &server->fingerprint, err) == 0 &&
        watch_ioserver(server, err) == 0)
        server->daemon = daemon_open(loop, &config, err);
    if (server->daemon) server->engine = engine_start(settings, io, models, notify, server, err);
    if (server->engine) {
        struct work_model model;
        describe(server, &model);
        server->ctx_size = model.ctx_size;
        server->draft_ctx_size = model.draft_ctx_size;
        server->kv_tokens = model.kv_tokens;
        server->is_on_gpu = work_is_on_gpu(&model);
        return server;
    }

    stop(server);
    uv_run(loop, UV_RUN_DEFAULT);
    server_close(server);
    return NULL;
}

int server_close(struct work_server *server) {
    /* A launcher knows better than we do why the ioserver has gone. */
    if (server->failure.code == EPIPE && server->settings->launcher_fd >= 0)
        server->is_broken = false;
    int result = server->is_broken ? -1 : 0;
    /* Under a launcher a frontend has said it, but the log of daemons that were up should have it
     * too. */
    bool was_up = server->has_served && server->settings->address[0] != '@';
    if (server->is_broken && (server->settings->launcher_fd < 0 || was_up))
        log_error("%s", server->failure.text);
    if (server->header_fd >= 0) close(server->header_fd);
    free(server);
    return result;
}
