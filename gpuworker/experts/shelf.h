/* The memory behind one tier's slots of one size: whole slabs, and at most one that is smaller. */
#ifndef NTX_GPUWORKER_EXPERTS_SHELF_H
#define NTX_GPUWORKER_EXPERTS_SHELF_H

#include "gpuworker/experts/expert.h"
#include "gpuworker/placement/link.h"
#include "gpuworker/placement/pool.h"
#include "gpuworker/progress.h"

struct shelf {
    const struct layout *layout;
    enum work_tier tier;
    uint32_t size;
    struct pool *pool;
    struct link *link;

    uint32_t n_wanted_slots;
    struct heap slots;
    struct slab *slabs; /* a list */
};

static inline uint32_t shelf_n_slots(const struct shelf *shelf) {
    return shelf->slots.n_items;
}

/* The slot that is worth least, or NULL if none can be taken. */
struct slot *shelf_cheapest(const struct shelf *shelf);

/* Gives up its least useful slabs, until shelf_grow can give it just the wanted slots. No transfer
 * and no kernel may be using it. */
void shelf_shrink(struct shelf *shelf);

/* Adds empty slots. `progress`, which may be NULL, can only cancel it. */
int shelf_grow(struct shelf *shelf, const struct progress *progress, struct err *err);

/* Empties one of the largest slabs of a shelf in VRAM, for use until the shelf is next filled. */
const struct pool_block *shelf_lend(struct shelf *shelf);

void shelf_fini(struct shelf *shelf);

#endif
