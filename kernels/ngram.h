/* The n-gram layer, which adds to each residual stream what a table knows of the last few tokens.
 * kernels.h's rules hold. `keys` and `value` are products of the table's rows, and a stream x does
 *
 *     s = RMSNorm(key) . RMSNorm(x) / sqrt(n_embd);   u = sigmoid(sign(s) sqrt(|s|)) * value
 *     x += u + silu(convolution(RMSNorm(u)))
 *
 * The convolution is causal and by channel, with taps that are `dilation` tokens apart. */
#ifndef NTX_KERNELS_NGRAM_H
#define NTX_KERNELS_NGRAM_H

#include "kernels/history.h"

enum { KERN_NGRAM_TAPS = 4 };

struct kern_ngram {
    struct kern_history history; /* (KERN_NGRAM_TAPS - 1) * dilation rows, of all streams */
    uint32_t n_tokens, n_streams, n_embd;
    float *x;
    float *keys;        /* both [n_tokens][n_streams][n_embd]; RMSNorm(u) takes the keys' place */
    const float *value; /* [n_tokens][n_embd] */
    const float *key_norm, *query_norm, *conv_norm; /* [n_streams][n_embd] */
    float norm_eps;
    const float *taps; /* [n_channels][KERN_NGRAM_TAPS], the oldest token's first */

    uint32_t n_spans;
    const struct kern_delta_span *spans;
    const uint32_t *tables;
};

/* The rest is the arithmetic, which every back end shares out in its own way: first the gates of
 * all tokens, then their convolutions, and then the states. */

/* Over one stream's columns. */
struct ngram_sums {
    float key_squares, x_squares, value_squares, product;
};

/* `row` is token * n_streams + stream. */
KERN_INLINE void ngram_add_column(const struct kern_ngram *op, size_t row, size_t col,
                                  struct ngram_sums *sums) {
    size_t at = row * op->n_embd + col, channel = row % op->n_streams * op->n_embd + col;
    float key = op->keys[at], x = op->x[at];
    float value = op->value[row / op->n_streams * op->n_embd + col];
    sums->key_squares += key * key;
    sums->x_squares += x * x;
    sums->value_squares += value * value;
    sums->product += key * op->key_norm[channel] * x * op->query_norm[channel];
}

/* What makes u of the value, and RMSNorm(u) of u but for the gain. */
struct ngram_factors {
    float gate, norm;
};

KERN_INLINE struct ngram_factors ngram_factors_of(const struct kern_ngram *op,
                                                  struct ngram_sums sums) {
    float n = (float)op->n_embd, eps = op->norm_eps;
    float s = sums.product / sqrtf(sums.key_squares / n + eps) / sqrtf(sums.x_squares / n + eps) /
              sqrtf(n);
    float gate = kern_sigmoid(copysignf(sqrtf(fabsf(s)), s));
    struct ngram_factors factors = {gate, 1 / sqrtf(gate * gate * sums.value_squares / n + eps)};
    return factors;
}

KERN_INLINE void ngram_gate_column(const struct kern_ngram *op, size_t row, size_t col,
                                   struct ngram_factors factors) {
    size_t at = row * op->n_embd + col, channel = row % op->n_streams * op->n_embd + col;
    float u = factors.gate * op->value[row / op->n_streams * op->n_embd + col];
    op->x[at] += u;
    op->keys[at] = u * factors.norm * op->conv_norm[channel];
}

KERN_INLINE struct history_view ngram_view(const struct kern_ngram *op) {
    struct history_view view = {op->history, op->keys, op->tables};
    return view;
}

/* For one token's channels from `first` to before `end`. A guess also leaves its input. */
KERN_INLINE void ngram_convolve(const struct kern_ngram *op, uint32_t token, size_t first,
                                size_t end) {
    const struct kern_history *h = &op->history;
    const struct kern_delta_span *span = op->spans;
    while (token >= span->first_token + span->n_tokens) span++;
    uint32_t i = token - span->first_token, dilation = h->n_rows / (KERN_NGRAM_TAPS - 1);
    struct history_view view = ngram_view(op);
    const float *rows[KERN_NGRAM_TAPS];
    for (uint32_t tap = 0; tap < KERN_NGRAM_TAPS; tap++)
        rows[tap] = history_input_row(&view, span, i, h->n_rows - tap * dilation);

    for (size_t c = first; c < end; c++) {
        float sum = 0;
        for (size_t tap = 0; tap < KERN_NGRAM_TAPS; tap++)
            sum += op->taps[c * KERN_NGRAM_TAPS + tap] * (rows[tap] ? rows[tap][c] : 0);
        op->x[(size_t)token * h->n_channels + c] += sum * kern_sigmoid(sum);
    }
    if (i < span->n_certain) return;
    float *cell =
        history_cell_row(h, delta_cell_of(op->tables, span, span->n_earlier + i - span->n_certain));
    for (size_t c = first; c < end; c++) cell[c] = op->keys[(size_t)token * h->n_channels + c];
}

#endif
