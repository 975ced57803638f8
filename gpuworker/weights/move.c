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
    struct dense **arrivals; /* those that one stage of the move fills */
};

static bool lacks_vram(const struct dense *dense, struct plan_place place) {
    return place.tier == WORK_TIER_VRAM && !dense_is_in_vram(dense);
}

static bool lacks_ram(const struct dense *dense, struct plan_place place) {
    return place.is_in_ram && !dense_is_in_ram(dense);
}

static bool can_be_promoted(const struct dense *dense, struct plan_place place) {
    return lacks_vram(dense, place) && dense_is_in_ram(dense);
}

static bool must_be_fed(const struct dense *dense, struct plan_place place) {
    return lacks_vram(dense, place) && !place.is_in_ram;
}

static void list_arrivals(struct mover *m,
                          bool (*arrives)(const struct dense *, struct plan_place)) {
    m->n_arrivals = 0;
    for (size_t i = 0; i < m->move->plan->n_units; i++)
        if (arrives(&m->move->units[i], m->move->plan->places[i]))
            m->arrivals[m->n_arrivals++] = &m->move->units[i];
}

static int count_arrival(struct mover *m, const struct dense *dense, struct err *err) {
    const struct progress *progress = m->move->progress;
    m->done_bytes += unit_weight_bytes(dense->unit);
    return progress ? progress_report(progress, m->done_bytes, m->total_bytes, err) : 0;
}

/* A region that a unit is about to be promoted from stays until then. */
static void evict(const struct move *move) {
    for (size_t i = 0; i < move->plan->n_units; i++) {
        struct dense *dense = &move->units[i];
        struct plan_place place = move->plan->places[i];
        dense->is_unused = place.is_unused;
        if (place.tier != WORK_TIER_VRAM) dense_leave_vram(dense, move->vram);
        if (!place.is_in_ram && !lacks_vram(dense, place)) dense_leave_ram(dense, move->transfers);
    }
    if (move->ring->size_bytes != move->plan->ring_bytes)
        transfers_region_free(move->transfers, move->ring);
}

static int promote_from_ram(struct mover *m, struct err *err) {
    const struct move *move = m->move;
    list_arrivals(m, can_be_promoted);
    for (size_t i = 0; i < m->n_arrivals; i++) {
        struct dense *dense = m->arrivals[i];
        if (dense_take_vram(dense, move->vram, err) < 0) return -1;
        if (dense_copy(dense, move->transfers, dense->where->data[WORK_TIER_VRAM], err) < 0 ||
            transfers_drain(move->transfers, err) < 0) {
            dense_leave_vram(dense, move->vram);
            return -1;
        }
        if (!move->plan->places[dense - move->units].is_in_ram)
            dense_leave_ram(dense, move->transfers);
        if (count_arrival(m, dense, err) < 0) return -1;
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
    struct feed *feed = feed_new(move->transfers, move->ring, units, m->n_arrivals, false);
    free(units);

    size_t n_loaded = 0;
    for (; n_loaded < m->n_arrivals; n_loaded++) {
        struct dense *dense = m->arrivals[n_loaded];
        if (dense_take_vram(dense, move->vram, err) < 0 ||
            feed_unit(feed, dense->where->data[WORK_TIER_VRAM], err) < 0 ||
            count_arrival(m, dense, err) < 0)
            break;
    }
    feed_free(feed);
    if (n_loaded == m->n_arrivals) return transfers_drain(move->transfers, err);
    dense_leave_vram(m->arrivals[n_loaded], move->vram);
    return -1;
}

static int load_vram(struct mover *m, struct err *err) {
    const struct move *move = m->move;
    bool keeps_ring = move->plan->weight_bytes[WORK_TIER_STORAGE] > 0;
    list_arrivals(m, must_be_fed);
    if ((keeps_ring || m->n_arrivals) && !move->ring->data &&
        transfers_region_new(move->transfers, move->ring, move->plan->ring_bytes, err) < 0)
        return -1;
    int result = m->n_arrivals ? feed_arrivals(m, err) : 0;
    if (!keeps_ring) transfers_region_free(move->transfers, move->ring);
    return result;
}

static int start_batch(struct transfers *transfers, struct dense **batch, size_t count,
                       struct err *err) {
    struct io_region *regions[MOVE_BATCH];
    for (size_t i = 0; i < count; i++) {
        regions[i] = &batch[i]->ram;
        regions[i]->size_bytes = unit_ram_bytes(batch[i]->unit);
    }
    if (transfers_regions_new(transfers, regions, count, err) < 0) return -1;
    for (size_t i = 0; i < count; i++)
        if (dense_read(batch[i], transfers, err) < 0) return -1;
    return 0;
}

/* `n_started` and `n_loaded` count arrivals, and tell the caller what a failure left half done. */
static int read_into_ram(struct mover *m, size_t *n_started, size_t *n_loaded, struct err *err) {
    struct transfers *transfers = m->move->transfers;
    while (*n_loaded < m->n_arrivals) {
        size_t n_earlier = *n_started, count = min_u64(MOVE_BATCH, m->n_arrivals - n_earlier);
        *n_started += count;
        if (count && start_batch(transfers, m->arrivals + n_earlier, count, err) < 0) return -1;
        while (*n_loaded < n_earlier) {
            struct dense *dense = m->arrivals[*n_loaded];
            if (transfers_wait_for_read(transfers, dense->where, err) < 0) return -1;
            transfers_pin(transfers, &dense->ram);
            ++*n_loaded;
            if (count_arrival(m, dense, err) < 0) return -1;
        }
    }
    return 0;
}

static int load_ram(struct mover *m, struct err *err) {
    struct transfers *transfers = m->move->transfers;
    size_t n_started = 0, n_loaded = 0;
    list_arrivals(m, lacks_ram);
    if (read_into_ram(m, &n_started, &n_loaded, err) == 0) return 0;
    for (size_t i = n_loaded; i < n_started; i++) dense_leave_ram(m->arrivals[i], transfers);
    return -1;
}

bool move_is_needed(const struct move *move) {
    for (size_t i = 0; i < move->plan->n_units; i++) {
        const struct dense *dense = &move->units[i];
        struct plan_place place = move->plan->places[i];
        if (dense_is_in_vram(dense) != (place.tier == WORK_TIER_VRAM) ||
            dense_is_in_ram(dense) != place.is_in_ram || dense->is_unused != place.is_unused)
            return true;
    }
    bool keeps_ring = move->plan->weight_bytes[WORK_TIER_STORAGE] > 0;
    return (move->ring->data ? move->ring->size_bytes : 0) !=
           (keeps_ring ? move->plan->ring_bytes : 0);
}

int move_run(const struct move *move, struct err *err) {
    size_t n_units = move->plan->n_units;
    struct mover m = {.move = move, .arrivals = xcalloc(n_units, sizeof(struct dense *))};
    for (size_t i = 0; i < n_units; i++) {
        const struct dense *dense = &move->units[i];
        struct plan_place place = move->plan->places[i];
        m.total_bytes +=
            (lacks_vram(dense, place) + lacks_ram(dense, place)) * unit_weight_bytes(dense->unit);
    }

    evict(move);
    /* A unit that goes to both memories is read once, into RAM. */
    bool failed = promote_from_ram(&m, err) < 0 || load_vram(&m, err) < 0 ||
                  load_ram(&m, err) < 0 || promote_from_ram(&m, err) < 0;
    free(m.arrivals);
    return failed ? -1 : 0;
}
