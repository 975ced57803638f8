/* The memory behind one tier's slots of one size: whole slabs, and at most one that is smaller. */
#ifndef NTX_GPUWORKER_WEIGHTS_SLOT_POOL_H
#define NTX_GPUWORKER_WEIGHTS_SLOT_POOL_H

#include "gpuworker/weights/expert.h"
#include "gpuworker/weights/progress.h"
#include "gpuworker/weights/transfer.h"
#include "gpuworker/weights/vram.h"

struct slot_pool {
    const struct expert_layout *layout;
    enum work_tier tier;
    uint32_t size;
    struct vram *vram;
    struct transfers *transfers;

    uint32_t n_wanted_slots;
    struct heap slots;
    struct slab *slabs; /* a list */
};

static inline uint32_t slot_pool_n_slots(const struct slot_pool *pool) {
    return pool->slots.n_items;
}

/* The slot that is worth least, or NULL if none can be taken. */
struct slot *slot_pool_cheapest(const struct slot_pool *pool);

/* Gives up its least useful slabs, until slot_pool_grow can give it just the wanted slots. No
 * transfer and no kernel may be using it. */
void slot_pool_shrink(struct slot_pool *pool);

/* Adds empty slots. `progress`, which may be NULL, can only cancel it. */
int slot_pool_grow(struct slot_pool *pool, const struct progress *progress, struct err *err);

/* Empties one of the largest slabs of a pool in VRAM, for use until the pool is next filled. */
const struct vram_block *slot_pool_lend(struct slot_pool *pool);

void slot_pool_fini(struct slot_pool *pool);

#endif
