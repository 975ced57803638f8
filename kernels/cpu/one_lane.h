/* What kernels/fetch_plan.h needs to know of its lanes, if one thread is all of them. */
#ifndef NTX_KERNELS_CPU_ONE_LANE_H
#define NTX_KERNELS_CPU_ONE_LANE_H

#include "shared/util.h"

#define LANES static inline
enum { N_LANES = 1 };

LANES uint32_t lane_index(void) {
    return 0;
}

LANES void lanes_meet(void) {}

LANES uint32_t lanes_least(uint32_t value) {
    return value;
}

LANES uint32_t lanes_total(uint32_t value) {
    return value;
}

LANES uint32_t count_up(uint32_t *word) {
    return (*word)++;
}

#define post_alone post
#define clock_ns now_ns

#endif
