/* Seeded numbers for the property tests. */
#ifndef NTX_TESTS_WORKER_RANDOM_H
#define NTX_TESTS_WORKER_RANDOM_H

#include <stdint.h>

/* From 0 to bound - 1. The high half of Knuth's 64-bit linear congruential generator. */
static inline uint32_t random_below(uint64_t *state, uint32_t bound) {
    *state = *state * UINT64_C(6364136223846793005) + UINT64_C(1442695040888963407);
    return (uint32_t)((*state >> 32) * bound >> 32);
}

#endif
