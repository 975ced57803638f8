/* A short causal convolution by channel, to which its input is added. kernels.h's rules hold.
 *
 *     y = (x + sum over lags of (tap + the token's own tap) * x[lag tokens earlier]) / sqrt(n)
 *
 * where n counts the terms: x, the taps, and the token's own taps if there are any. */
#ifndef NTX_KERNELS_CONVOLUTION_H
#define NTX_KERNELS_CONVOLUTION_H

#include "kernels/history.h"

enum { KERN_CONVOLUTION_TAPS = 4 };

struct kern_convolution {
    struct kern_history history; /* of KERN_CONVOLUTION_TAPS - 1 rows */
    uint32_t n_tokens;
    const float *x;
    float *y;          /* both [n_tokens][n_channels], and they do not overlap */
    uint32_t adds;     /* y += instead */
    const float *taps; /* [n_channels][KERN_CONVOLUTION_TAPS], the oldest token's first */
    /* [n_tokens][n_heads][KERN_CONVOLUTION_TAPS], the newest token's first; or NULL. The channels
     * are shared evenly among the heads. */
    const float *own_taps;
    uint32_t n_heads;

    uint32_t n_spans;
    const struct kern_delta_span *spans;
    const uint32_t *tables;
};

KERN_INLINE struct history_view convolution_view(const struct kern_convolution *op) {
    struct history_view view = {op->history, op->x, op->tables};
    return view;
}

/* For one token's channels from `first` to before `end`. A guess also leaves its input. */
KERN_INLINE void convolution_apply(const struct kern_convolution *op, size_t token, size_t first,
                                   size_t end) {
    const size_t n_taps = KERN_CONVOLUTION_TAPS, n_channels = op->history.n_channels;
    const struct kern_delta_span *span = op->spans;
    while (token >= span->first_token + span->n_tokens) span++;
    uint32_t i = (uint32_t)token - span->first_token;
    struct history_view view = convolution_view(op);
    const float *rows[KERN_CONVOLUTION_TAPS], *x = op->x + token * n_channels;
    for (uint32_t lag = 0; lag < n_taps; lag++) rows[lag] = history_input_row(&view, span, i, lag);

    float *y = op->y + token * n_channels;
    float scale = 1 / sqrtf((float)(1 + (op->own_taps ? 2 : 1) * n_taps));
    for (size_t c = first; c < end; c++) {
        size_t head = op->own_taps ? token * op->n_heads + c * op->n_heads / n_channels : 0;
        float sum = x[c];
        for (size_t lag = 0; lag < n_taps; lag++) {
            float own = op->own_taps ? op->own_taps[head * n_taps + lag] : 0;
            sum += (op->taps[(c + 1) * n_taps - 1 - lag] + own) * (rows[lag] ? rows[lag][c] : 0);
        }
        y[c] = (op->adds ? y[c] : 0) + sum * scale;
    }
    if (i < span->n_certain) return;
    uint32_t cell = delta_cell_of(op->tables, span, span->n_earlier + i - span->n_certain);
    for (size_t c = first; c < end; c++) history_cell_row(&op->history, cell)[c] = x[c];
}

#endif
