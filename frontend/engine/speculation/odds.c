#include "frontend/engine/speculation/odds.h"

#include <math.h>

/* In expected hits: what the drafter's own word counts for, and how far back the count goes. */
#define TRUST 2.0F
#define MEMORY 64.0F

/* Each bin has twice the odds of the one before, so both ends of the scale are told apart. */
static int bin_of(float claim) {
    return (int)fminf(fmaxf(log2f(claim / (1 - claim)) + 9, 0), ODDS_BINS - 1);
}

float odds_correct(const struct odds *odds, float claim) {
    const struct odds_bin *bin = &odds->bins[bin_of(claim)];
    return claim * (bin->came_true + TRUST) / (bin->claimed + TRUST);
}

void odds_record(struct odds *odds, float claim, bool came_true) {
    struct odds_bin *bin = &odds->bins[bin_of(claim)];
    float kept = 1 - claim / MEMORY;
    bin->claimed = bin->claimed * kept + claim;
    bin->came_true = bin->came_true * kept + (came_true ? 1.0F : 0.0F);
}
