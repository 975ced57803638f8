/* How the kernels lay out a delta net's states and pages, which is the same on every back end, and
 * where they find a head's inputs. */
#ifndef NTX_KERNELS_DELTA_LAYOUT_H
#define NTX_KERNELS_DELTA_LAYOUT_H

#include <assert.h>

#include "kernels/delta_net.h"

enum {
    DELTA_SIZE = KERN_DELTA_HEAD_SIZE,
    DELTA_HISTORY = KERN_DELTA_TAPS - 1,
    DELTA_STRIP = 32, /* columns of S, which do not depend on the other columns */
    DELTA_STRIPS = DELTA_SIZE / DELTA_STRIP,
};

enum delta_part { DELTA_Q, DELTA_K, DELTA_V, DELTA_PARTS };

#define DELTA_NO_PARENT UINT32_MAX

struct delta_matrix {
    float strips[DELTA_STRIPS][DELTA_SIZE][DELTA_STRIP]; /* [value / 32][key][value % 32] */
};

/* A state is one of these for each value head. Heads that share a key each keep its history, so
 * that none writes what another reads. */
struct delta_state {
    struct delta_matrix s;
    float history[DELTA_HISTORY][DELTA_PARTS][DELTA_SIZE]; /* the oldest token first */
};
static_assert(sizeof(struct delta_state) == KERN_DELTA_HEAD_STATE_BYTES, "");

KERN_INLINE struct delta_state *delta_state_at(const struct kern_delta_layer *layer, uint32_t frame,
                                               uint32_t head) {
    return (struct delta_state *)(layer->states.data + frame * layer->states.stride_bytes) + head;
}

/* A value head, and what follows from its number. */
struct delta_head {
    uint32_t index, key;
    uint32_t group, place; /* as in kern_delta_input */
    bool leads;            /* it is the first that has this key */
};

KERN_INLINE struct delta_head delta_head_of(struct kern_delta_heads heads, uint32_t index) {
    uint32_t group_size = heads.n_values / heads.n_keys;
    struct delta_head head = {index, index / group_size, index / group_size, index % group_size,
                              index % group_size == 0};
    if (heads.is_tiled) head.key = index % heads.n_keys, head.leads = index < heads.n_keys;
    return head;
}

KERN_INLINE uint32_t delta_first_channel(struct kern_delta_heads heads, struct delta_head head,
                                         uint32_t part) {
    return (part * heads.n_keys + (part == DELTA_V ? head.index : head.key)) * DELTA_SIZE;
}

/* A head's inputs for one token, before the convolution. */
struct delta_inputs {
    const float *parts[DELTA_PARTS], *beta, *alpha;
};

KERN_INLINE const float *delta_input_at(const struct kern_delta_input *input, uint32_t token,
                                        uint32_t group, uint32_t offset) {
    return input->data + (size_t)token * input->row_stride + (group * input->group_stride + offset);
}

KERN_INLINE const float *delta_z_of(const struct kern_delta_net *op, struct delta_head head,
                                    uint32_t token) {
    return delta_input_at(&op->z, token, head.group, head.place * DELTA_SIZE);
}

KERN_INLINE struct delta_inputs delta_token_inputs(const struct kern_delta_net *op,
                                                   struct delta_head head, uint32_t token) {
    struct delta_inputs inputs = {
        {delta_input_at(&op->q, token, head.key, 0), delta_input_at(&op->k, token, head.key, 0),
         delta_input_at(&op->v, token, head.group, head.place * DELTA_SIZE)},
        delta_input_at(&op->beta, token, head.group, head.place),
        delta_input_at(&op->alpha, token, head.group, head.place)};
    return inputs;
}

/* A page is floats: [guess][channel], and then [guess][value head][beta, alpha]. */
KERN_INLINE struct delta_inputs delta_cell_inputs(const struct kern_delta_layer *layer,
                                                  struct delta_head head, uint32_t cell) {
    struct kern_delta_heads heads = layer->heads;
    size_t n_channels = (size_t)(2 * heads.n_keys + heads.n_values) * DELTA_SIZE;
    size_t frame = cell / KERN_DELTA_PAGE_GUESSES, place = cell % KERN_DELTA_PAGE_GUESSES;
    const float *page = (const float *)(layer->pages.data + frame * layer->pages.stride_bytes);
    const float *channels = page + place * n_channels;
    const float *pair =
        page + KERN_DELTA_PAGE_GUESSES * n_channels + 2 * (place * heads.n_values + head.index);
    struct delta_inputs inputs = {{channels + delta_first_channel(heads, head, DELTA_Q),
                                   channels + delta_first_channel(heads, head, DELTA_K),
                                   channels + delta_first_channel(heads, head, DELTA_V)},
                                  pair,
                                  pair + 1};
    return inputs;
}

/* In KDA, [guess][value head][DELTA_SIZE] of alphas come after all that. */
KERN_INLINE struct delta_inputs kda_cell_inputs(const struct kern_delta_layer *layer,
                                                struct delta_head head, uint32_t cell) {
    size_t n_heads = layer->heads.n_values;
    size_t frame = cell / KERN_DELTA_PAGE_GUESSES, place = cell % KERN_DELTA_PAGE_GUESSES;
    const float *page = (const float *)(layer->pages.data + frame * layer->pages.stride_bytes);
    struct delta_inputs inputs = delta_cell_inputs(layer, head, cell);
    inputs.alpha = page + KERN_DELTA_PAGE_GUESSES * n_heads * (DELTA_PARTS * DELTA_SIZE + 2) +
                   (place * n_heads + head.index) * DELTA_SIZE;
    return inputs;
}

/* exp(g) for one row of a head's S. */
KERN_INLINE float kda_decay(const struct kern_delta_layer *layer, size_t head, size_t row,
                            float alpha) {
    float x = alpha + layer->alpha_bias[head * DELTA_SIZE + row], decay = layer->decay[head];
    return expf(layer->least_g < 0 ? layer->least_g * kern_sigmoid(-decay * x)
                                   : decay * kern_softplus(x));
}

KERN_INLINE uint32_t delta_cell_of(const uint32_t *tables, const struct kern_delta_span *span,
                                   uint32_t guess) {
    return tables[span->pages_at + guess / KERN_DELTA_PAGE_GUESSES] * KERN_DELTA_PAGE_GUESSES +
           guess % KERN_DELTA_PAGE_GUESSES;
}

/* Earlier ones too. */
KERN_INLINE uint32_t delta_n_guesses(const struct kern_delta_span *span) {
    return span->n_earlier + span->n_tokens - span->n_certain;
}

/* Of a guess that is not an earlier one. */
KERN_INLINE uint32_t delta_token_of(const struct kern_delta_span *span, uint32_t guess) {
    return span->first_token + span->n_certain + guess - span->n_earlier;
}

#endif
