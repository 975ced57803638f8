#include "gpuworker/weights/transfer.h"

#include "gpuworker/backend/memory.h"
#include "shared/util.h"

/* What a needed read may find ahead of it, with the unit that crosses the line: 3 ms of a 2.7 GB/s
 * drive, and enough to keep one at work between two polls. */
#define GUESS_WINDOW_BYTES (8 * MIB)
enum { GUESS_POLL_US = 50 }; /* a finished kernel wakes nobody */

int transfers_init(struct transfers *t, struct backend *backend, struct io_client *io,
                   struct err *err) {
    t->backend = backend;
    t->io = io;
    /* The CPU computes on this thread, so the drive must have work for as long as that takes. */
    t->guess_window_bytes = backend->memory_gb_s > 0 ? GUESS_WINDOW_BYTES : UINT64_MAX;
    for (int i = 0; i < TRANSFERS_N_EVENTS; i++)
        if (!(t->landings[i] = backend->ops->event_new(backend, err))) return -1;
    t->idle = backend->ops->event_new(backend, err);
    return t->idle ? 0 : -1;
}

void transfers_fini(struct transfers *t) {
    for (int i = 0; i < TRANSFERS_N_EVENTS && t->landings[i]; i++)
        t->backend->ops->event_free(t->backend, t->landings[i]);
    if (t->idle) t->backend->ops->event_free(t->backend, t->idle);
}

/* Regions */

int transfers_regions_new(struct transfers *t, struct io_region *const *regions, size_t count,
                          struct err *err) {
    return io_regions_new(t->io, regions, count, !t->backend->pins_read_only, err);
}

void transfers_pin(struct transfers *t, const struct io_region *region) {
    memory_pin(t->backend, region->data, region->size_bytes, false);
}

int transfers_region_new(struct transfers *t, struct io_region *region, size_t size_bytes,
                         struct err *err) {
    region->size_bytes = size_bytes;
    if (transfers_regions_new(t, &region, 1, err) < 0) return -1;
    transfers_pin(t, region);
    return 0;
}

void transfers_region_free(struct transfers *t, struct io_region *region) {
    if (region->data) memory_unpin(t->backend, region->data);
    io_region_free(t->io, region);
    *region = (struct io_region){0};
}

/* Reads */

static uint64_t size_of(const struct residency *r) {
    uint64_t total_bytes = 0;
    for (uint32_t i = 0; i < r->n_tensors; i++) total_bytes += r->extents[i].size_bytes;
    return total_bytes;
}

static uint64_t *reading_bytes(struct transfers *t, const struct residency *r) {
    return &t->reading_bytes[r->is_guess ? READ_GUESSED : READ_NEEDED];
}

static int submit(struct transfers *t, struct residency *r, struct err *err) {
    r->next = t->being_read;
    t->being_read = r;
    *reading_bytes(t, r) += size_of(r);
    for (uint32_t i = 0; i < r->n_tensors; i++) {
        size_t at = (size_t)(residency_tensor(r, WORK_TIER_RAM, i) - r->region->data);
        if (io_submit_extent(t->io, &r->reads[i], r->extents[i], r->region,
                             at - io_extent_lead(r->extents[i]), err) < 0)
            return -1;
    }
    return 0;
}

/* The link to `r` among the waiting guesses, or else the end of their list. */
static struct residency **find_guess(struct transfers *t, const struct residency *r) {
    struct residency **link = &t->guesses;
    while (*link && *link != r) link = &(*link)->next;
    return link;
}

static void remove_guess(struct transfers *t, struct residency **link) {
    t->waiting_bytes -= size_of(*link);
    *link = (*link)->next;
}

static int submit_guesses(struct transfers *t, struct err *err) {
    while (t->guesses && t->reading_bytes[READ_NEEDED] == 0 &&
           t->reading_bytes[READ_GUESSED] < t->guess_window_bytes) {
        struct residency *r = t->guesses;
        remove_guess(t, &t->guesses);
        if (submit(t, r, err) < 0) return -1;
    }
    return 0;
}

int transfers_read(struct transfers *t, struct residency *r, const struct io_region *region,
                   enum read_priority priority, struct err *err) {
    r->is_being_read = true;
    r->is_guess = priority == READ_GUESSED;
    r->region = region;
    if (!r->is_guess) return submit(t, r, err);
    r->next = NULL;
    *find_guess(t, NULL) = r;
    t->waiting_bytes += size_of(r);
    return submit_guesses(t, err);
}

bool transfers_cancel(struct transfers *t, struct residency *r) {
    struct residency **link = find_guess(t, r);
    if (!*link) return false;
    remove_guess(t, link);
    r->is_being_read = false;
    return true;
}

uint64_t transfers_backlog_bytes(const struct transfers *t, enum read_priority priority) {
    return t->reading_bytes[READ_NEEDED] + t->reading_bytes[READ_GUESSED] +
           (priority == READ_GUESSED ? t->waiting_bytes : 0);
}

static bool has_arrived(const struct residency *r) {
    for (uint32_t i = 0; i < r->n_tensors; i++)
        if (!r->reads[i].is_done) return false;
    return true;
}

/* Returns whether there were any. */
static bool note_arrivals(struct transfers *t) {
    bool has_any = false;
    for (struct residency **link = &t->being_read, *r; (r = *link);) {
        if (!has_arrived(r)) {
            link = &r->next;
            continue;
        }
        *link = r->next;
        *reading_bytes(t, r) -= size_of(r);
        r->is_being_read = false;
        if (r->on_read) r->on_read(r->owner);
        has_any = true;
    }
    return has_any;
}

int transfers_poll(struct transfers *t, int64_t timeout_us, struct err *err) {
    if (!t->being_read) return 0;
    /* Others poll the same client, so some may have ended unseen. */
    if (io_poll(t->io, note_arrivals(t) ? 0 : timeout_us, err) < 0) {
        t->being_read = NULL; /* the client has failed for good, and no read will end */
        return -1;
    }
    note_arrivals(t);
    return submit_guesses(t, err);
}

int transfers_wait_for_read(struct transfers *t, const struct residency *r, struct err *err) {
    while (r->is_being_read)
        if ((t->being_read ? transfers_poll(t, -1, err) : io_poll(t->io, -1, err)) < 0) return -1;
    return 0;
}

int transfers_wait_for_io(struct transfers *t, const struct io_read *read, struct err *err) {
    while (!read->is_done && t->guesses && t->being_read)
        if (transfers_poll(t, -1, err) < 0) return -1;
    return io_wait(t->io, read, err);
}

int transfers_poll_guesses(struct transfers *t, struct backend_event *event, struct err *err) {
    int is_done = 0;
    while (t->guesses && (is_done = t->backend->ops->query(t->backend, event, err)) == 0)
        if (transfers_poll(t, GUESS_POLL_US, err) < 0) return -1;
    return is_done < 0 ? -1 : 0;
}

/* Copies */

static struct backend_event *landing(const struct transfers *t, uint64_t ticket) {
    return t->landings[ticket % TRANSFERS_N_EVENTS];
}

int transfers_begin(struct transfers *t, struct activity copy, struct err *err) {
    return stopwatch_mark(t->backend->stopwatch, BACKEND_COPY, copy, err);
}

int transfers_end(struct transfers *t, struct err *err) {
    if (transfers_begin(t, (struct activity){.kind = TRACE_NOTHING}, err) < 0) return -1;
    return t->backend->ops->record(t->backend, BACKEND_COPY, landing(t, ++t->n_sent), err);
}

int transfers_copy_bytes(struct transfers *t, void *device, const void *host, size_t size,
                         struct err *err) {
    atomic_fetch_add_explicit(&t->copied_bytes, size, memory_order_relaxed);
    return t->backend->ops->copy(t->backend, device, host, size, err);
}

int transfers_copy(struct transfers *t, struct residency *r, uint8_t *device, struct err *err) {
    r->ticket = t->n_sent + 1;
    if (r->slot_bytes)
        return transfers_copy_bytes(t, device, r->data[WORK_TIER_RAM], r->slot_bytes, err);
    for (uint32_t i = 0; i < r->n_tensors; i++)
        if (transfers_copy_bytes(t, device + r->at[WORK_TIER_VRAM][i],
                                 residency_tensor(r, WORK_TIER_RAM, i), r->extents[i].size_bytes,
                                 err) < 0)
            return -1;
    return 0;
}

void transfers_count_copy(struct transfers *t, uint64_t size_bytes, uint64_t time_ns) {
    atomic_fetch_add_explicit(&t->copied_bytes, size_bytes, memory_order_relaxed);
    stopwatch_count_copy(t->backend->stopwatch, size_bytes, time_ns);
}

int transfers_has_landed(struct transfers *t, uint64_t ticket, struct err *err) {
    if (ticket <= t->n_landed) return 1;
    int is_done = t->backend->ops->query(t->backend, landing(t, ticket), err);
    if (is_done > 0) t->n_landed = ticket;
    return is_done;
}

int transfers_await(struct transfers *t, uint64_t ticket, struct err *err) {
    if (ticket <= t->n_landed) return 0;
    return t->backend->ops->wait(t->backend, BACKEND_COMPUTE, landing(t, ticket), err);
}

int transfers_wait_for_copy(struct transfers *t, uint64_t ticket, struct err *err) {
    if (ticket <= t->n_landed) return 0;
    if (t->backend->ops->sync(t->backend, landing(t, ticket), err) < 0) return -1;
    t->n_landed = ticket;
    return 0;
}

int transfers_sync(struct transfers *t, struct backend_event *event, struct err *err) {
    return stopwatch_sync(t->backend->stopwatch, event, err);
}

int transfers_drain(struct transfers *t, struct err *err) {
    struct backend *b = t->backend;
    for (enum backend_stream stream = BACKEND_COMPUTE; stream <= BACKEND_COPY; stream++)
        if (b->ops->record(b, stream, t->idle, err) < 0 || transfers_sync(t, t->idle, err) < 0)
            return -1;
    t->n_landed = t->n_sent;
    return 0;
}

/* A failed device does not stop the reads, nor a failed client the copies. */
int transfers_settle(struct transfers *t, struct err *err) {
    int result = transfers_drain(t, err);
    while (t->being_read)
        if (transfers_poll(t, -1, err) < 0) return -1;
    return result;
}
