/* What a sequence keeps from one pass to the next. Each kind of state is pages of one size, and a
 * page holds its part for all the blocks that keep that kind. */
#ifndef NTX_GPUWORKER_MODEL_STATE_LAYOUT_H
#define NTX_GPUWORKER_MODEL_STATE_LAYOUT_H

#include <stdbool.h>

#include "kernels/convolution.h"

enum state_kind {
    STATE_PAGED,     /* keys and values of every token, KERN_PAGE_SLOTS to a page */
    STATE_WINDOWED,  /* the same, but pages that have left the window are dropped */
    STATE_RECURRENT, /* one page, which each certain token changes */
    STATE_GUESSES,   /* the inputs from which a commit advances that one */
    STATE_N_KINDS,
    STATE_N_KV_KINDS = STATE_RECURRENT,
};

struct state_layout {
    struct kern_kv kv[STATE_N_KV_KINDS]; /* without `data` */
    uint32_t window_size;                /* positions that a token sees, its own too */
    struct kern_delta_heads delta_heads;
    uint32_t n_delta_layers;
    uint32_t n_ngram_rows, n_ngram_channels; /* as in kern_history, or 0 */
    uint32_t n_convolved;                    /* channels of all short convolutions */
    uint32_t n_hidden; /* floats of the last token's residual, if the next token needs that */
};

/* A recurrent state and a page of guesses have a part for each delta net, and then the n-gram
 * layer's. This is where one of them starts. Short convolutions come last. */
static inline size_t state_part_at(const struct state_layout *layout, enum state_kind kind,
                                   uint32_t slot) {
    return slot * (kind == STATE_RECURRENT ? kern_delta_state_bytes(layout->delta_heads)
                                           : kern_delta_page_bytes(layout->delta_heads));
}

/* Where the history of the short convolution with that first channel starts. */
static inline size_t state_history_at(const struct state_layout *layout, enum state_kind kind,
                                      uint32_t channel) {
    bool is_state = kind == STATE_RECURRENT;
    size_t n_ngram_rows = is_state ? layout->n_ngram_rows : KERN_DELTA_PAGE_GUESSES;
    size_t n_rows = is_state ? KERN_CONVOLUTION_TAPS - 1 : KERN_DELTA_PAGE_GUESSES;
    return state_part_at(layout, kind, layout->n_delta_layers) +
           sizeof(float) * (n_ngram_rows * layout->n_ngram_channels + n_rows * channel);
}

/* 0 if no block keeps that kind. */
static inline size_t state_page_bytes(const struct state_layout *layout, enum state_kind kind) {
    if (kind < STATE_N_KV_KINDS) return kern_kv_page_bytes(&layout->kv[kind]);
    return state_history_at(layout, kind, layout->n_convolved);
}

/* A block keeps the extra halves of each slot up to `end`. */
static inline void state_add_extra(struct state_layout *layout, enum state_kind kind,
                                   uint32_t end) {
    if (layout->kv[kind].n_extra < end) layout->kv[kind].n_extra = end;
}

static inline bool state_is_recurrent(const struct state_layout *layout) {
    return layout->n_delta_layers || layout->n_convolved;
}

static inline uint32_t state_pages_for(uint32_t n_tokens) {
    return (n_tokens + KERN_PAGE_SLOTS - 1) / KERN_PAGE_SLOTS;
}

/* The first windowed page that the token at `position` sees. */
static inline uint32_t state_window_start(const struct state_layout *layout, uint32_t position) {
    if (position < layout->window_size) return 0;
    return (position + 1 - layout->window_size) / KERN_PAGE_SLOTS;
}

/* Whether a sequence can resume only where a checkpoint was taken, and not after any token. */
static inline bool state_needs_checkpoints(const struct state_layout *layout) {
    return layout->window_size || state_is_recurrent(layout) || layout->n_hidden;
}

#endif
