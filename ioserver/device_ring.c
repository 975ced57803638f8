#include "ioserver/device_ring.h"

#include <errno.h>
#include <stdlib.h>

#include "ioserver/pace.h"
#include "ioserver/queue.h"
#include "shared/ipc/yield.h"
#include "shared/util.h"

enum {
    MOST_PIECES = 128, /* at the source at once */
    /* A needed read may find one ahead of it. Reads of this size came within 4% of a disk's best
     * rate. */
    GUESS_PIECE_BYTES = 512 << 10,
    /* After so long without news, the peer is stopped or the drive has stalled, and the loop looks
     * only once a millisecond. */
    QUIET_NS = 100000000,
};

struct ring_read {
    struct queue_link link;
    struct device_ring *ring;
    uint32_t number;
    struct io_ring_request request; /* our own copy */
    uint32_t n_sent_extents, sent_bytes, n_pieces;
    bool is_queued;
};

struct device_ring {
    struct io_ring *memory;
    struct ring_owner *owner;
    uv_idle_t polling;
    uv_timer_t dozing;
    int n_handles;
    uint64_t news_ns;

    uint32_t n_taken, n_open, n_pieces;
    struct drive_pace pace;
    struct queue needed, guesses; /* with pieces not yet sent */
    bool is_stopping, has_failed;
    struct err failure;
};

static struct yield_backoff backoff; /* the loop's thread's */

static uint32_t peek(const uint32_t *word) {
    return __atomic_load_n(word, __ATOMIC_ACQUIRE);
}

static void fail(struct device_ring *ring, const struct err *why) {
    if (!ring->has_failed) ring->failure = *why;
    ring->has_failed = true;
    __atomic_store_n(&ring->memory->has_failed, 1, __ATOMIC_RELEASE);
}

/* Requests */

static struct ring_read *read_of(struct queue_link *link) {
    return link ? CONTAINER_OF(link, struct ring_read, link) : NULL;
}

static void end_if_done(struct ring_read *read) {
    struct device_ring *ring = read->ring;
    if (read->is_queued || read->n_pieces) return;
    /* Release: the device then sees the bytes, or that the ring has failed. */
    __atomic_store_n(&ring->memory->ended[read->number % IO_RING_PLACES], read->number,
                     __ATOMIC_RELEASE);
    ring->n_open--;
    free(read);
}

/* A queue is in the order of its ranks, and then of its arrivals. */
static void enqueue(struct device_ring *ring, struct ring_read *read) {
    uint32_t rank = read->request.rank;
    struct queue *queue = rank ? &ring->guesses : &ring->needed;
    read->is_queued = true;
    if (!queue->first || read_of(queue->last)->request.rank <= rank) {
        queue_push(queue, &read->link);
        return;
    }
    struct queue_link **link = &queue->first;
    while (read_of(*link)->request.rank <= rank) link = &(*link)->next;
    read->link.next = *link;
    *link = &read->link;
}

static void dequeue(struct ring_read *read) {
    read->is_queued = false;
    end_if_done(read);
}

static int take_requests(struct device_ring *ring, struct err *err) {
    uint32_t n_new = peek(&ring->memory->n_posted) - ring->n_taken;
    if (n_new > IO_RING_PLACES - ring->n_open)
        return err_set(err, EPROTO, "it put more than %d requests in its ring", IO_RING_PLACES);
    if (n_new) ring->news_ns = now_ns();
    for (; n_new > 0; n_new--, ring->n_open++) {
        struct ring_read *read = xcalloc(1, sizeof *read);
        read->ring = ring;
        read->number = ++ring->n_taken;
        read->request = ring->memory->requests[read->number % IO_RING_PLACES];
        enqueue(ring, read);
    }
    return 0;
}

static void judge_guesses(struct device_ring *ring) {
    struct queue guesses = ring->guesses;
    ring->guesses = (struct queue){0};
    for (struct ring_read *read; (read = read_of(queue_pop(&guesses)));) {
        uint32_t place = read->number % IO_RING_PLACES;
        if (peek(&ring->memory->needed[place]) == read->number) read->request.rank = 0;
        if (read->request.rank && peek(&ring->memory->dropped[place]) == read->number)
            dequeue(read);
        else
            enqueue(ring, read);
    }
}

static int send_piece(struct device_ring *ring, struct queue *queue, uint32_t most_bytes,
                      struct err *err) {
    struct ring_read *read = read_of(queue->first);
    const struct io_ring_extent *extent = &read->request.extents[read->n_sent_extents];
    uint32_t size_bytes = min_u64(extent->size_bytes - read->sent_bytes, most_bytes);
    struct io_request request = {.kind = IO_READ,
                                 .read = {extent->source, read->request.region,
                                          extent->offset + read->sent_bytes,
                                          extent->at + read->sent_bytes, size_bytes, false}};
    if (ring->owner->read(ring->owner, &request, read, err) < 0) return -1;
    ring->n_pieces++;
    pace_begin_read(&ring->pace, size_bytes, read->request.rank > 0);
    read->n_pieces++;
    read->sent_bytes += size_bytes;
    if (read->sent_bytes < extent->size_bytes) return 0;
    read->sent_bytes = 0;
    if (++read->n_sent_extents == IO_RING_EXTENTS) dequeue(read_of(queue_pop(queue)));
    return 0;
}

static void serve(struct device_ring *ring) {
    if (ring->is_stopping || ring->has_failed) return;
    struct err why;
    int result = take_requests(ring, &why);
    judge_guesses(ring);
    pace_update(&ring->pace);
    while (result == 0 && ring->needed.first && ring->n_pieces < MOST_PIECES)
        result = send_piece(ring, &ring->needed, IO_MAX_READ_BYTES, &why);
    while (result == 0 && ring->guesses.first && ring->n_pieces < MOST_PIECES &&
           pace_wants_read(&ring->pace, GUESS_PIECE_BYTES))
        result = send_piece(ring, &ring->guesses, GUESS_PIECE_BYTES, &why);
    if (result == 0) return;
    fail(ring, &why);
    ring->owner->on_nonsense(ring->owner, &why);
}

/* Polling */

static void on_closed(uv_handle_t *handle) {
    struct device_ring *ring = handle->data;
    if (--ring->n_handles == 0) free(ring);
}

static void close_if_drained(struct device_ring *ring) {
    if (!ring->is_stopping || ring->n_pieces || uv_is_closing((uv_handle_t *)&ring->polling))
        return;
    uv_close((uv_handle_t *)&ring->polling, on_closed);
    uv_close((uv_handle_t *)&ring->dozing, on_closed);
    ring->owner->on_stopped(ring->owner, ring->has_failed ? &ring->failure : NULL);
}

static void on_doze(uv_timer_t *handle);

static void on_turn(uv_idle_t *handle) {
    struct device_ring *ring = handle->data;
    if (now_ns() - ring->news_ns > QUIET_NS) {
        uv_idle_stop(handle);
        uv_timer_start(&ring->dozing, on_doze, 1, 1);
    } else {
        yield_or_sleep(&backoff, 1000);
    }
    serve(ring);
}

static void on_doze(uv_timer_t *handle) {
    struct device_ring *ring = handle->data;
    if (now_ns() - ring->news_ns <= QUIET_NS) {
        uv_timer_stop(handle);
        uv_idle_start(&ring->polling, on_turn);
    }
    serve(ring);
}

struct device_ring *device_ring_start(uv_loop_t *loop, struct io_ring *memory, uint32_t n_earlier,
                                      struct ring_owner *owner) {
    struct device_ring *ring = xcalloc(1, sizeof *ring);
    *ring = (struct device_ring){.memory = memory,
                                 .owner = owner,
                                 .n_handles = 2,
                                 .news_ns = now_ns(),
                                 .n_taken = n_earlier};
    uv_idle_init(loop, &ring->polling);
    uv_timer_init(loop, &ring->dozing);
    ring->polling.data = ring->dozing.data = ring;
    uv_idle_start(&ring->polling, on_turn);
    return ring;
}

void device_ring_on_read(struct ring_read *read, uint32_t size_bytes, const struct err *failure) {
    struct device_ring *ring = read->ring;
    if (failure) fail(ring, failure);
    if (!failure) ring->memory->read_bytes += size_bytes;
    ring->news_ns = now_ns();
    ring->n_pieces--;
    pace_end_read(&ring->pace, size_bytes);
    read->n_pieces--;
    end_if_done(read);
    close_if_drained(ring);
}

void device_ring_stop(struct device_ring *ring, bool fails) {
    if (fails) __atomic_store_n(&ring->memory->has_failed, 1, __ATOMIC_RELEASE);
    ring->is_stopping = true;
    for (struct queue_link *link;
         (link = queue_pop(&ring->needed)) || (link = queue_pop(&ring->guesses));)
        dequeue(read_of(link));
    close_if_drained(ring);
}
