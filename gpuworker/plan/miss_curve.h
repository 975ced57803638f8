/* The share of a router's choices that a cache of the favourite experts misses, for each size of
 * that cache. Pure arithmetic. */
#ifndef NTX_GPUWORKER_PLAN_MISS_CURVE_H
#define NTX_GPUWORKER_PLAN_MISS_CURVE_H

#include <stdint.h>

enum { MISS_CURVE_STEPS = 64 };

struct miss_curve { /* zeroed, it is that of even routing */
    /* Of the experts outside a cache of i steps, how much less often than the mean they are chosen:
     * from 0 to 1. */
    float rarities[MISS_CURVE_STEPS + 1];
};

/* From how often each expert was chosen. It sorts `n_uses`. */
struct miss_curve miss_curve_of(float *n_uses, uint32_t n_experts);

/* For a cache of that part of the experts. It misses (1 - cached) * (1 - rarity) of the choices. */
float miss_curve_rarity(const struct miss_curve *curve, double cached);

#endif
