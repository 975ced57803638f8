/* The device memory that passes need besides the units and the KV cache: vectors and activations.
 * It is one block of the pool, and its size follows from the model and the context alone. */
#ifndef NTX_GPUWORKER_PASS_WORKSPACE_H
#define NTX_GPUWORKER_PASS_WORKSPACE_H

#include <stdint.h>

#include "gpuworker/backend/backend.h"
#include "gpuworker/model/model.h"
#include "shared/util.h"

enum {
    WORKSPACE_LOGIT_ROWS = 32,
    WORKSPACE_LEAST_TOKENS = 256, /* a node for every sequence that can be open */
};

/* Offsets in the block. */
struct workspace {
    uint32_t n_tokens;
    size_t input_at, input_bytes; /* see batch.h; it starts with the residual stream */
    size_t q_at, k_at, v_at, attended_at;
    size_t ffn_at, choices_at; /* in a mixture, the first is the experts' outputs */
    size_t logits_at, top_at;
    size_t scratch_at;

    uint32_t vectors;            /* the VECTOR_BITs of those that it has room for */
    size_t vector_at[N_VECTORS]; /* in layer 0, or the output's */
    size_t layer_vectors_bytes;  /* from one layer's vectors to the next one's */
    size_t size_bytes;
};

/* For passes of about `n_tokens`. A GPU picks its kernels by the size of the batch, so that must
 * not depend on the budgets. */
struct workspace workspace_lay_out(const struct model *model, uint32_t n_tokens, uint32_t ctx_size,
                                   const struct backend_ops *ops);

/* Just what feed-forward blocks need. */
struct workspace workspace_lay_out_share(const struct model *model, uint32_t n_tokens,
                                         const struct backend_ops *ops);

static inline size_t workspace_top_bytes(void) {
    return WORKSPACE_LOGIT_ROWS * kern_top_row_bytes(KERN_MAX_TOP);
}

static inline bool workspace_has_vector(const struct workspace *ws, const struct model *model,
                                        uint32_t layer, enum vector vector) {
    return ws->vectors & VECTOR_BIT(vector) && model->vectors[layer][vector].n_cols;
}

static inline size_t workspace_vector_at(const struct workspace *ws, uint32_t layer,
                                         enum vector vector) {
    return ws->vector_at[vector] +
           (vector < VECTOR_OUTPUT_NORM ? layer * ws->layer_vectors_bytes : 0);
}

#endif
