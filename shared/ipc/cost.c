#include "shared/ipc/cost.h"

/* Fitted to Qwen3-30B-A3B on an H100, but for storage. A layer has a fixed cost, and another if the
 * host must wait for its router. */
static const double nominal_gb_s[WORK_N_TIERS] = {1400, 60, 3};
enum { LAYER_NS = 12000, HOST_WAIT_NS = 35000 };

/* Dense weights are always in the fastest tier that the machine has. */
static enum work_tier home_tier(const struct work_model *model) {
    return model->weight_bytes[WORK_TIER_VRAM] ? WORK_TIER_VRAM : WORK_TIER_RAM;
}

static uint64_t chosen_bytes(const struct work_model *model) {
    return model->n_experts ? model->expert_bytes / model->n_experts * model->n_choices : 0;
}

struct pass_cost cost_of(const struct work_model *model) {
    enum work_tier home = home_tier(model);
    double hits_ns = 0, misses_ns = 0;
    for (enum work_tier tier = home; tier < WORK_N_TIERS; tier++)
        *(tier == home ? &hits_ns : &misses_ns) +=
            (double)chosen_bytes(model) * model->expected_hits[tier] / nominal_gb_s[tier];
    double experts_ns = hits_ns > misses_ns ? hits_ns : misses_ns; /* they overlap */
    if (!(experts_ns > 0)) return (struct pass_cost){0};
    double fixed_ns = (double)model->dense_bytes / nominal_gb_s[home] +
                      (double)model->n_layers * (LAYER_NS + (misses_ns > 0 ? HOST_WAIT_NS : 0));
    return (struct pass_cost){(double)model->n_choices / model->n_experts,
                              experts_ns / (fixed_ns + experts_ns)};
}

double cost_growth(struct pass_cost cost, uint32_t n_tokens) {
    if (cost.chosen == 0) return 1;
    double untouched = 1, factor = 1 - cost.chosen; /* by squaring, to need no libm */
    for (uint32_t bits = n_tokens; bits; bits >>= 1, factor *= factor)
        if (bits & 1) untouched *= factor;
    return 1 - cost.on_experts + cost.on_experts * (1 - untouched) / cost.chosen;
}

uint64_t cost_token_bytes(const struct work_model *model) {
    return model->dense_bytes + chosen_bytes(model);
}

uint64_t cost_missing_bytes(const struct work_model *model) {
    uint64_t size_bytes = 0;
    for (int tier = (int)home_tier(model) + 1; tier < WORK_N_TIERS; tier++)
        size_bytes += (uint64_t)((double)model->expert_bytes * model->expected_hits[tier]);
    return size_bytes;
}
