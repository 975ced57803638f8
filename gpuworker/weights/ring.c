#include "gpuworker/weights/ring.h"

#include <assert.h>
#include <stdlib.h>

#include "gpuworker/weights/feed.h"
#include "shared/util.h"

enum { STREAM_MAX_FETCHES = 32 };

/* One trip of one unit through the staging ring. */
struct fetch {
    size_t at, end;
    struct backend_event *copied, *used;
};

struct stream {
    struct link *link;
    struct feed *feed; /* NULL if every unit is in RAM */
    uint8_t *staging;
    size_t staging_bytes;

    /* Counts of fetches, each at most the one before it. Fetch i brings homes[i % n_homes]. */
    uint64_t n_placed;   /* given room in the ring */
    uint64_t n_copied;   /* wholly on the copy stream */
    uint64_t n_released; /* used by all the kernels that will */
    uint64_t n_retired;  /* the copy stream waits for those kernels, so the room is free again */
    struct fetch fetches[STREAM_MAX_FETCHES];

    size_t n_homes;
    const struct home *homes[];
};

static struct fetch *fetch_at(struct stream *s, uint64_t index) {
    return &s->fetches[index % STREAM_MAX_FETCHES];
}

static const struct home *home_at(const struct stream *s, uint64_t index) {
    return s->homes[index % s->n_homes];
}

static int start_feed(struct stream *s, const struct io_region *ring, struct err *err) {
    const struct unit **units = xcalloc(s->n_homes, sizeof(const struct unit *));
    size_t n_units = 0;
    for (size_t i = 0; i < s->n_homes; i++)
        if (!home_is_in_ram(s->homes[i])) units[n_units++] = s->homes[i]->unit;
    if (n_units) s->feed = feed_new(s->link, ring, units, n_units, true, err);
    free(units);
    return n_units && !s->feed ? -1 : 0;
}

struct stream *stream_new(struct link *link, const struct home *homes, size_t n_homes,
                          const struct vram_block *staging, const struct io_region *ring,
                          struct err *err) {
    struct backend *b = link->backend;
    struct stream *s = xcalloc(1, sizeof *s + n_homes * sizeof(const struct home *));
    s->link = link;
    s->staging = staging->data;
    s->staging_bytes = staging->size_bytes;
    for (size_t i = 0; i < n_homes; i++)
        if (home_is_streamed(&homes[i])) s->homes[s->n_homes++] = &homes[i];
    assert(s->n_homes > 0);

    for (struct fetch *fetch = s->fetches; fetch < s->fetches + STREAM_MAX_FETCHES; fetch++) {
        fetch->copied = b->ops->event_new(b, err);
        fetch->used = b->ops->event_new(b, err);
        if (!fetch->copied || !fetch->used) goto fail;
    }
    if (start_feed(s, ring, err) == 0) return s;
fail:
    stream_free(s);
    return NULL;
}

void stream_free(struct stream *s) {
    if (!s) return;
    struct backend *b = s->link->backend;
    feed_free(s->feed);
    for (struct fetch *fetch = s->fetches; fetch < s->fetches + STREAM_MAX_FETCHES; fetch++) {
        if (fetch->copied) b->ops->event_free(b, fetch->copied);
        if (fetch->used) b->ops->event_free(b, fetch->used);
    }
    free(s);
}

/* A unit follows the one before it, or wraps to the start. If its successor would then fit on
 * neither side of it, it goes to the far end instead: so neighbours never overlap, and one can
 * always be copied while the other is used. */
static size_t next_place(struct stream *s) {
    size_t size = home_at(s, s->n_placed)->unit->device_bytes;
    size_t following_size = home_at(s, s->n_placed + 1)->unit->device_bytes;
    size_t at = s->n_placed ? fetch_at(s, s->n_placed - 1)->end : 0;
    if (at + size > s->staging_bytes) return 0;
    if (at + size + following_size > s->staging_bytes && following_size > at)
        return s->staging_bytes - size;
    return at;
}

static bool has_room(struct stream *s, size_t at, size_t end) {
    if (s->n_placed - s->n_retired == STREAM_MAX_FETCHES) return false;
    for (uint64_t i = s->n_retired; i < s->n_placed; i++)
        if (at < fetch_at(s, i)->end && fetch_at(s, i)->at < end) return false;
    return true;
}

/* Returns 1 if the next unit got its room, and 0 if a unit that is still needed is in the way. */
static int place(struct stream *s, struct err *err) {
    struct backend *b = s->link->backend;
    size_t at = next_place(s), end = at + home_at(s, s->n_placed)->unit->device_bytes;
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
static int copy(struct stream *s, struct err *err) {
    struct backend *b = s->link->backend;
    const struct home *home = home_at(s, s->n_copied);
    struct fetch *fetch = fetch_at(s, s->n_copied);
    if (home_is_in_ram(home)) {
        struct activity whole = {TRACE_COPY_FROM_RAM, home->unit->layer,
                                 unit_weight_bytes(home->unit)};
        if (link_begin(s->link, whole, err) < 0 ||
            home_copy(home, s->link, s->staging + fetch->at, err) < 0 ||
            link_end(s->link, fetch->copied, err) < 0)
            return -1;
    } else {
        int is_whole = feed_copy(s->feed, s->staging + fetch->at, err);
        if (is_whole <= 0) return is_whole;
        if (b->ops->record(b, BACKEND_COPY, fetch->copied, err) < 0) return -1;
    }
    s->n_copied++;
    return 1;
}

int stream_pump(struct stream *s, struct err *err) {
    if (s->feed && feed_read(s->feed, err) < 0) return -1;
    int progress;
    do {
        progress = s->n_placed == s->n_copied ? place(s, err) : copy(s, err);
    } while (progress > 0);
    return progress;
}

const uint8_t *stream_acquire(struct stream *s, const struct home *home, struct err *err) {
    struct backend *b = s->link->backend;
    assert(home == home_at(s, s->n_released));
    if (stream_pump(s, err) < 0) return NULL;
    while (s->n_copied == s->n_released)
        if (stopwatch_count_stall(b->stopwatch, err) < 0 || feed_wait(s->feed, err) < 0 ||
            stream_pump(s, err) < 0)
            return NULL;
    struct fetch *fetch = fetch_at(s, s->n_released);
    return b->ops->wait(b, BACKEND_COMPUTE, fetch->copied, err) < 0 ? NULL : s->staging + fetch->at;
}

int stream_release(struct stream *s, struct err *err) {
    struct backend *b = s->link->backend;
    if (b->ops->record(b, BACKEND_COMPUTE, fetch_at(s, s->n_released)->used, err) < 0) return -1;
    s->n_released++;
    return stream_pump(s, err);
}

int stream_sync(struct stream *s, struct backend_event *event, struct err *err) {
    struct backend *b = s->link->backend;
    int is_done = 0;
    while (s->feed && (is_done = b->ops->query(b, event, err)) == 0)
        if (feed_wait(s->feed, err) < 0 || stream_pump(s, err) < 0) return -1;
    return is_done < 0 ? -1 : link_sync(s->link, event, err);
}
