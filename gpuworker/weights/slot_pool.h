/* The memory behind one tier's slots of one size: whole slabs, and at most one that is smaller.
 *
 * The pools of VRAM and RAM act as one cache, from which the coldest expert leaves. But nothing is
 * written back, so what leaves VRAM survives only if RAM has a second copy. RAM therefore keeps a
 * few of those, and VRAM's turnover goes through their slots. The rest of both tiers holds
 * different experts. */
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
    const struct slot_pool *other; /* of the same size, in the other tier */
    double heat_per_rate;          /* the heat of an expert that every token chooses */
    bool is_sweep;
    uint32_t n_wanted_copies; /* in RAM: the second copies that it should keep */

    uint32_t n_wanted_slots;
    struct heap slots[SLOT_N_KINDS];
    struct slab *slabs; /* a list */
};

static inline uint32_t slot_pool_n_slots(const struct slot_pool *pool) {
    return pool->slots[SLOT_ONLY_COPY].n_items + pool->slots[SLOT_SECOND_COPY].n_items;
}

uint32_t slot_pool_n_empty(const struct slot_pool *pool);
bool slot_pool_has_all(const struct slot_pool *pool); /* the experts of its size */

/* The second copies in a pool of RAM, beyond those that it keeps for VRAM's turnover. */
uint32_t slot_pool_n_spare_copies(const struct slot_pool *pool);

/* Whether experts are on storage although the two tiers could hold them all. */
bool slot_pool_has_lost_experts(const struct slot_pool *pool);

struct slot_offer {
    struct slot *slot; /* NULL if none can be taken */
    double heat;       /* that a newcomer needs to be worth what the slot holds */
};

struct slot_offer slot_pool_cheapest(const struct slot_pool *pool);

struct slot_list {
    uint32_t count;
    struct slot_offer offers[KERN_MAX_SPARES];
};

/* The same for the newcomers of a whole pass, in a pool of VRAM and its other. Each list gets up to
 * its `count` slots. The pass is expected to read `n_reads` experts. */
void slot_pool_list_cheapest(const struct slot_pool *vram, struct slot_list lists[WORK_N_MEMORIES],
                             uint32_t n_reads);

/* Gives up its least useful slabs, until slot_pool_grow can give it just the wanted slots. No
 * transfer and no kernel may be using it. */
void slot_pool_shrink(struct slot_pool *pool);

/* Adds empty slots. `progress`, which may be NULL, can only cancel it. */
int slot_pool_grow(struct slot_pool *pool, const struct progress *progress, struct err *err);

/* Empties one of the largest slabs of a pool in VRAM, for use until the pool is next filled. */
const struct vram_block *slot_pool_lend(struct slot_pool *pool);

void slot_pool_fini(struct slot_pool *pool);

#endif
