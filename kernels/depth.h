/* Attention over depth: in place of one residual stream, each group of layers has a sum of its own,
 * and a block reads a softmax of the sums so far. kernels.h's rules hold. */
#ifndef NTX_KERNELS_DEPTH_H
#define NTX_KERNELS_DEPTH_H

#include "kernels/kernels.h"

enum { KERN_MAX_SUMS = 64 };

#define KERN_DEPTH_EPS 1e-6f /* of the norms here, which have no gain */

/* With n = RMSNorm(sum), y is the mean of the n, weighed by softmax(query . n / sqrt(n_embd)). */
struct kern_depth_mix {
    uint32_t n_tokens, n_embd;
    const float *sums;  /* [][n_tokens][n_embd] */
    uint64_t chosen;    /* a bit for each sum that takes part; not 0 */
    const float *query; /* [n_embd] */
    float *y;           /* [n_tokens][n_embd], and none of those sums */
    float *normed;      /* [n_tokens][normed_stride], or NULL: gets RMSNorm(y) */
    uint32_t normed_stride;
};

/* x = (1 - tanh(forget)) x + tanh(gain) message, value by value. */
struct kern_depth_update {
    uint32_t count;
    float *x;
    const float *message, *gain, *forget;
};

KERN_INLINE const float *depth_sum_row(const struct kern_depth_mix *op, size_t sum, size_t token) {
    return op->sums + (sum * op->n_tokens + token) * op->n_embd;
}

KERN_INLINE float depth_norm_factor(const struct kern_depth_mix *op, float squares) {
    return 1 / sqrtf(squares / (float)op->n_embd + KERN_DEPTH_EPS);
}

KERN_INLINE void depth_update_value(const struct kern_depth_update *op, size_t i) {
    op->x[i] += tanhf(op->gain[i]) * op->message[i] - tanhf(op->forget[i]) * op->x[i];
}

#endif
