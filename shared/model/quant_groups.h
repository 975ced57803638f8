/* The types of few bits and of code tables, unpacked to small integers, 32 weights at a time. Their
 * plain decoders and the portable kernels both start from this. */
#ifndef NTX_SHARED_MODEL_QUANT_GROUPS_H
#define NTX_SHARED_MODEL_QUANT_GROUPS_H

#include "shared/model/quant.h"

/* Weight i is scales[i / 16] * q[i] - mins[i / 16]. */
struct quant_group {
    int8_t q[32];
    float scales[2], mins[2];
};

/* Group `index` of a row of Q2_0, Q2_K, Q3_K, or an FP4 or IQ type. */
void quant_unpack_group(enum quant_type type, const void *row, size_t index, struct quant_group *w);

#endif
