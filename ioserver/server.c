#include "ioserver/server.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "ioserver/device_ring.h"
#include "ioserver/gather.h"
#include "ioserver/region.h"
#include "shared/log.h"
#include "shared/memory.h"
#include "shared/trace/trace_ring.h"
#include "shared/util.h"

/* A peer outlives its channel for as long as it has handles, tasks or leases. */
struct peer {
    struct io_server *server;
    struct peer *next;
    struct channel *channel;
    uv_poll_t poll;
    uv_idle_t next_turn; /* runs while requests may be left over */
    atomic_bool is_gone;
    int n_handles;
    uint32_t n_tasks, n_leases;
    uint32_t n_ids, first_free_id; /* no id below the second is free, none from the first in use */
    struct lease *leases[IO_MAX_REGIONS];

    /* From the start of its ring until that has stopped. */
    struct ring_owner ring_owner;
    struct device_ring *ring;
    struct lease *ring_lease; /* held as by a read */
    struct task *ring_stop;   /* that waits for its answer, if any */
};

/* A peer's region, from the request to make it until its memory is let go. */
struct lease {
    struct peer *peer;
    uint32_t id;
    enum { LEASE_RESERVING, LEASE_OPEN, LEASE_DRAINING, LEASE_RELEASING } state;
    uint32_t n_reads;
    struct task *task; /* the request that waits for the state to change, if any */
    struct region region;
    int fd; /* from reserving until the reply */
    struct thread_pool_job job;
};

/* A request, until it is answered; or a piece of one in the ring. */
struct task {
    struct peer *peer;
    struct io_request request;
    struct io_reply reply;
    struct lease *lease; /* that a read goes into */
    union {
        struct source_read read;
        struct gather_request gather;
    };
    uint64_t read_start_ns;
    struct ring_read *ring_read; /* that it is a piece of, or NULL */
};

static void drop_peer(struct peer *peer, const struct err *why);

static void free_peer_if_unused(struct peer *peer) {
    if (peer->n_handles == 0 && peer->n_tasks == 0 && peer->n_leases == 0) free(peer);
}

/* Sends the reply, with `fd` unless that is -1, and frees the task. */
static void answer(struct task *task, int fd) {
    struct peer *peer = task->peer;
    struct err err;
    if (!peer->is_gone &&
        channel_send(peer->channel, &task->reply, sizeof task->reply, fd, &err) < 0)
        drop_peer(peer, &err);
    peer->n_tasks--;
    free(task);
}

static void refuse(struct task *task) {
    task->reply.has_failed = true;
    answer(task, -1);
}

/* Regions */

static void end_lease(struct lease *lease) {
    struct peer *peer = lease->peer;
    peer->leases[lease->id] = NULL;
    peer->first_free_id = (uint32_t)min_u64(peer->first_free_id, lease->id);
    peer->n_leases--;
    free(lease);
    free_peer_if_unused(peer);
}

static void run_release(struct thread_pool_job *job) {
    struct lease *lease = CONTAINER_OF(job, struct lease, job);
    struct source *device = lease->peer->server->device;
    if (device) device->ops->detach(device, &lease->region);
    region_release(&lease->region);
}

static void on_released(struct thread_pool_job *job) {
    struct lease *lease = CONTAINER_OF(job, struct lease, job);
    if (lease->task) answer(lease->task, -1);
    end_lease(lease);
}

static void release_if_drained(struct lease *lease) {
    if (lease->state != LEASE_DRAINING || lease->n_reads > 0) return;
    lease->state = LEASE_RELEASING;
    lease->job = (struct thread_pool_job){.run = run_release, .on_done = on_released};
    thread_pool_submit(lease->peer->server->reservers, &lease->job);
}

static void close_lease(struct lease *lease, struct task *task) {
    lease->state = LEASE_DRAINING;
    lease->task = task;
    release_if_drained(lease);
}

static void run_reserve(struct thread_pool_job *job) {
    struct lease *lease = CONTAINER_OF(job, struct lease, job);
    struct source *device = lease->peer->server->device;
    struct err *err = &lease->task->reply.err;
    lease->region.is_for_dma = device != NULL;
    lease->fd = region_reserve(&lease->region, &lease->peer->is_gone, err);
    if (lease->fd < 0 || !device || device->ops->attach(device, &lease->region, err) == 0) return;
    region_release(&lease->region);
    close(lease->fd);
    lease->fd = -1;
}

static void on_reserved(struct thread_pool_job *job) {
    struct lease *lease = CONTAINER_OF(job, struct lease, job);
    if (lease->fd < 0) {
        refuse(lease->task);
        end_lease(lease);
        return;
    }
    lease->task->reply.region = lease->id;
    answer(lease->task, lease->fd);
    close(lease->fd);
    lease->state = LEASE_OPEN;
    if (lease->peer->is_gone) close_lease(lease, NULL);
}

static int new_region(struct task *task, struct err *err) {
    struct peer *peer = task->peer;
    uint64_t size = task->request.new_region.size_bytes;
    if (size == 0 || size % IO_ALIGN != 0 || size > IO_MAX_REGION_BYTES)
        return err_set(err, EINVAL,
                       "cannot make a region of %" PRIu64
                       " bytes: it must be a multiple of %d, up to %s",
                       size, IO_ALIGN, format_size(IO_MAX_REGION_BYTES).text);
    if (peer->n_leases == IO_MAX_REGIONS)
        return err_set(err, ENOSPC, "cannot make more than %d regions", IO_MAX_REGIONS);

    while (peer->leases[peer->first_free_id]) peer->first_free_id++;
    struct lease *lease = xcalloc(1, sizeof *lease);
    *lease = (struct lease){
        .peer = peer,
        .id = peer->first_free_id,
        .state = LEASE_RESERVING,
        .task = task,
        .region = {.size_bytes = size, .is_writable = task->request.new_region.is_writable},
        .job = {.run = run_reserve, .on_done = on_reserved},
    };
    peer->leases[lease->id] = lease;
    peer->n_ids = (uint32_t)max_u64(peer->n_ids, lease->id + 1);
    peer->n_leases++;
    thread_pool_submit(peer->server->reservers, &lease->job);
    return 0;
}

static struct lease *find_lease(const struct peer *peer, uint32_t id, struct err *err) {
    struct lease *lease = id < peer->n_ids ? peer->leases[id] : NULL;
    if (lease && lease->state == LEASE_OPEN) return lease;
    err_format(err, EINVAL, "there is no region %u", id);
    return NULL;
}

static int free_region(struct task *task, struct err *err) {
    struct lease *lease = find_lease(task->peer, task->request.region, err);
    if (!lease) return -1;
    close_lease(lease, task);
    return 0;
}

/* Sources */

static struct source *find_source(const struct io_server *server, uint32_t index, struct err *err) {
    if (index < server->n_sources) return server->sources[index];
    err_format(err, EINVAL, "there is no source %u", index);
    return NULL;
}

static int describe_server(struct task *task) {
    task->reply.server.n_sources = task->peer->server->n_sources;
    task->reply.server.available_bytes = memory_room("").size_bytes;
    answer(task, trace_ring_fd());
    return 0;
}

static int describe_source(struct task *task, struct err *err) {
    const struct source *source = find_source(task->peer->server, task->request.source, err);
    if (!source) return -1;
    task->reply.source = source->info;
    answer(task, -1);
    return 0;
}

static void conclude(struct task *task, const struct err *failure) {
    task->reply.has_failed = failure != NULL;
    if (failure) task->reply.err = *failure;
    answer(task, -1);
}

static void let_go(struct lease *lease) {
    lease->n_reads--;
    release_if_drained(lease);
}

static void on_read_done(struct source_read *read, const struct err *failure) {
    struct task *task = CONTAINER_OF(read, struct task, read);
    struct lease *lease = task->lease;
    trace_ring_end(TRACE_READ, task->read_start_ns, failure ? 0 : read->size_bytes);
    if (task->ring_read) {
        device_ring_on_read(task->ring_read, read->size_bytes, failure);
        free(task);
    } else {
        conclude(task, failure);
    }
    let_go(lease);
}

static bool lies_within(uint64_t start, uint64_t size, uint64_t limit) {
    return start <= limit && size <= limit - start;
}

static int check_read(const struct io_request *request, const struct io_source *source,
                      const struct region *region, struct err *err) {
    uint64_t offset = request->read.offset, at = request->read.at, size = request->read.size_bytes;
    const char *fault = NULL;
    if (size == 0 || size > IO_MAX_READ_BYTES)
        fault = "the size is out of range";
    else if ((offset | at | size) % IO_ALIGN != 0)
        fault = "the read is not aligned";
    else if (!lies_within(offset, size, round_up(source->size_bytes, IO_ALIGN)))
        fault = "that is past its end";
    else if (!lies_within(at, size, region->size_bytes))
        fault = "they do not fit the region";
    if (!fault) return 0;
    return err_set(err, EINVAL, "cannot read %" PRIu64 " bytes at byte %" PRIu64 " of %s: %s", size,
                   offset, source->name, fault);
}

static int start_read(struct task *task, struct err *err) {
    const struct io_request *request = &task->request;
    struct source *source = find_source(task->peer->server, request->read.source, err);
    struct lease *lease = source ? find_lease(task->peer, request->read.region, err) : NULL;
    if (!lease || check_read(request, &source->info, &lease->region, err) < 0) return -1;
    lease->n_reads++;
    task->lease = lease;
    task->read = (struct source_read){.offset = request->read.offset,
                                      .size_bytes = request->read.size_bytes,
                                      .data = lease->region.data + request->read.at,
                                      .dma_address = lease->region.dma_address + request->read.at,
                                      .bypass_cache = request->read.bypass_cache,
                                      .is_abandoned = &task->peer->is_gone,
                                      .on_done = on_read_done};
    task->read_start_ns = trace_ring_begin();
    source->ops->submit(source, &task->read);
    return 0;
}

static void on_gathered(struct gather_request *gather, const struct err *failure) {
    struct task *task = CONTAINER_OF(gather, struct task, gather);
    struct lease *lease = task->lease;
    uint64_t size_bytes = (uint64_t)gather->rows.n_rows * gather->rows.row_bytes;
    trace_ring_end(TRACE_READ, task->read_start_ns, failure ? 0 : size_bytes);
    conclude(task, failure);
    let_go(lease);
}

static int start_gather(struct task *task, struct err *err) {
    const struct io_request *request = &task->request;
    struct io_server *server = task->peer->server;
    struct source *source = find_source(server, request->gather.source, err);
    struct lease *lease = source ? find_lease(task->peer, request->gather.region, err) : NULL;
    if (!lease) return -1;
    task->gather = (struct gather_request){source, &lease->region, request->gather.rows,
                                           &task->peer->is_gone, on_gathered};
    if (gather_check(&task->gather, err) < 0) return -1;
    lease->n_reads++;
    task->lease = lease;
    task->read_start_ns = trace_ring_begin();
    gather_start(server->loop, &task->gather);
    if (server->gathers) busy_poll_beat(server->gathers);
    return 0;
}

/* Rings */

static struct peer *peer_of(struct ring_owner *owner) {
    return CONTAINER_OF(owner, struct peer, ring_owner);
}

static int read_for_ring(struct ring_owner *owner, const struct io_request *request,
                         struct ring_read *read, struct err *err) {
    struct task *task = xcalloc(1, sizeof *task);
    *task = (struct task){.peer = peer_of(owner), .request = *request, .ring_read = read};
    if (start_read(task, err) == 0) return 0;
    free(task);
    return err_wrap(err, "its ring");
}

static void on_ring_nonsense(struct ring_owner *owner, const struct err *why) {
    drop_peer(peer_of(owner), why);
}

static void on_ring_stopped(struct ring_owner *owner, const struct err *failure) {
    struct peer *peer = peer_of(owner);
    struct task *task = peer->ring_stop;
    peer->ring = NULL;
    peer->ring_stop = NULL;
    if (task) conclude(task, failure);
    let_go(peer->ring_lease);
}

/* A writable region is a memfd, which the peer cannot shrink under us. */
static int start_ring(struct task *task, struct err *err) {
    struct peer *peer = task->peer;
    struct lease *lease = find_lease(peer, task->request.ring.region, err);
    if (!lease) return -1;
    if (peer->ring) return err_set(err, EBUSY, "a ring is being served already");
    if (!lease->region.is_writable || lease->region.size_bytes < IO_RING_BYTES)
        return err_set(err, EINVAL, "a ring needs a writable region of %d bytes", IO_RING_BYTES);
    lease->n_reads++;
    peer->ring_lease = lease;
    peer->ring_owner = (struct ring_owner){read_for_ring, on_ring_nonsense, on_ring_stopped};
    peer->ring = device_ring_start(peer->server->loop, (struct io_ring *)lease->region.data,
                                   task->request.ring.n_earlier, &peer->ring_owner);
    answer(task, -1);
    return 0;
}

static int stop_ring(struct task *task, struct err *err) {
    struct peer *peer = task->peer;
    if (!peer->ring || peer->ring_stop) return err_set(err, EINVAL, "no ring is being served");
    peer->ring_stop = task;
    device_ring_stop(peer->ring, false);
    return 0;
}

/* Peers */

/* On success the task has been answered, or will be. */
static int dispatch(struct task *task, struct err *err) {
    switch (task->request.kind) {
    case IO_DESCRIBE: return describe_server(task);
    case IO_SOURCE: return describe_source(task, err);
    case IO_REGION_NEW: return new_region(task, err);
    case IO_REGION_FREE: return free_region(task, err);
    case IO_READ: return start_read(task, err);
    case IO_RING_START: return start_ring(task, err);
    case IO_RING_STOP: return stop_ring(task, err);
    case IO_GATHER: return start_gather(task, err);
    default: return err_set(err, EINVAL, "there is no request of kind %u", task->request.kind);
    }
}

/* Returns as channel_receive does. */
static int serve_one(struct peer *peer, struct err *err) {
    struct io_request request;
    int count = channel_receive(peer->channel, &request, sizeof request, NULL, err);
    if (count <= 0) return count;
    if (peer->n_tasks == IO_MAX_IN_FLIGHT)
        return err_set(err, EPROTO, "it sent more than %d requests at once", IO_MAX_IN_FLIGHT);

    struct task *task = xcalloc(1, sizeof *task);
    task->peer = peer;
    task->request = request;
    task->reply.kind = request.kind;
    task->reply.id = request.id;
    peer->n_tasks++;
    if (dispatch(task, &task->reply.err) < 0) refuse(task);
    return 1;
}

static void on_next_turn(uv_idle_t *handle);

/* A turn is bounded, so that a peer that never stops asking cannot starve the others. */
static void serve(struct peer *peer) {
    enum { REQUESTS_A_TURN = 32 };
    struct err err;
    int count = 1;
    for (int i = 0; i < REQUESTS_A_TURN && count > 0 && !peer->is_gone; i++)
        count = serve_one(peer, &err);
    if (count < 0) drop_peer(peer, &err);
    if (count > 0 && !peer->is_gone)
        uv_idle_start(&peer->next_turn, on_next_turn);
    else
        uv_idle_stop(&peer->next_turn);
}

static void on_next_turn(uv_idle_t *handle) {
    serve(handle->data);
}

static void on_readable(uv_poll_t *handle, int status, int events) {
    (void)status, (void)events;
    serve(handle->data);
}

static void on_handle_closed(uv_handle_t *handle) {
    struct peer *peer = handle->data;
    peer->n_handles--;
    free_peer_if_unused(peer);
}

/* `why` is NULL when the server stops. The peer stays valid until the loop's next turn. */
static void drop_peer(struct peer *peer, const struct err *why) {
    if (why)
        log_line(why->code == EPIPE ? LOG_VERBOSE : LOG_NORMAL, "dropped process %d: %s",
                 channel_peer(peer->channel).pid, why->text);
    peer->is_gone = true;
    struct peer **link = &peer->server->peers;
    while (*link != peer) link = &(*link)->next;
    *link = peer->next;

    uv_close((uv_handle_t *)&peer->poll, on_handle_closed);
    uv_close((uv_handle_t *)&peer->next_turn, on_handle_closed);
    channel_close(peer->channel);
    if (peer->ring) device_ring_stop(peer->ring, true);
    for (uint32_t id = 0; id < peer->n_ids; id++)
        if (peer->leases[id] && peer->leases[id]->state == LEASE_OPEN)
            close_lease(peer->leases[id], NULL);
}

void server_add_peer(struct io_server *server, struct channel *channel) {
    struct peer *peer = xcalloc(1, sizeof *peer);
    int status = uv_poll_init(server->loop, &peer->poll, channel_poll_fd(channel));
    if (status < 0) {
        log_error("cannot watch a client: %s", strerror(-status));
        channel_close(channel);
        free(peer);
        return;
    }
    uv_idle_init(server->loop, &peer->next_turn);
    peer->poll.data = peer->next_turn.data = peer;
    peer->n_handles = 2;
    peer->server = server;
    peer->channel = channel;
    peer->next = server->peers;
    server->peers = peer;
    uv_poll_start(&peer->poll, UV_READABLE, on_readable);
}

void server_drop_peers(struct io_server *server) {
    while (server->peers) drop_peer(server->peers, NULL);
}
