/* Decides where each unit of weights lives. A pure function: it touches no device and no file. */
#ifndef NTX_GPUWORKER_PLACEMENT_PLANNER_H
#define NTX_GPUWORKER_PLACEMENT_PLANNER_H

#include <stdbool.h>
#include <stdint.h>

#include "gpuworker/placement/balance.h"
#include "shared/err.h"
#include "shared/ipc/work_proto.h"

enum { PLAN_RING_SLOTS = 32 }; /* the storage ring is this many equal, aligned parts */

struct plan_unit {
    uint64_t weight_bytes;
    uint64_t vram_bytes, ram_bytes; /* what it takes up in either */
    uint32_t layer;
    float uses;        /* in a pass */
    bool is_resident;  /* must be in VRAM */
    bool is_shareable; /* the CPU may compute it in RAM */
};

struct plan_input {
    uint32_t n_units;
    const struct plan_unit *units;
    uint64_t embedding_ram_bytes;
    uint64_t fixed_vram_bytes; /* all that is neither a unit nor staging */

    uint64_t vram_budget_bytes, ram_budget_bytes;
    /* The device's memory is the host's. Resident units and staging are then charged to the RAM
     * budget, and no unit goes to the RAM tier, which would only add a copy. */
    bool is_one_memory;

    struct balance_rates rates; /* `cpu` is 0 if the CPU takes no share */
    double cpu_share;           /* as in balance_cpu_gb */
};

struct plan {
    uint64_t weight_bytes[WORK_N_TIERS]; /* of the units */
    uint64_t staging_bytes;              /* 0 if nothing is streamed */
    uint64_t device_bytes;               /* resident units and staging */
    uint64_t ring_bytes;                 /* for loading, and for good if units stay on storage */
    uint64_t vram_total_bytes, ram_total_bytes;
    double pass_s; /* expected, for one token */
    enum work_tier embedding_tier;
    enum work_tier tiers[]; /* of each unit */
};

/* The caller frees it. A budget that is too small is refused (ENOMEM) with the least that works.
 * A RAM budget of 0 is not: it means no RAM tier, and a ring of the usual size. */
struct plan *plan_new(const struct plan_input *input, struct err *err);

#endif
