#include "shared/ipc/effort.h"

static const double nominal_gb_s[WORK_N_TIERS] = {1000, 50, 3};

/* Dense weights are always in the fastest tier that the machine has. */
static enum work_tier home_tier(const struct work_model *model) {
    return model->weight_bytes[WORK_TIER_VRAM] ? WORK_TIER_VRAM : WORK_TIER_RAM;
}

static uint64_t chosen_bytes(const struct work_model *model) {
    return model->n_experts ? model->expert_bytes / model->n_experts * model->n_choices : 0;
}

struct effort effort_of(const struct work_model *model) {
    double dense_ns = (double)model->dense_bytes / nominal_gb_s[home_tier(model)], experts_ns = 0;
    for (int tier = 0; tier < WORK_N_TIERS; tier++)
        experts_ns += (double)chosen_bytes(model) * model->expected_hits[tier] / nominal_gb_s[tier];
    if (!(experts_ns > 0)) return (struct effort){0};
    return (struct effort){(double)model->n_choices / model->n_experts,
                           experts_ns / (dense_ns + experts_ns)};
}

double effort_growth(struct effort effort, uint32_t n_tokens) {
    if (effort.chosen == 0) return 1;
    double untouched = 1, factor = 1 - effort.chosen; /* by squaring, to need no libm */
    for (uint32_t bits = n_tokens; bits; bits >>= 1, factor *= factor)
        if (bits & 1) untouched *= factor;
    return 1 - effort.on_experts + effort.on_experts * (1 - untouched) / effort.chosen;
}

uint64_t effort_token_bytes(const struct work_model *model) {
    return model->dense_bytes + chosen_bytes(model);
}

uint64_t effort_missing_bytes(const struct work_model *model) {
    uint64_t size_bytes = 0;
    for (int tier = (int)home_tier(model) + 1; tier < WORK_N_TIERS; tier++)
        size_bytes += (uint64_t)((double)model->expert_bytes * model->expected_hits[tier]);
    return size_bytes;
}
