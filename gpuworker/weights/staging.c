#include "gpuworker/weights/staging.h"

#include <assert.h>
#include <stdlib.h>

#include "gpuworker/weights/feed.h"
#include "shared/util.h"

enum { MAX_FETCHES = 32 };

/* One trip of one unit through the staging ring. */
struct fetch {
    size_t at, end;
    uint64_t ticket;
    struct backend_event *used;
};

struct staging {
    struct transfers *transfers;
    struct feed *feed; /* NULL if every unit is in RAM */
    uint8_t *data;
    size_t size_bytes;

    /* Counts of fetches, each at most the one before it. Fetch i brings units[i % n_units]. */
    uint64_t n_placed;   /* given room in the ring */
    uint64_t n_copied;   /* wholly on the copy stream */
    uint64_t n_released; /* used by all the kernels that will */
    uint64_t n_retired;  /* the copy stream waits for those kernels, so the room is free again */
    struct fetch fetches[MAX_FETCHES];

    size_t n_units;
    const struct dense *units[];
};

static struct fetch *fetch_at(struct staging *s, uint64_t index) {
    return &s->fetches[index % MAX_FETCHES];
}

static const struct dense *dense_at(const struct staging *s, uint64_t index) {
    return s->units[index % s->n_units];
}

static void start_feed(struct staging *s, const struct io_region *read_ring) {
    const struct unit **stored = xcalloc(s->n_units, sizeof(const struct unit *));
    size_t count = 0;
    for (size_t i = 0; i < s->n_units; i++)
        if (!dense_is_in_ram(s->units[i])) stored[count++] = s->units[i]->unit;
    if (count) s->feed = feed_new(s->transfers, read_ring, stored, count, true);
    free(stored);
}

struct staging *staging_new(struct transfers *transfers, const struct dense *units, size_t n_units,
                            const struct vram_block *memory, const struct io_region *read_ring,
                            struct err *err) {
    struct backend *b = transfers->backend;
    struct staging *s = xcalloc(1, sizeof *s + n_units * sizeof(const struct dense *));
    s->transfers = transfers;
    s->data = memory->data;
    s->size_bytes = memory->size_bytes;
    for (size_t i = 0; i < n_units; i++)
        if (dense_is_streamed(&units[i])) s->units[s->n_units++] = &units[i];
    assert(s->n_units > 0);

    for (struct fetch *fetch = s->fetches; fetch < s->fetches + MAX_FETCHES; fetch++) {
        fetch->used = b->ops->event_new(b, err);
        if (fetch->used) continue;
        staging_free(s);
        return NULL;
    }
    start_feed(s, read_ring);
    return s;
}

void staging_free(struct staging *s) {
    if (!s) return;
    struct backend *b = s->transfers->backend;
    feed_free(s->feed);
    for (struct fetch *fetch = s->fetches; fetch < s->fetches + MAX_FETCHES; fetch++)
        if (fetch->used) b->ops->event_free(b, fetch->used);
    free(s);
}

/* A unit follows the one before it, or wraps to the start. If its successor would then fit on
 * neither side of it, it goes to the far end instead: so neighbours never overlap, and one can
 * always be copied while the other is used. */
static size_t next_place(struct staging *s) {
    size_t size = dense_at(s, s->n_placed)->unit->device_bytes;
    size_t following_size = dense_at(s, s->n_placed + 1)->unit->device_bytes;
    size_t at = s->n_placed ? fetch_at(s, s->n_placed - 1)->end : 0;
    if (at + size > s->size_bytes) return 0;
    if (at + size + following_size > s->size_bytes && following_size > at)
        return s->size_bytes - size;
    return at;
}

static bool has_room(struct staging *s, size_t at, size_t end) {
    if (s->n_placed - s->n_retired == MAX_FETCHES) return false;
    for (uint64_t i = s->n_retired; i < s->n_placed; i++)
        if (at < fetch_at(s, i)->end && fetch_at(s, i)->at < end) return false;
    return true;
}

/* Returns 1 if the next unit got its room, and 0 if a unit that is still needed is in the way. */
static int place(struct staging *s, struct err *err) {
    struct backend *b = s->transfers->backend;
    size_t at = next_place(s), end = at + dense_at(s, s->n_placed)->unit->device_bytes;
    for (; !has_room(s, at, end); s->n_retired++) {
        if (s->n_retired == s->n_released) return 0;
        if (b->ops->wait(b, BACKEND_COPY, fetch_at(s, s->n_retired)->used, err) < 0) return -1;
    }
    struct fetch *fetch = fetch_at(s, s->n_placed++);
    fetch->at = at;
    fetch->end = end;
    return 1;
}

/* Returns 1 if the placed unit is now wholly on the copy stream, and 0 if reads are outstanding. */
static int copy(struct staging *s, struct err *err) {
    const struct dense *dense = dense_at(s, s->n_copied);
    struct fetch *fetch = fetch_at(s, s->n_copied);
    if (dense_is_in_ram(dense)) {
        if (dense_copy(dense, s->transfers, s->data + fetch->at, err) < 0) return -1;
    } else {
        int is_whole = feed_copy(s->feed, s->data + fetch->at, err);
        if (is_whole <= 0) return is_whole;
    }
    fetch->ticket = s->transfers->n_sent;
    s->n_copied++;
    return 1;
}

int staging_pump(struct staging *s, struct err *err) {
    if (s->feed && feed_read(s->feed, err) < 0) return -1;
    int progress;
    do {
        progress = s->n_placed == s->n_copied ? place(s, err) : copy(s, err);
    } while (progress > 0);
    return progress;
}

const uint8_t *staging_acquire(struct staging *s, const struct dense *dense, struct err *err) {
    struct backend *b = s->transfers->backend;
    assert(dense == dense_at(s, s->n_released));
    if (staging_pump(s, err) < 0) return NULL;
    while (s->n_copied == s->n_released)
        if (stopwatch_count_stall(b->stopwatch, err) < 0 || feed_wait(s->feed, err) < 0 ||
            staging_pump(s, err) < 0)
            return NULL;
    struct fetch *fetch = fetch_at(s, s->n_released);
    return transfers_await(s->transfers, fetch->ticket, err) < 0 ? NULL : s->data + fetch->at;
}

int staging_release(struct staging *s, struct err *err) {
    struct backend *b = s->transfers->backend;
    if (b->ops->record(b, BACKEND_COMPUTE, fetch_at(s, s->n_released)->used, err) < 0) return -1;
    s->n_released++;
    return staging_pump(s, err);
}

int staging_sync(struct staging *s, struct backend_event *event, struct err *err) {
    struct backend *b = s->transfers->backend;
    int is_done = 0;
    while (s->feed && (is_done = b->ops->query(b, event, err)) == 0)
        if (feed_wait(s->feed, err) < 0 || staging_pump(s, err) < 0) return -1;
    return is_done < 0 ? -1 : transfers_sync(s->transfers, event, err);
}
