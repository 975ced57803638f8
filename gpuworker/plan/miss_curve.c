#include "gpuworker/plan/miss_curve.h"

#include <math.h>
#include <stdlib.h>

static int compare_uses(const void *left, const void *right) {
    float a = *(const float *)left, b = *(const float *)right;
    return (a > b) - (a < b);
}

/* The rarest in a short record are mostly just unlucky, so their own uses would promise too few
 * misses. Instead, each use is judged by the others (Good and Turing's estimate): it is a miss if,
 * without it, its expert would be among the `n_out` rarest. Those within half a use of that tie. */
static double count_misses(const float *n_uses, uint32_t n_experts, uint32_t n_out) {
    double n_misses = 0;
    uint32_t n_rarer = 0, n_as_rare = 0;
    for (uint32_t i = 0; i < n_experts && n_rarer < n_out; i++) {
        while (n_uses[n_rarer] < n_uses[i] - 1.5f) n_rarer++;
        while (n_uses[n_as_rare] < n_uses[i] - 0.5f) n_as_rare++;
        double chance = ((double)n_out - n_rarer) / (n_as_rare - n_rarer + 1);
        n_misses += n_uses[i] * fmin(fmax(chance, 0), 1);
    }
    return n_misses;
}

struct miss_curve miss_curve_of(float *n_uses, uint32_t n_experts) {
    struct miss_curve curve = {0};
    qsort(n_uses, n_experts, sizeof *n_uses, compare_uses);
    double mean_uses = 0;
    for (uint32_t i = 0; i < n_experts; i++) mean_uses += (double)n_uses[i] / n_experts;
    for (uint32_t step = 1; mean_uses > 0 && step <= MISS_CURVE_STEPS; step++) {
        uint32_t n_out = (uint32_t)fmax(n_experts * (1 - (double)step / MISS_CURVE_STEPS), 1);
        curve.rarities[step] =
            (float)fmax(1 - count_misses(n_uses, n_experts, n_out) / (n_out * mean_uses), 0);
    }
    return curve;
}

float miss_curve_rarity(const struct miss_curve *curve, double cached) {
    double steps = fmin(cached, 1) * MISS_CURVE_STEPS;
    int step = (int)fmin(steps, MISS_CURVE_STEPS - 1);
    const float *around = &curve->rarities[step];
    return around[0] + (float)(steps - step) * (around[1] - around[0]);
}
