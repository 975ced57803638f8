/* How experts lie in memory. Pure arithmetic, which the planner and the cache share.
 *
 * An expert takes one slot, which holds the aligned reads of its three matrices. A slot is the same
 * in RAM and in VRAM, so one copy moves an expert. Layers differ in their types, so slots come in
 * a few sizes. Memory is taken and given back in slabs, each of slots of one size. */
#ifndef NTX_GPUWORKER_PLAN_EXPERT_LAYOUT_H
#define NTX_GPUWORKER_PLAN_EXPERT_LAYOUT_H

#include "gpuworker/model/model.h"
#include "gpuworker/plan/planner.h"

enum { LAYOUT_MAX_ROWS = WORK_MAX_LAYERS + 1 }; /* with an MTP layer */

struct slot_size {
    uint64_t slot_bytes;
    uint32_t n_experts; /* of the layers that run */
    uint32_t slab_slots[WORK_N_MEMORIES];
};

struct expert_layout {
    const struct model *model;
    size_t page_bytes[WORK_N_MEMORIES];
    uint64_t weight_bytes; /* of the layers that run */
    struct {
        uint16_t size; /* its index */
        bool runs;
    } layers[LAYOUT_MAX_ROWS];
    uint32_t n_sizes;
    struct slot_size sizes[LAYOUT_MAX_ROWS];
};

/* `runs` says it of each layer, or is NULL if all do. It changes neither the sizes nor their slabs.
 */
void layout_init(struct expert_layout *layout, const struct model *model, const bool *runs,
                 size_t device_page_bytes);

uint64_t layout_expert_bytes(const struct model *model, uint32_t layer); /* its weights */

/* Where the read of a matrix starts in a slot. */
uint64_t layout_read_at(const struct model *model, uint32_t layer, uint32_t matrix);

static inline uint64_t layout_slot_bytes(const struct model *model, uint32_t layer) {
    return layout_read_at(model, layer, KERN_EXPERT_MATRICES);
}

/* The memory for so many slots of one size, in whole slabs and one for the rest. */
uint64_t layout_bytes(const struct expert_layout *layout, enum work_tier tier, uint32_t size,
                      uint32_t n_slots);

/* The memory for all experts, but at most `most_slots` of each size. */
uint64_t layout_total_bytes(const struct expert_layout *layout, enum work_tier tier,
                            uint32_t most_slots);

/* What the planner needs to know of them, if routing is even. */
struct plan_mixture layout_mixture(const struct expert_layout *layout);

#endif
