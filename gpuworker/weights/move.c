#include "gpuworker/weights/move.h"

#include <stdlib.h>

#include "gpuworker/weights/feed.h"
#include "shared/util.h"

/* Regions asked for at once: the ioserver reserves them in parallel, while it reads the last batch.
 */
enum { MOVE_BATCH = 16 };

struct mover {
    const struct move *move;
    uint64_t done_bytes, total_bytes;
    size_t n_arrivals;
    struct home **arrivals; /* the homes that one stage of the move fills */
};

static bool lacks_vram(const struct home *home, struct plan_place place) {
    return place.tier == WORK_TIER_VRAM && !home->vram.is_filled;
}

static bool lacks_ram(const struct home *home, struct plan_place place) {
    return place.is_in_ram && !home_is_in_ram(home);
}

static bool can_be_promoted(const struct home *home, struct plan_place place) {
    return lacks_vram(home, place) && home_is_in_ram(home);
}

static bool must_be_fed(const struct home *home, struct plan_place place) {
    return lacks_vram(home, place) && !place.is_in_ram;
}

static void list_arrivals(struct mover *m,
                          bool (*arrives)(const struct home *, struct plan_place)) {
    m->n_arrivals = 0;
    for (size_t i = 0; i < m->move->plan->n_units; i++)
        if (arrives(&m->move->homes[i], m->move->plan->places[i]))
            m->arrivals[m->n_arrivals++] = &m->move->homes[i];
}

static int count_arrival(struct mover *m, const struct home *home, struct err *err) {
    const struct progress *progress = m->move->progress;
    m->done_bytes += unit_weight_bytes(home->unit);
    return progress ? progress_report(progress, m->done_bytes, m->total_bytes, err) : 0;
}

/* A region that a unit is about to be promoted from stays until then. */
static void evict(const struct move *move) {
    for (size_t i = 0; i < move->plan->n_units; i++) {
        struct home *home = &move->homes[i];
        struct plan_place place = move->plan->places[i];
        home->is_unused = place.is_unused;
        if (place.tier != WORK_TIER_VRAM) vram_empty(move->vram, &home->vram);
        if (!place.is_in_ram && !lacks_vram(home, place)) link_region_free(move->link, &home->ram);
    }
    if (move->ring->io.size_bytes != move->plan->ring_bytes)
        link_region_free(move->link, move->ring);
}

static int promote_from_ram(struct mover *m, struct err *err) {
    const struct move *move = m->move;
    list_arrivals(m, can_be_promoted);
    for (size_t i = 0; i < m->n_arrivals; i++) {
        struct home *home = m->arrivals[i];
        if (vram_fill(move->vram, &home->vram, err) < 0) return -1;
        if (home_copy(home, move->link, home->vram.data, err) < 0 ||
            link_drain(move->link, err) < 0) {
            vram_empty(move->vram, &home->vram);
            return -1;
        }
        if (!move->plan->places[home - move->homes].is_in_ram)
            link_region_free(move->link, &home->ram);
        if (count_arrival(m, home, err) < 0) return -1;
    }
    return 0;
}

static int feed_unit(struct feed *feed, uint8_t *device, struct err *err) {
    for (;;) {
        if (feed_read(feed, err) < 0) return -1;
        int is_whole = feed_copy(feed, device, err);
        if (is_whole) return is_whole < 0 ? -1 : 0;
        if (feed_wait(feed, err) < 0) return -1;
    }
}

static int feed_arrivals(struct mover *m, struct err *err) {
    const struct move *move = m->move;
    const struct unit **units = xcalloc(m->n_arrivals, sizeof(const struct unit *));
    for (size_t i = 0; i < m->n_arrivals; i++) units[i] = m->arrivals[i]->unit;
    struct feed *feed = feed_new(move->link, &move->ring->io, units, m->n_arrivals, false, err);
    free(units);
    if (!feed) return -1;

    size_t n_loaded = 0;
    for (; n_loaded < m->n_arrivals; n_loaded++) {
        struct home *home = m->arrivals[n_loaded];
        if (vram_fill(move->vram, &home->vram, err) < 0 ||
            feed_unit(feed, home->vram.data, err) < 0 || count_arrival(m, home, err) < 0)
            break;
    }
    feed_free(feed);
    if (n_loaded == m->n_arrivals) return link_drain(move->link, err);
    vram_empty(move->vram, &m->arrivals[n_loaded]->vram);
    return -1;
}

static int load_vram(struct mover *m, struct err *err) {
    const struct move *move = m->move;
    bool keeps_ring = move->plan->weight_bytes[WORK_TIER_STORAGE] > 0;
    list_arrivals(m, must_be_fed);
    if ((keeps_ring || m->n_arrivals) && !move->ring->io.data &&
        link_region_new(move->link, move->ring, move->plan->ring_bytes, err) < 0)
        return -1;
    int result = m->n_arrivals ? feed_arrivals(m, err) : 0;
    if (!keeps_ring) link_region_free(move->link, move->ring);
    return result;
}

static int start_batch(struct link *link, struct home **batch, size_t count, struct err *err) {
    struct io_region *regions[MOVE_BATCH];
    for (size_t i = 0; i < count; i++) {
        regions[i] = &batch[i]->ram.io;
        regions[i]->size_bytes = unit_ram_bytes(batch[i]->unit);
    }
    if (link_regions_new(link, regions, count, err) < 0) return -1;
    for (size_t i = 0; i < count; i++)
        if (home_read(batch[i], link->io, err) < 0) return -1;
    return 0;
}

/* `n_started` and `n_loaded` count arrivals, and tell the caller what a failure left half done. */
static int read_into_ram(struct mover *m, size_t *n_started, size_t *n_loaded, struct err *err) {
    struct link *link = m->move->link;
    while (*n_loaded < m->n_arrivals) {
        size_t n_earlier = *n_started, count = min_u64(MOVE_BATCH, m->n_arrivals - n_earlier);
        *n_started += count;
        if (count && start_batch(link, m->arrivals + n_earlier, count, err) < 0) return -1;
        while (*n_loaded < n_earlier) {
            struct home *home = m->arrivals[*n_loaded];
            if (home_wait(home, link->io, err) < 0) return -1;
            link_pin(link, &home->ram);
            ++*n_loaded;
            if (count_arrival(m, home, err) < 0) return -1;
        }
    }
    return 0;
}

static int load_ram(struct mover *m, struct err *err) {
    struct link *link = m->move->link;
    size_t n_started = 0, n_loaded = 0;
    list_arrivals(m, lacks_ram);
    if (read_into_ram(m, &n_started, &n_loaded, err) == 0) return 0;
    for (size_t i = n_loaded; i < n_started; i++) {
        struct err ignored; /* a failed client has nothing under way */
        if (home_is_in_ram(m->arrivals[i])) home_wait(m->arrivals[i], link->io, &ignored);
        link_region_free(link, &m->arrivals[i]->ram);
    }
    return -1;
}

bool move_is_needed(const struct move *move) {
    for (size_t i = 0; i < move->plan->n_units; i++) {
        const struct home *home = &move->homes[i];
        struct plan_place place = move->plan->places[i];
        if (home->vram.is_filled != (place.tier == WORK_TIER_VRAM) ||
            home_is_in_ram(home) != place.is_in_ram || home->is_unused != place.is_unused)
            return true;
    }
    bool keeps_ring = move->plan->weight_bytes[WORK_TIER_STORAGE] > 0;
    return (move->ring->io.data ? move->ring->io.size_bytes : 0) !=
           (keeps_ring ? move->plan->ring_bytes : 0);
}

int move_run(const struct move *move, struct err *err) {
    size_t n_homes = move->plan->n_units;
    struct mover m = {.move = move, .arrivals = xcalloc(n_homes, sizeof(struct home *))};
    for (size_t i = 0; i < n_homes; i++) {
        const struct home *home = &move->homes[i];
        struct plan_place place = move->plan->places[i];
        m.total_bytes +=
            (lacks_vram(home, place) + lacks_ram(home, place)) * unit_weight_bytes(home->unit);
    }

    evict(move);
    /* A unit that goes to both memories is read once, into RAM. */
    bool failed = promote_from_ram(&m, err) < 0 || load_vram(&m, err) < 0 ||
                  load_ram(&m, err) < 0 || promote_from_ram(&m, err) < 0;
    free(m.arrivals);
    return failed ? -1 : 0;
}
