/* What this machine offers, and the plan that follows from that and the user's budgets. */
#ifndef NTX_GPUWORKER_PLAN_MACHINE_H
#define NTX_GPUWORKER_PLAN_MACHINE_H

#include "gpuworker/backend/backend.h"
#include "gpuworker/model/model.h"
#include "gpuworker/plan/planner.h"
#include "gpuworker/serve/settings.h"

struct machine {
    const struct backend *device; /* only its figures are used, so it need not be real */
    uint64_t ram_available_bytes, vram_reserve_bytes;
    double link_gb_s, cpu_gb_s; /* the second is 0 if the CPU takes no share */
    double cpu_share;           /* as in the settings */
    bool is_imagined;           /* budgets may exceed what there is */
};

/* An RTX 4090 on PCIe 4 x16, for planning where there is no GPU. It has no ops. */
extern const struct backend machine_typical_gpu;
#define MACHINE_TYPICAL_LINK_GB_S 24.0

static inline bool machine_has_gpu(const struct machine *machine) {
    return machine->device->free_bytes > 0;
}

/* With no GPU, a VRAM budget sets aside that much host memory to stand for one. */
static inline bool machine_is_one_memory(const struct machine *machine, struct budgets budgets) {
    return !machine_has_gpu(machine) && budgets.vram_bytes == WORK_SIZE_AUTO;
}

/* What to expect, before anything has been measured on the model. */
struct balance_rates machine_rates(const struct machine *machine);

/* All that asks for memory, and what it may have. */
struct demand {
    struct budgets budgets;
    const struct model *target, *draft; /* the second is NULL without a draft model */
    bool is_draft_away;
    /* Of each of the target's layers, or NULL if they are alike. The highest have the first claim
     * on VRAM, and those of 0 are skipped. */
    const float *worth;
    uint64_t workspace_bytes, kv_bytes; /* of both roles together */
    uint64_t growth_bytes;              /* what those and the draft may soon take besides */
};

static inline bool demand_skips(const struct demand *demand, uint32_t layer) {
    return demand->worth && layer < demand->target->n_layers && demand->worth[layer] == 0;
}

/* Fills in automatic budgets, cuts those that exceed the machine, and plans. The plan's units are
 * the target's and its embedding table, and then the same of the draft. */
struct plan *machine_plan(const struct machine *machine, const struct demand *demand,
                          struct err *err);

/* The largest RAM budget that would not be cut, beside this plan's VRAM. */
uint64_t machine_most_ram_bytes(const struct machine *machine, const struct plan *plan);

/* Says where the machine gave less than was wanted, if that matters to the plan. */
void machine_explain(const struct machine *machine, const struct plan *plan, struct budgets wanted);

#endif
