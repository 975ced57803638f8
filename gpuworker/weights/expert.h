/* One expert, and the slots that hold it. Each slot is ranked among its peers, and slot_pool.h
 * chooses from those rankings the slot that a newcomer takes. */
#ifndef NTX_GPUWORKER_WEIGHTS_EXPERT_H
#define NTX_GPUWORKER_WEIGHTS_EXPERT_H

#include "gpuworker/plan/expert_layout.h"
#include "gpuworker/weights/heap.h"
#include "gpuworker/weights/residency.h"
#include "kernels/fetch.h"

/* What a transient expert displaces may still be needed in the same sweep, so it must be clearly
 * hotter. */
#define EXPERT_TRANSIENT_FACTOR 0.5

/* A second copy is of an expert that the other tier has too. Empty slots rank with the only copies.
 */
enum slot_kind { SLOT_ONLY_COPY, SLOT_SECOND_COPY, SLOT_N_KINDS };

struct slot {
    struct heap_item rank; /* -INFINITY if it is empty, and INFINITY while it cannot be taken */
    struct heap *peers;    /* [kind]: the slots of its tier and size */
    enum slot_kind kind;
    enum work_tier tier;
    struct expert *expert; /* or NULL */
    uint8_t *data;
    const struct io_region *region; /* in RAM */
};

struct expert {
    struct residency *where;
    struct kern_entry *entry; /* in the host's image of the device's table; or NULL */
    uint32_t layer, index;
    double heat;      /* its uses, of which older ones count less: what earns it VRAM */
    double rate;      /* forecast.h's: the lowest goes back to storage first */
    bool is_expected; /* later in this sweep */
    struct occupancy {
        struct slot *slot; /* or NULL */
        bool is_held;      /* a pass needs it there */
        bool is_transient; /* it came in a sweep that has not ended; see experts_begin_pass */
    } in[WORK_N_MEMORIES];
};

static inline bool expert_is_in(const struct expert *expert, enum work_tier tier) {
    return residency_is_in(expert->where, tier);
}

static inline enum work_tier expert_tier(const struct expert *expert) {
    return residency_tier(expert->where);
}

/* Whether taking the slot would make this sweep read one more expert. */
static inline bool slot_is_expected(const struct slot *slot) {
    return slot->expert && slot->kind == SLOT_ONLY_COPY && slot->expert->is_expected;
}

struct kern_expert expert_matrices(const struct expert *expert, enum work_tier tier);

/* Call it after any change to the expert. */
void expert_appraise(struct expert *expert);

void expert_hold(struct expert *expert, enum work_tier tier, bool is_held);
void expert_release(struct expert *expert); /* in both tiers */

/* Only the bookkeeping: whoever had the slot loses it. */
void expert_place(struct expert *expert, struct slot *slot, bool is_transient);
void expert_evict(struct expert *expert, enum work_tier tier);

#endif
