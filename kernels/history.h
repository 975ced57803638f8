/* The past inputs of a causal convolution. They are part of the recurrent state, so spans, guesses
 * and commits are those of delta_net.h. */
#ifndef NTX_KERNELS_HISTORY_H
#define NTX_KERNELS_HISTORY_H

#include "kernels/delta_layout.h"

/* A state is floats[n_rows][n_channels], the oldest token first, and a page has a row a guess. */
struct kern_history {
    uint32_t n_rows, n_channels;
    struct kern_frames states, pages;
};

/* As kern_delta_commit. */
struct kern_history_commit {
    struct kern_history history;
    uint32_t state, is_empty, n_guesses;
    const uint32_t *cells;
};

/* A history, and the tokens of a batch that follow it. */
struct history_view {
    struct kern_history history;
    const float *inputs; /* [n_tokens][n_channels] */
    const uint32_t *tables;
};

KERN_INLINE float *history_state_row(const struct kern_history *h, size_t frame, size_t row) {
    return (float *)(h->states.data + frame * h->states.stride_bytes) + row * h->n_channels;
}

KERN_INLINE float *history_cell_row(const struct kern_history *h, size_t cell) {
    return (float *)(h->pages.data + cell / KERN_DELTA_PAGE_GUESSES * h->pages.stride_bytes) +
           cell % KERN_DELTA_PAGE_GUESSES * h->n_channels;
}

/* The input that lies `back` tokens before the end of the span's first `count`, which are certain.
 * `back` counts from 1. It is NULL before the start of the sequence. */
KERN_INLINE const float *history_certain_row(const struct history_view *view,
                                             const struct kern_delta_span *span, uint32_t count,
                                             uint32_t back) {
    const struct kern_history *h = &view->history;
    if (back <= count)
        return view->inputs + (size_t)(span->first_token + count - back) * h->n_channels;
    return span->is_empty ? NULL : history_state_row(h, span->state, h->n_rows + count - back);
}

/* That of the span's token i, or of its ancestor `back` tokens earlier. */
KERN_INLINE const float *history_input_row(const struct history_view *view,
                                           const struct kern_delta_span *span, uint32_t i,
                                           uint32_t back) {
    if (i < span->n_certain) return history_certain_row(view, span, i + 1, back + 1);
    uint32_t guess = span->n_earlier + i - span->n_certain;
    for (; back > 0 && guess != DELTA_NO_PARENT; back--)
        guess = view->tables[span->parents_at + guess];
    if (guess == DELTA_NO_PARENT) return history_certain_row(view, span, span->n_certain, back + 1);
    if (guess < span->n_earlier)
        return history_cell_row(&view->history, delta_cell_of(view->tables, span, guess));
    return view->inputs + (size_t)delta_token_of(span, guess) * view->history.n_channels;
}

/* The state after `count` tokens. Rows move towards the start, so it may be the span's own. */
KERN_INLINE void history_write_state(const struct history_view *view,
                                     const struct kern_delta_span *span, uint32_t count,
                                     uint32_t frame, size_t channel) {
    for (uint32_t row = 0; row < view->history.n_rows; row++) {
        const float *from = history_certain_row(view, span, count, view->history.n_rows - row);
        history_state_row(&view->history, frame, row)[channel] = from ? from[channel] : 0;
    }
}

KERN_INLINE void history_advance(const struct history_view *view,
                                 const struct kern_delta_span *span, size_t channel) {
    const uint32_t *checkpoint = view->tables + span->checkpoints_at;
    for (uint32_t i = 0; i < span->n_checkpoints; i++, checkpoint += 2)
        history_write_state(view, span, checkpoint[0], checkpoint[1], channel);
    if (span->n_certain) history_write_state(view, span, span->n_certain, span->state, channel);
}

KERN_INLINE void history_replay(const struct kern_history_commit *op, size_t channel) {
    const struct kern_history *h = &op->history;
    for (uint32_t row = 0; row < h->n_rows; row++) {
        uint32_t from = row + op->n_guesses; /* among the state's rows and then the path's */
        float input = 0;
        if (from >= h->n_rows)
            input = history_cell_row(h, op->cells[from - h->n_rows])[channel];
        else if (!op->is_empty)
            input = history_state_row(h, op->state, from)[channel];
        history_state_row(h, op->state, row)[channel] = input;
    }
}

#endif
