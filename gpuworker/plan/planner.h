/* Decides where each unit of weights lives. A pure function: it touches no device and no file. */
#ifndef NTX_GPUWORKER_PLAN_PLANNER_H
#define NTX_GPUWORKER_PLAN_PLANNER_H

#include <stdbool.h>
#include <stdint.h>

#include "gpuworker/plan/miss_curve.h"
#include "shared/err.h"
#include "shared/ipc/work_proto.h"

enum { PLAN_RING_SLOTS = 32 }; /* the storage ring is this many equal, aligned parts */

enum plan_kind {
    PLAN_MOVABLE,
    PLAN_RESIDENT, /* must be in VRAM */
    PLAN_TABLE,    /* a pass reads a few rows of it, on the host */
    PLAN_UNUSED,   /* no pass reads it */
};

struct plan_unit {
    uint64_t weight_bytes;
    uint64_t vram_bytes, ram_bytes; /* what it takes up in either */
    uint32_t layer;
    enum plan_kind kind;
    float worth;   /* the higher, the stronger its claim on VRAM */
    int partner;   /* the CPU may compute it if it and the unit so far from it are in RAM; or 0 */
    bool is_draft; /* only the draft reads it */
};

/* A mixture's experts, which get what the units leave; all 0 for a dense model. */
struct plan_mixture {
    uint64_t weight_bytes;
    uint32_t n_experts;         /* of a layer */
    double chosen;              /* the part of them that one token takes */
    uint64_t token_slots_bytes; /* of VRAM, in which a layer's misses for a token take one round */
    struct {
        uint64_t least_bytes, all_bytes; /* for a cache that works, and for one that has them all */
    } vram, ram;
    struct miss_curve misses;
};

struct plan_input {
    uint32_t n_layers, n_units;
    const struct plan_unit *units;
    struct plan_mixture mixture;
    uint64_t fixed_vram_bytes; /* all that is neither a unit nor staging */
    uint64_t growth_bytes;     /* by which that may soon grow */

    uint64_t vram_budget_bytes, ram_budget_bytes;
    /* The device's memory is the host's. Resident units and staging are then charged to the RAM
     * budget, and no unit goes to the RAM tier, which would only add a copy. */
    bool is_one_memory;

    double cpu_share; /* as in struct pass_load */
};

struct plan_place {
    enum work_tier tier; /* storage for a unit that is not used */
    bool is_unused;
    bool is_in_ram; /* its tier is RAM, or it has a copy there for when it must leave VRAM */
};

struct plan_experts {
    uint64_t cache_bytes[WORK_TIER_STORAGE]; /* VRAM's is 0 if the device's memory is the host's */
    uint64_t weight_bytes[WORK_N_TIERS];     /* about; each in the fastest tier that has it */
    bool runs[WORK_MAX_LAYERS + 1];          /* by layer, for whoever made the input to fill in */
    bool can_miss;                           /* the device cannot hold them all */
};

struct plan {
    uint64_t weight_bytes[WORK_N_TIERS]; /* that the target's pass reads whole */
    struct plan_experts experts;
    uint64_t staging_bytes; /* 0 if nothing is streamed */
    uint64_t device_bytes;  /* resident units, staging and experts */
    uint64_t ring_bytes;    /* for loading, and for good if units stay on storage */
    uint64_t vram_total_bytes, ram_total_bytes;
    uint64_t vram_budget_bytes, ram_budget_bytes; /* the input's */
    struct pass_load load;                        /* the target's */
    uint32_t n_units;
    struct plan_place places[];
};

/* The caller frees it. A budget that is too small is refused (ENOMEM) with the least that works.
 * A RAM budget of 0 is not: it means no RAM tier, and a ring of the usual size. */
struct plan *plan_new(const struct plan_input *input, struct err *err);

static inline bool plan_is_streamed(const struct plan *plan) {
    return plan->staging_bytes > 0 || plan->experts.can_miss;
}

static inline uint64_t plan_tier_bytes(const struct plan *plan, enum work_tier tier) {
    return plan->weight_bytes[tier] + plan->experts.weight_bytes[tier];
}

/* Whether both keep the same units and as many experts on the device, beside the same staging. */
bool plan_has_same_vram(const struct plan *a, const struct plan *b);

#endif
