/* The n-gram layer, which adds to each residual stream what a table knows of the last few tokens.
 * kernels.h's rules hold. `keys` and `value` are products of the table's rows, and a stream x does
 *
 *     s = RMSNorm(key) . RMSNorm(x) / sqrt(n_embd);   u = sigmoid(sign(s) sqrt(|s|)) * value
 *     x += u + silu(convolution(RMSNorm(u)))
 *
 * The convolution is causal and by channel, with taps that are `dilation` tokens apart. Its past
 * inputs are part of the recurrent state, so spans, guesses and commits are those of delta_net.h.
 */
#ifndef NTX_KERNELS_NGRAM_H
#define NTX_KERNELS_NGRAM_H

#include "kernels/delta_layout.h"

enum { KERN_NGRAM_TAPS = 4 };

/* A state is floats[n_rows][n_channels], the oldest token first, and a page has a row a guess. */
struct kern_ngram_history {
    uint32_t n_rows, n_channels; /* (KERN_NGRAM_TAPS - 1) * dilation, and n_streams * n_embd */
    struct kern_frames states, pages;
};

struct kern_ngram {
    struct kern_ngram_history history;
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

/* As kern_delta_commit. */
struct kern_ngram_commit {
    struct kern_ngram_history history;
    uint32_t state, is_empty, n_guesses;
    const uint32_t *cells;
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

KERN_INLINE float *ngram_state_row(const struct kern_ngram_history *h, size_t frame, size_t row) {
    return (float *)(h->states.data + frame * h->states.stride_bytes) + row * h->n_channels;
}

KERN_INLINE float *ngram_cell_row(const struct kern_ngram_history *h, size_t cell) {
    return (float *)(h->pages.data + cell / KERN_DELTA_PAGE_GUESSES * h->pages.stride_bytes) +
           cell % KERN_DELTA_PAGE_GUESSES * h->n_channels;
}

/* The input that lies `back` tokens before the end of the span's first `count`, which are certain.
 * `back` counts from 1. It is NULL before the start of the sequence. */
KERN_INLINE const float *ngram_certain_row(const struct kern_ngram *op,
                                           const struct kern_delta_span *span, uint32_t count,
                                           uint32_t back) {
    const struct kern_ngram_history *h = &op->history;
    if (back <= count) return op->keys + (size_t)(span->first_token + count - back) * h->n_channels;
    return span->is_empty ? NULL : ngram_state_row(h, span->state, h->n_rows + count - back);
}

/* That of the span's token i, or of its ancestor `back` tokens earlier. */
KERN_INLINE const float *ngram_input_row(const struct kern_ngram *op,
                                         const struct kern_delta_span *span, uint32_t i,
                                         uint32_t back) {
    if (i < span->n_certain) return ngram_certain_row(op, span, i + 1, back + 1);
    uint32_t guess = span->n_earlier + i - span->n_certain;
    for (; back > 0 && guess != DELTA_NO_PARENT; back--)
        guess = op->tables[span->parents_at + guess];
    if (guess == DELTA_NO_PARENT) return ngram_certain_row(op, span, span->n_certain, back + 1);
    if (guess < span->n_earlier)
        return ngram_cell_row(&op->history, delta_cell_of(op->tables, span, guess));
    return op->keys + (size_t)delta_token_of(span, guess) * op->history.n_channels;
}

/* For one token's channels from `first` to before `end`. A guess also leaves its input. */
KERN_INLINE void ngram_convolve(const struct kern_ngram *op, uint32_t token, size_t first,
                                size_t end) {
    const struct kern_ngram_history *h = &op->history;
    const struct kern_delta_span *span = op->spans;
    while (token >= span->first_token + span->n_tokens) span++;
    uint32_t i = token - span->first_token, dilation = h->n_rows / (KERN_NGRAM_TAPS - 1);
    const float *rows[KERN_NGRAM_TAPS];
    for (uint32_t tap = 0; tap < KERN_NGRAM_TAPS; tap++)
        rows[tap] = ngram_input_row(op, span, i, h->n_rows - tap * dilation);

    for (size_t c = first; c < end; c++) {
        float sum = 0;
        for (size_t tap = 0; tap < KERN_NGRAM_TAPS; tap++)
            sum += op->taps[c * KERN_NGRAM_TAPS + tap] * (rows[tap] ? rows[tap][c] : 0);
        op->x[(size_t)token * h->n_channels + c] += sum * kern_sigmoid(sum);
    }
    if (i < span->n_certain) return;
    float *cell =
        ngram_cell_row(h, delta_cell_of(op->tables, span, span->n_earlier + i - span->n_certain));
    for (size_t c = first; c < end; c++) cell[c] = op->keys[(size_t)token * h->n_channels + c];
}

/* The state after `count` tokens. Rows move towards the start, so it may be the span's own. */
KERN_INLINE void ngram_write_state(const struct kern_ngram *op, const struct kern_delta_span *span,
                                   uint32_t count, uint32_t frame, size_t channel) {
    for (uint32_t row = 0; row < op->history.n_rows; row++) {
        const float *from = ngram_certain_row(op, span, count, op->history.n_rows - row);
        ngram_state_row(&op->history, frame, row)[channel] = from ? from[channel] : 0;
    }
}

KERN_INLINE void ngram_advance(const struct kern_ngram *op, const struct kern_delta_span *span,
                               size_t channel) {
    const uint32_t *checkpoint = op->tables + span->checkpoints_at;
    for (uint32_t i = 0; i < span->n_checkpoints; i++, checkpoint += 2)
        ngram_write_state(op, span, checkpoint[0], checkpoint[1], channel);
    if (span->n_certain) ngram_write_state(op, span, span->n_certain, span->state, channel);
}

KERN_INLINE void ngram_replay(const struct kern_ngram_commit *op, size_t channel) {
    const struct kern_ngram_history *h = &op->history;
    for (uint32_t row = 0; row < h->n_rows; row++) {
        uint32_t from = row + op->n_guesses; /* among the state's rows and then the path's */
        float input = 0;
        if (from >= h->n_rows)
            input = ngram_cell_row(h, op->cells[from - h->n_rows])[channel];
        else if (!op->is_empty)
            input = ngram_state_row(h, op->state, from)[channel];
        ngram_state_row(h, op->state, row)[channel] = input;
    }
}

#endif
