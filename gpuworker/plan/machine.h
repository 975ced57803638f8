/* What this machine offers, and the plan that follows from that and the user's budgets. */
#ifndef NTX_GPUWORKER_PLAN_MACHINE_H
#define NTX_GPUWORKER_PLAN_MACHINE_H

#include "gpuworker/backend/backend.h"
#include "gpuworker/model/program.h"
#include "gpuworker/plan/planner.h"

struct budgets { /* each may be WORK_SIZE_AUTO */
    uint64_t vram_bytes, ram_bytes;
};

struct machine {
    const struct backend *device; /* only its figures are used, so it need not be real */
    uint64_t ram_available_bytes, vram_reserve_bytes;
    struct rates rates;
    double cpu_share;         /* as in the settings, but 0 without a GPU */
    bool is_imagined;         /* budgets may exceed what there is */
    struct miss_curve misses; /* by the target's earlier uses here */
};

/* An RTX 4090 on PCIe 4 x16, for planning where there is no GPU. It has no ops. */
extern const struct backend machine_typical_gpu;
extern const struct rates machine_typical_rates; /* of the card and its link alone */

static inline bool machine_has_gpu(const struct machine *machine) {
    return machine->device->free_bytes > 0;
}

/* With no GPU, a VRAM budget sets aside that much host memory to stand for one. */
static inline bool machine_is_one_memory(const struct machine *machine, struct budgets budgets) {
    return !machine_has_gpu(machine) && budgets.vram_bytes == WORK_SIZE_AUTO;
}

/* All that asks for memory, and what it may have. */
struct demand {
    struct budgets budgets;
    const struct model *draft_model; /* or NULL */
    /* The draft's is NULL if it has no weights of its own. */
    const struct program *programs[WORK_N_ROLES];
    bool is_draft_unloaded;
    const float *worth; /* of each of the target's layers in VRAM, or NULL if they are alike */
    uint64_t workspace_bytes, kv_bytes; /* of both roles together */
    uint64_t growth_bytes;              /* what those and the draft may soon take besides */
};

/* Fills in automatic budgets, and cuts those that exceed the machine. The units are the target's
 * and then the draft model's. The caller frees it, which frees them too. */
struct plan_input *machine_plan_input(const struct machine *machine, const struct demand *demand);

/* The plan for that input. */
struct plan *machine_plan(const struct machine *machine, const struct demand *demand,
                          struct err *err);

/* The largest RAM budget that would not be cut, beside this plan's VRAM. */
uint64_t machine_most_ram_bytes(const struct machine *machine, const struct plan *plan);

/* Host memory that no budget counts, and that a buffer may take. */
uint64_t machine_buffer_bytes(const struct machine *machine);

/* Says where the machine gave less than was wanted, if that matters to the plan. */
void machine_explain(const struct machine *machine, const struct plan *plan, struct budgets wanted);

#endif
