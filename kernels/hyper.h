/* Hyper-connections: several residual streams in place of one. A block reads a gated mean of the
 * normed streams n, and each stream gains the block's output with a weight of its own:
 *
 *     input = mean over s of n[s] * sigmoid(up * silu(down * n / n_streams))[s]
 *     stream[s] += output * 2 sigmoid((inject * n)[s] / n_streams)
 *
 * The norm and the products with `down` and `inject` are plain operations. kernels.h's rules hold.
 */
#ifndef NTX_KERNELS_HYPER_H
#define NTX_KERNELS_HYPER_H

#include <stdbool.h>

#include "kernels/kernels.h"

struct kern_hyper_read {
    /* Of one matrix, stored. Its x holds down * n, and afterwards both that and y hold anything. */
    struct kern_matmul up;
    uint32_t n_streams, n_cols;
    const float *normed; /* [n_tokens][n_streams][n_cols] */
    float *input,
        *update; /* [n_tokens][n_cols]; the second becomes zeros, for the block's output */
};

struct kern_hyper_write {
    uint32_t n_tokens, n_streams, n_cols;
    float *streams;          /* [n_tokens][n_streams][n_cols] */
    const float *update;     /* [n_tokens][n_cols] */
    const float *injections; /* [n_tokens][n_streams] */

    /* Unless its gain is NULL, the next block's norm of all these streams, which follows. */
    struct kern_norm next;
};

/* The norm must not overwrite what other rows still have to read. */
static inline bool kern_hyper_can_precede(const struct kern_hyper_write *op,
                                          const struct kern_norm *next) {
    size_t n_rows = (size_t)op->n_tokens * op->n_streams;
    return !op->next.gain && next->gain && next->x == op->streams && !next->rows &&
           next->n_cols == op->n_cols && next->n_rows == n_rows &&
           next->y >= op->injections + n_rows &&
           next->y >= op->update + (size_t)op->n_tokens * op->n_cols;
}

KERN_INLINE float kern_hyper_silu(const struct kern_hyper_read *op, float low) {
    float share = 1 / (float)op->n_streams;
    return low * (share * kern_sigmoid(share * low));
}

/* What follows the product, for one column of one token. */
KERN_INLINE void kern_hyper_mean(const struct kern_hyper_read *op, size_t token, size_t col) {
    float sum = 0;
    for (size_t s = token * op->n_streams; s < (token + 1) * op->n_streams; s++)
        sum += op->normed[s * op->n_cols + col] * kern_sigmoid(op->up.y[0][s * op->n_cols + col]);
    op->input[token * op->n_cols + col] = 1 / (float)op->n_streams * sum;
    op->update[token * op->n_cols + col] = 0;
}

/* `row` is token * n_streams + stream. */
KERN_INLINE float kern_hyper_weight(const struct kern_hyper_write *op, size_t row) {
    return 2 * kern_sigmoid(1 / (float)op->n_streams * op->injections[row]);
}

#endif
