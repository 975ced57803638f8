#include "gpuworker/weights/feed.h"

#include <stdlib.h>
#include <string.h>

#include "gpuworker/plan/planner.h"
#include "shared/util.h"

/* Finished copies wake nobody, so they are polled for: about once in the time that a slot takes. */
enum { FEED_POLL_US = 200 };

struct feed_slot {
    struct io_read read;
    struct io_extent piece;
    uint64_t device_at; /* in its unit */
    uint32_t layer;
    bool ends_unit;
    uint64_t ticket; /* of the latest copy from it */
};

struct feed {
    struct transfers *transfers;
    const struct io_region *ring;
    struct feed_slot slots[PLAN_RING_SLOTS];
    uint64_t n_read, n_copied; /* pieces started; piece i uses slot i % PLAN_RING_SLOTS */

    /* The next piece to read. */
    size_t unit;
    uint32_t tensor;
    uint64_t tensor_at;

    bool repeats;
    size_t n_units;
    const struct unit *units[];
};

struct feed *feed_new(struct transfers *transfers, const struct io_region *ring,
                      const struct unit *const *units, size_t n_units, bool repeats) {
    size_t list_bytes = n_units * sizeof(const struct unit *);
    struct feed *feed = xcalloc(1, sizeof *feed + list_bytes);
    feed->transfers = transfers;
    feed->ring = ring;
    feed->repeats = repeats;
    feed->n_units = n_units;
    memcpy(feed->units, units, list_bytes);
    return feed;
}

void feed_free(struct feed *feed) {
    if (!feed) return;
    struct err ignored; /* a failed client or device has nothing under way */
    for (uint64_t i = feed->n_copied; i < feed->n_read; i++)
        io_wait(feed->transfers->io, &feed->slots[i % PLAN_RING_SLOTS].read, &ignored);
    transfers_wait_for_copy(feed->transfers, feed->transfers->n_sent, &ignored);
    free(feed);
}

static void cut_next_piece(struct feed *feed, struct feed_slot *slot, size_t slot_bytes) {
    const struct unit *unit = feed->units[feed->unit];
    struct io_extent whole = unit->tensors[feed->tensor].extent;
    slot->piece = io_extent_piece(whole, feed->tensor_at, slot_bytes);
    slot->device_at = unit->device_at[feed->tensor] + feed->tensor_at;
    slot->layer = unit->layer;
    slot->ends_unit = false;

    feed->tensor_at += slot->piece.size_bytes;
    if (feed->tensor_at < whole.size_bytes) return;
    feed->tensor_at = 0;
    if (++feed->tensor < unit->n_tensors) return;
    feed->tensor = 0;
    slot->ends_unit = true;
    if (++feed->unit == feed->n_units && feed->repeats) feed->unit = 0;
}

int feed_read(struct feed *feed, struct err *err) {
    size_t slot_bytes = feed->ring->size_bytes / PLAN_RING_SLOTS;
    while (feed->unit < feed->n_units && feed->n_read - feed->n_copied < PLAN_RING_SLOTS) {
        size_t index = feed->n_read % PLAN_RING_SLOTS;
        struct feed_slot *slot = &feed->slots[index];
        int is_free = transfers_has_landed(feed->transfers, slot->ticket, err);
        if (is_free < 0) return -1;
        if (!is_free) break;
        cut_next_piece(feed, slot, slot_bytes);
        if (io_submit_extent(feed->transfers->io, &slot->read, slot->piece, feed->ring,
                             index * slot_bytes, err) < 0)
            return -1;
        feed->n_read++;
    }
    return io_poll(feed->transfers->io, 0, err);
}

int feed_copy(struct feed *feed, uint8_t *device, struct err *err) {
    while (feed->n_copied < feed->n_read) {
        struct feed_slot *slot = &feed->slots[feed->n_copied % PLAN_RING_SLOTS];
        if (!slot->read.is_done) break;
        const uint8_t *host = feed->ring->data + slot->read.at + io_extent_lead(slot->piece);
        struct activity copy = {TRACE_COPY_FROM_STORAGE, slot->layer, slot->piece.size_bytes};
        if (transfers_begin(feed->transfers, copy, err) < 0 ||
            transfers_copy_bytes(feed->transfers, device + slot->device_at, host, copy.size_bytes,
                                 err) < 0 ||
            transfers_end(feed->transfers, err) < 0)
            return -1;
        slot->ticket = feed->transfers->n_sent;
        feed->n_copied++;
        if (slot->ends_unit) return 1;
    }
    return 0;
}

int feed_wait(struct feed *feed, struct err *err) {
    /* With nothing read ahead, every slot is still being copied from. */
    if (feed->n_copied == feed->n_read)
        return transfers_wait_for_copy(feed->transfers,
                                       feed->slots[feed->n_read % PLAN_RING_SLOTS].ticket, err);
    return io_poll(feed->transfers->io, FEED_POLL_US, err);
}
