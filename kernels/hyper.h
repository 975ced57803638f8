/* Hyper-connections: several residual streams in place of one. A block reads a gated mean of the
 * normed streams n, and each stream gains the block's output with a weight of its own:
 *
 *     input = mean over s of n[s] * sigmoid(up * silu(down * n / n_streams))[s]
 *     stream[s] += output * 2 sigmoid((inject * n)[s] / n_streams)
 *
 * Here are the steps that are neither a norm nor a product. kernels.h's rules hold. */
#ifndef NTX_KERNELS_HYPER_H
#define NTX_KERNELS_HYPER_H

#include "kernels/kernels.h"

enum kern_hyper_step {
    KERN_HYPER_SILU,  /* row = silu(row / n_streams) */
    KERN_HYPER_READ,  /* row = the mean of streams * sigmoid(gates), and update = 0 */
    KERN_HYPER_WRITE, /* streams += update * 2 sigmoid(gates / n_streams) */
};

struct kern_hyper {
    enum kern_hyper_step step;
    uint32_t n_tokens, n_streams, n_cols;
    float *streams;      /* [n_tokens][n_streams][n_cols] */
    const float *gates;  /* the same to read, and [n_tokens][n_streams] to write */
    float *row, *update; /* [n_tokens][n_cols] */
};

/* A step's whole work on one column of one token. */
KERN_INLINE void kern_hyper_column(const struct kern_hyper *op, size_t token, size_t col) {
    size_t at = token * op->n_cols + col, first = token * op->n_streams;
    float share = 1 / (float)op->n_streams, sum = 0;
    switch (op->step) {
    case KERN_HYPER_SILU: op->row[at] *= share * kern_sigmoid(share * op->row[at]); break;
    case KERN_HYPER_READ:
        for (size_t s = first; s < first + op->n_streams; s++)
            sum +=
                op->streams[s * op->n_cols + col] * kern_sigmoid(op->gates[s * op->n_cols + col]);
        op->row[at] = share * sum;
        op->update[at] = 0;
        break;
    case KERN_HYPER_WRITE:
        for (size_t s = first; s < first + op->n_streams; s++)
            op->streams[s * op->n_cols + col] +=
                op->update[at] * 2 * kern_sigmoid(share * op->gates[s]);
        break;
    }
}

#endif
