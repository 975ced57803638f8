#include "gpuworker/io/client.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "shared/ipc/shm.h"
#include "shared/util.h"

enum {
    /* Reads leave this many calls to the rest: twice the threads that can reserve regions. */
    MAX_CONTROL_CALLS = 32,
    MAX_READ_CALLS = IO_MAX_IN_FLIGHT - MAX_CONTROL_CALLS,
    /* With nothing outstanding the only news can be a hang-up, which can wait this long. */
    IDLE_LOOK_NS = 1000000,
};

/* A request that awaits its reply. Its id is its place in the client's table. */
struct call {
    uint32_t kind; /* 0 while the place is free */
    uint64_t size_bytes;
    union {
        struct io_read *read;     /* IO_READ and IO_GATHER */
        struct io_region *region; /* IO_REGION_NEW */
        struct io_source *source; /* IO_SOURCE */
    };
};

struct io_client {
    struct channel *channel;
    struct io_source sources[IO_MAX_SOURCES];
    uint32_t n_sources, first_optional;
    struct err *read_failures[IO_MAX_SOURCES]; /* the first of each optional source, or NULL */
    uint64_t available_at_start, available_now;
    _Atomic uint64_t read_bytes;
    int trace_ring_fd;

    struct call calls[IO_MAX_IN_FLIGHT];
    uint32_t next_id, n_read_calls, n_control_calls;
    struct io_read *first_waiting, *last_waiting; /* with pieces not yet sent */
    uint64_t next_idle_look_ns;

    struct {
        bool is_writable, is_refused;
        struct err refusal;
    } batch; /* of regions being made */

    struct io_region ring_region;
    struct io_ring *_Atomic ring;
    atomic_bool is_ring_abandoned;
    uint32_t n_earlier_requests; /* in it, at its start */
    uint64_t ring_read_bytes;    /* that have been counted */

    bool has_failed;
    struct err failure;
};

void io_ring_abandon(struct io_client *io) {
    /* io_ring_of takes these two in the other order, so one of us sees both. */
    io->is_ring_abandoned = true;
    struct io_ring *ring = io->ring;
    if (ring) __atomic_store_n(&ring->has_failed, 1, __ATOMIC_RELEASE);
}

/* Makes `err` the answer to every later call. */
static int fail(struct io_client *io, const struct err *err) {
    io->has_failed = true;
    io->failure = *err;
    io_ring_abandon(io);
    return -1;
}

static int check_alive(const struct io_client *io, struct err *err) {
    if (!io->has_failed) return 0;
    *err = io->failure;
    return -1;
}

static bool is_read(uint32_t kind) {
    return kind == IO_READ || kind == IO_GATHER;
}

static uint32_t *count_of(struct io_client *io, uint32_t kind) {
    return is_read(kind) ? &io->n_read_calls : &io->n_control_calls;
}

/* The caller has seen that there is room for one more of this kind. */
static int send_call(struct io_client *io, struct call call, struct io_request request,
                     struct err *err) {
    while (io->calls[io->next_id].kind) io->next_id = (io->next_id + 1) % IO_MAX_IN_FLIGHT;
    request.kind = call.kind;
    request.id = io->next_id;
    if (channel_send(io->channel, &request, sizeof request, -1, err) < 0) return fail(io, err);
    io->calls[request.id] = call;
    ++*count_of(io, call.kind);
    return 0;
}

static int send_piece(struct io_client *io, struct io_read *read, struct err *err) {
    uint64_t size = read->size_bytes - read->sent_bytes;
    struct io_request request;
    if (read->gather) {
        request = (struct io_request){.gather = {read->source, read->region->id, *read->gather}};
    } else {
        size = min_u64(size, IO_MAX_READ_BYTES);
        request = (struct io_request){.read = {.source = read->source,
                                               .region = read->region->id,
                                               .offset = read->offset + read->sent_bytes,
                                               .at = read->at + read->sent_bytes,
                                               .size_bytes = (uint32_t)round_up(size, IO_ALIGN),
                                               .bypass_cache = read->bypass_cache}};
    }
    read->sent_bytes += size;
    struct call call = {read->gather ? IO_GATHER : IO_READ, size, .read = read};
    return send_call(io, call, request, err);
}

static int send_waiting_reads(struct io_client *io, struct err *err) {
    while (io->first_waiting && io->n_read_calls < MAX_READ_CALLS) {
        struct io_read *read = io->first_waiting;
        if (send_piece(io, read, err) < 0) return -1;
        if (read->sent_bytes == read->size_bytes) io->first_waiting = read->next;
    }
    return 0;
}

static void take_piece(struct io_client *io, const struct call *call) {
    call->read->done_bytes += call->size_bytes;
    call->read->is_done = call->read->done_bytes == call->read->size_bytes;
    atomic_fetch_add_explicit(&io->read_bytes, call->size_bytes, memory_order_relaxed);
}

static int take_read(struct io_client *io, const struct call *call, const struct io_reply *reply,
                     struct err *err) {
    uint32_t source = call->read->source;
    if (reply->has_failed && (source < io->first_optional || source >= io->n_sources))
        return err_adopt(err, &reply->err);
    if (reply->has_failed && !io->read_failures[source]) {
        io->read_failures[source] = xcalloc(1, sizeof *err);
        err_adopt(io->read_failures[source], &reply->err);
    }
    take_piece(io, call);
    return 0;
}

static int send_free(struct io_client *io, uint32_t id, struct err *err) {
    return send_call(io, (struct call){.kind = IO_REGION_FREE}, (struct io_request){.region = id},
                     err);
}

/* A region that cannot be had fails its batch, not the client. */
static int take_region(struct io_client *io, struct io_region *region, const struct io_reply *reply,
                       int fd, struct err *err) {
    if (reply->has_failed) {
        if (!io->batch.is_refused) err_adopt(&io->batch.refusal, &reply->err);
        io->batch.is_refused = true;
        return 0;
    }
    int protection = io->batch.is_writable ? PROT_READ | PROT_WRITE : PROT_READ;
    region->id = reply->region;
    region->data = shm_map(fd, region->size_bytes, protection, &io->batch.refusal);
    if (region->data) return 0;
    io->batch.is_refused = true;
    return send_free(io, region->id, err);
}

static int take_description(struct io_client *io, const struct io_reply *reply, int fd,
                            struct err *err) {
    if (reply->server.n_sources == 0 || reply->server.n_sources > IO_MAX_SOURCES)
        return err_set(err, EPROTO, "ntx-ioserver claims to have %u sources",
                       reply->server.n_sources);
    if (io->n_sources == 0) {
        io->n_sources = reply->server.n_sources;
        io->trace_ring_fd = fcntl(fd, F_DUPFD_CLOEXEC, 0);
    }
    io->available_now = reply->server.available_bytes;
    return 0;
}

static void take_source(struct io_source *source, const struct io_reply *reply) {
    *source = reply->source;
    source->name[sizeof source->name - 1] = '\0';
    source->method[sizeof source->method - 1] = '\0';
}

static int take_reply(struct io_client *io, const struct io_reply *reply, int fd, struct err *err) {
    if (reply->id >= IO_MAX_IN_FLIGHT || !reply->kind || reply->kind != io->calls[reply->id].kind)
        return err_set(err, EPROTO, "ntx-ioserver answered a request that was not made");
    struct call call = io->calls[reply->id];
    io->calls[reply->id].kind = 0;
    --*count_of(io, call.kind);

    if (call.kind == IO_REGION_NEW) return take_region(io, call.region, reply, fd, err);
    if (is_read(call.kind)) return take_read(io, &call, reply, err);
    if (reply->has_failed) return err_adopt(err, &reply->err);
    if (call.kind == IO_DESCRIBE) return take_description(io, reply, fd, err);
    if (call.kind == IO_SOURCE) take_source(call.source, reply);
    return 0;
}

/* Returns how many replies there were. */
static int collect(struct io_client *io, struct err *err) {
    for (int n_replies = 0;; n_replies++) {
        struct io_reply reply;
        int fd;
        int result = channel_receive(io->channel, &reply, sizeof reply, &fd, err);
        if (result == 0) return n_replies;
        if (result > 0) result = take_reply(io, &reply, fd, err);
        if (fd >= 0) close(fd);
        if (result < 0) return fail(io, err);
    }
}

static void await_news(const struct io_client *io, int64_t timeout_us) {
    struct timespec timeout = {timeout_us / 1000000, timeout_us % 1000000 * 1000};
    struct pollfd news = {channel_poll_fd(io->channel), POLLIN, 0};
    ppoll(&news, 1, timeout_us < 0 ? NULL : &timeout, NULL);
}

static bool can_skip_look(struct io_client *io) {
    if (io->n_read_calls > 0 || io->n_control_calls > 0) return false;
    uint64_t now = now_ns();
    if (now < io->next_idle_look_ns) return true;
    io->next_idle_look_ns = now + IDLE_LOOK_NS;
    return false;
}

int io_poll(struct io_client *io, int64_t timeout_us, struct err *err) {
    if (check_alive(io, err) < 0) return -1;
    if (timeout_us == 0 && can_skip_look(io)) return 0;
    int n_replies = collect(io, err);
    if (n_replies == 0 && timeout_us != 0) {
        await_news(io, timeout_us);
        n_replies = collect(io, err);
    }
    return n_replies < 0 ? -1 : send_waiting_reads(io, err);
}

static int enqueue(struct io_client *io, struct io_read *read, struct err *err) {
    if (check_alive(io, err) < 0) return -1;
    read->next = NULL;
    read->sent_bytes = read->done_bytes = 0;
    read->is_done = read->size_bytes == 0;
    if (read->is_done) return 0;
    if (io->first_waiting)
        io->last_waiting->next = read;
    else
        io->first_waiting = read;
    io->last_waiting = read;
    return send_waiting_reads(io, err);
}

int io_submit(struct io_client *io, struct io_read *read, struct err *err) {
    read->gather = NULL;
    return enqueue(io, read, err);
}

int io_submit_gather(struct io_client *io, struct io_read *read, const struct io_gather *gather,
                     struct err *err) {
    read->gather = gather;
    read->size_bytes = (uint64_t)gather->n_rows * gather->row_bytes;
    return enqueue(io, read, err);
}

int io_wait(struct io_client *io, const struct io_read *read, struct err *err) {
    while (!read->is_done)
        if (io_poll(io, -1, err) < 0) return -1;
    return check_alive(io, err);
}

/* Polls until at most `most` calls other than reads are unanswered. */
static int settle(struct io_client *io, uint32_t most, struct err *err) {
    while (io->n_control_calls > most)
        if (io_poll(io, -1, err) < 0) return -1;
    return check_alive(io, err);
}

static int await_room(struct io_client *io, struct err *err) {
    return settle(io, MAX_CONTROL_CALLS - 1, err);
}

static int describe(struct io_client *io, struct err *err) {
    if (send_call(io, (struct call){.kind = IO_DESCRIBE}, (struct io_request){0}, err) < 0)
        return -1;
    return settle(io, 0, err);
}

/* Whoever unmaps a region last pays for freeing its pages: let that be the ioserver's threads. */
static void free_regions(struct io_client *io, struct io_region *const *regions, size_t count) {
    struct err err; /* a failure is kept in the client for its next call */
    for (size_t i = 0; i < count; i++) {
        if (!regions[i]->data) continue;
        munmap(regions[i]->data, regions[i]->size_bytes);
        regions[i]->data = NULL;
        if (await_room(io, &err) == 0) send_free(io, regions[i]->id, &err);
    }
    settle(io, 0, &err);
}

void io_region_free(struct io_client *io, struct io_region *region) {
    if (region->data) free_regions(io, &region, 1);
}

/* The ioserver judges one region at a time, and would fill the memory before it refused. */
static int check_total(struct io_client *io, struct io_region *const *regions, size_t count,
                       struct err *err) {
    if (count < 2) return 0;
    uint64_t total = 0;
    for (size_t i = 0; i < count; i++) total += regions[i]->size_bytes;
    if (describe(io, err) < 0) return -1;
    if (total <= io->available_now) return 0;
    return err_set(err, ENOMEM, "cannot reserve %s of memory: only %s is available",
                   format_size(total).text, format_size(io->available_now).text);
}

static int request_regions(struct io_client *io, struct io_region *const *regions, size_t count,
                           struct err *err) {
    for (size_t i = 0; i < count && !io->batch.is_refused; i++) {
        struct call call = {.kind = IO_REGION_NEW, .region = regions[i]};
        struct io_request request = {.new_region = {regions[i]->size_bytes, io->batch.is_writable}};
        if (await_room(io, err) < 0 || send_call(io, call, request, err) < 0) return -1;
    }
    if (settle(io, 0, err) < 0) return -1;
    if (!io->batch.is_refused) return 0;
    *err = io->batch.refusal;
    return -1;
}

int io_regions_new(struct io_client *io, struct io_region *const *regions, size_t count,
                   bool writable, struct err *err) {
    for (size_t i = 0; i < count; i++) regions[i]->data = NULL;
    if (check_alive(io, err) < 0 || check_total(io, regions, count, err) < 0) return -1;
    io->batch.is_writable = writable;
    io->batch.is_refused = false;
    if (request_regions(io, regions, count, err) == 0) return 0;
    free_regions(io, regions, count);
    return -1;
}

struct io_ring *io_ring_of(struct io_client *io, struct err *err) {
    if (io->ring) return io->ring;
    io->ring_region.size_bytes = IO_RING_BYTES;
    if (io_regions_new(io, &(struct io_region *){&io->ring_region}, 1, true, err) < 0) return NULL;
    io->ring = (struct io_ring *)io->ring_region.data;
    if (io->is_ring_abandoned) io_ring_abandon(io);
    return io->ring;
}

int io_ring_start(struct io_client *io, struct err *err) {
    io->n_earlier_requests = io->ring->n_posted;
    struct io_request request = {.ring = {io->ring_region.id, io->n_earlier_requests}};
    if (settle(io, 0, err) < 0) return -1; /* the last stop */
    return send_call(io, (struct call){.kind = IO_RING_START}, request, err);
}

int io_ring_stop(struct io_client *io, struct err *err) {
    if (check_alive(io, err) < 0 ||
        send_call(io, (struct call){.kind = IO_RING_STOP}, (struct io_request){0}, err) < 0)
        return -1;
    if (io->ring->n_posted == io->n_earlier_requests) return 0;
    if (settle(io, 0, err) < 0) return -1;
    atomic_fetch_add_explicit(&io->read_bytes, io->ring->read_bytes - io->ring_read_bytes,
                              memory_order_relaxed);
    io->ring_read_bytes = io->ring->read_bytes;
    if (!__atomic_load_n(&io->ring->has_failed, __ATOMIC_ACQUIRE)) return 0;
    err_format(err, ECANCELED, "the reads were given up, as the worker is stopping");
    return fail(io, err);
}

static int list_sources(struct io_client *io, struct err *err) {
    if (describe(io, err) < 0) return -1;
    io->available_at_start = io->available_now;
    for (uint32_t i = 0; i < io->n_sources; i++) {
        struct call call = {.kind = IO_SOURCE, .source = &io->sources[i]};
        if (await_room(io, err) < 0 ||
            send_call(io, call, (struct io_request){.source = i}, err) < 0)
            return -1;
    }
    return settle(io, 0, err);
}

struct io_client *io_connect(const char *address, struct err *err) {
    struct io_client *io = xcalloc(1, sizeof *io);
    io->trace_ring_fd = -1;
    io->first_optional = IO_MAX_SOURCES;
    io->channel = channel_connect(address, &io_protocol, err);
    if (io->channel && list_sources(io, err) == 0) return io;
    io_close(io);
    return NULL;
}

void io_close(struct io_client *io) {
    if (!io) return;
    if (io->trace_ring_fd >= 0) close(io->trace_ring_fd);
    if (io->ring) munmap(io->ring, IO_RING_BYTES);
    channel_close(io->channel);
    for (uint32_t i = 0; i < io->n_sources; i++) free(io->read_failures[i]);
    free(io);
}

const struct io_source *io_sources(const struct io_client *io, uint32_t *count) {
    *count = io->n_sources;
    return io->sources;
}

void io_make_optional(struct io_client *io, uint32_t first) {
    io->first_optional = first;
}

int io_check_source(const struct io_client *io, uint32_t source, struct err *err) {
    return io->read_failures[source] ? err_adopt(err, io->read_failures[source]) : 0;
}

uint64_t io_memory_available(const struct io_client *io) {
    return io->available_at_start;
}

int io_socket(const struct io_client *io) {
    return channel_socket(io->channel);
}

struct ucred io_peer(const struct io_client *io) {
    return channel_peer(io->channel);
}

int io_trace_ring_fd(const struct io_client *io) {
    return io->trace_ring_fd;
}

uint64_t io_read_bytes(const struct io_client *io) {
    return atomic_load_explicit(&io->read_bytes, memory_order_relaxed);
}
