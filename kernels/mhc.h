/* Manifold-constrained hyper-connections (arXiv:2512.24880): four residual streams, which each
 * block reads and writes with weights of the token's own.
 *
 *     input = sum over s of read[s] stream[s]
 *     stream[t] = write[t] output + sum over s of carry[s][t] stream[s]
 *
 * The weights come from one product with the RMSNorm of all streams together. Sinkhorn's iteration
 * makes each row and column of `carry` sum to 1. kernels.h's rules hold. */
#ifndef NTX_KERNELS_MHC_H
#define NTX_KERNELS_MHC_H

#include "kernels/kernels.h"

enum { KERN_MHC_STREAMS = 4 };

struct mhc_weights {
    float read[KERN_MHC_STREAMS], write[KERN_MHC_STREAMS],
        carry[KERN_MHC_STREAMS][KERN_MHC_STREAMS];
};

enum { KERN_MHC_WEIGHTS = sizeof(struct mhc_weights) / sizeof(float) };

enum kern_mhc_step { KERN_MHC_READ, KERN_MHC_WRITE };

struct kern_mhc {
    enum kern_mhc_step step;
    uint32_t n_tokens, n_cols;
    float *streams; /* [n_tokens][KERN_MHC_STREAMS][n_cols] */
    float *input;   /* [n_tokens][n_cols] */
    float *output;  /* the same, or NULL. Reading makes it zeros. */

    /* [n_tokens][n_mixes]: the product, without the norm's factor. Reading turns it into the
     * weights. If it is NULL, the input is the streams' mean, and each becomes that plus the
     * output. */
    float *mixes;
    uint32_t n_mixes;            /* KERN_MHC_WEIGHTS, or just those to read with */
    const float *scales, *bases; /* of the mixes: one for each kind of weight, and [n_mixes] */
    uint32_t n_rounds;
    float eps, norm_eps;
};

/* The rest is shared by the back ends. `factor` is the norm's. */

KERN_INLINE float mhc_mix(const struct kern_mhc *op, size_t token, uint32_t i, float factor) {
    uint32_t kind = i < 2 * KERN_MHC_STREAMS ? i / KERN_MHC_STREAMS : 2;
    return op->mixes[token * op->n_mixes + i] * factor * op->scales[kind] + op->bases[i];
}

/* Divides each row, or each column, by its sum. */
KERN_INLINE void mhc_balance(struct mhc_weights *w, int by_row, float eps) {
    for (int i = 0; i < KERN_MHC_STREAMS; i++) {
        float sum = eps;
        for (int j = 0; j < KERN_MHC_STREAMS; j++) sum += w->carry[by_row ? i : j][by_row ? j : i];
        float factor = 1 / sum;
        for (int j = 0; j < KERN_MHC_STREAMS; j++)
            w->carry[by_row ? i : j][by_row ? j : i] *= factor;
    }
}

KERN_INLINE void mhc_weigh_reading(const struct kern_mhc *op, size_t token, float factor) {
    for (uint32_t s = 0; s < KERN_MHC_STREAMS; s++)
        op->mixes[token * op->n_mixes + s] = kern_sigmoid(mhc_mix(op, token, s, factor)) + op->eps;
}

KERN_INLINE void mhc_weigh_writing(const struct kern_mhc *op, size_t token, float factor) {
    if (op->n_mixes < KERN_MHC_WEIGHTS) return;
    struct mhc_weights w, *to = (struct mhc_weights *)op->mixes + token;
    for (uint32_t s = 0; s < KERN_MHC_STREAMS; s++) {
        float *row = w.carry[s], most = -INFINITY, sum = 0;
        w.write[s] = 2 * kern_sigmoid(mhc_mix(op, token, KERN_MHC_STREAMS + s, factor));
        for (uint32_t t = 0; t < KERN_MHC_STREAMS; t++) {
            row[t] = mhc_mix(op, token, (2 + s) * KERN_MHC_STREAMS + t, factor);
            most = fmaxf(most, row[t]);
        }
        for (int t = 0; t < KERN_MHC_STREAMS; t++) sum += row[t] = expf(row[t] - most);
        for (int t = 0; t < KERN_MHC_STREAMS; t++) row[t] = row[t] / sum + op->eps;
    }
    mhc_balance(&w, 0, op->eps);
    for (uint32_t round = 1; round < op->n_rounds; round++) {
        mhc_balance(&w, 1, op->eps);
        mhc_balance(&w, 0, op->eps);
    }
    for (int s = 0; s < KERN_MHC_STREAMS; s++) {
        to->write[s] = w.write[s];
        for (int t = 0; t < KERN_MHC_STREAMS; t++) to->carry[s][t] = w.carry[s][t];
    }
}

/* A step's work on one column of one token, once the mixes are weights. */
KERN_INLINE void mhc_column(const struct kern_mhc *op, size_t token, size_t col) {
    const float *weights = op->mixes ? op->mixes + token * op->n_mixes : NULL;
    float *streams = op->streams + token * KERN_MHC_STREAMS * op->n_cols + col;
    float x[KERN_MHC_STREAMS], sum = 0, even = 1.0f / KERN_MHC_STREAMS;
    size_t at = token * op->n_cols + col;
    for (size_t s = 0; s < KERN_MHC_STREAMS; s++) x[s] = streams[s * op->n_cols];
    if (op->step == KERN_MHC_READ) {
        for (int s = 0; s < KERN_MHC_STREAMS; s++) sum += (weights ? weights[s] : even) * x[s];
        op->input[at] = sum;
        if (op->output) op->output[at] = 0;
        return;
    }
    const struct mhc_weights *w = (const struct mhc_weights *)weights;
    float output = op->output ? op->output[at] : 0;
    for (size_t t = 0; t < KERN_MHC_STREAMS; t++) {
        sum = w ? w->write[t] * output : output;
        for (int s = 0; s < KERN_MHC_STREAMS; s++) sum += (w ? w->carry[s][t] : even) * x[s];
        streams[t * op->n_cols] = sum;
    }
}

#endif
