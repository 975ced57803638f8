/* Where one unit of weights is now, be it a dense product's matrices or an expert's. All units have
 * a row in one table. Their policies (dense.h and expert.h) give them memory, and transfer.h moves
 * them. */
#ifndef NTX_GPUWORKER_WEIGHTS_RESIDENCY_H
#define NTX_GPUWORKER_WEIGHTS_RESIDENCY_H

#include "gpuworker/io/reader.h"
#include "kernels/kernels.h"
#include "shared/ipc/work_proto.h"

struct residency {
    uint8_t *data[WORK_N_MEMORIES]; /* NULL where it is not, and is not on its way to */
    uint64_t ticket;                /* of its latest copy to VRAM */
    bool is_being_read;
    /* Each tensor's offset from there. In RAM that is inside the tensor's aligned read. */
    uint64_t at[WORK_N_MEMORIES][KERN_MAX_MATRICES];
    uint64_t slot_bytes; /* if it lies alike in both memories, so that one copy moves it; else 0 */

    uint32_t n_tensors;
    struct io_extent extents[KERN_MAX_MATRICES];

    void (*on_read)(void *owner); /* optional: it has arrived in RAM */
    void *owner;

    /* For transfer.c, while it is being read. */
    struct residency *next;
    const struct io_region *region;
    bool is_guess;
    struct io_read reads[KERN_MAX_MATRICES];
};

static inline bool residency_is_in(const struct residency *r, enum work_tier tier) {
    return r->data[tier] != NULL;
}

/* The fastest tier that has it, or will once a transfer ends. */
static inline enum work_tier residency_tier(const struct residency *r) {
    if (residency_is_in(r, WORK_TIER_VRAM)) return WORK_TIER_VRAM;
    return residency_is_in(r, WORK_TIER_RAM) ? WORK_TIER_RAM : WORK_TIER_STORAGE;
}

static inline const uint8_t *residency_tensor(const struct residency *r, enum work_tier tier,
                                              uint32_t tensor) {
    return r->data[tier] + r->at[tier][tensor];
}

#endif
