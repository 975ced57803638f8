/* A model as the worker sees it: its shape, and where each tensor lies in the ioserver's sources.
 * It is made from the GGUF headers alone and never changes. */
#ifndef NTX_GPUWORKER_MODEL_MODEL_H
#define NTX_GPUWORKER_MODEL_MODEL_H

#include <stdbool.h>
#include <stdint.h>

#include "gpuworker/model/architecture.h"
#include "gpuworker/model/rope.h"
#include "gpuworker/model/shards.h"
#include "kernels/mixture.h"
#include "shared/err.h"

/* The matrices of one matmul, which are placed and moved together. */
struct unit {
    uint32_t layer; /* n_layers for the output matrix */
    uint32_t n_tensors;
    struct tensor tensors[KERN_MAX_MATRICES];
    uint64_t device_at[KERN_MAX_MATRICES], device_bytes; /* how they are packed on the device */
};

enum layer_unit { UNIT_QKV, UNIT_ATTN_OUT, UNIT_GATE_UP, UNIT_DOWN, UNITS_PER_LAYER };

/* One layer's experts. The tensors are expert 0's, and each later expert's follow them directly. */
struct expert_row {
    struct tensor tensors[KERN_EXPERT_MATRICES];
};

struct model {
    uint32_t n_layers, n_embd, n_ffn, n_vocab, train_ctx_size;
    uint32_t n_heads, n_kv_heads, head_size;
    float norm_eps;
    struct rope rope;

    /* A token sees so many positions, its own too, in all but the last layer of each period. */
    uint32_t window_size, window_period; /* both 0 if no layer has a window */

    struct unit embedding; /* a table of one tensor, which stays on the host */
    bool is_tied;          /* the output matrix is the embedding table */

    uint32_t n_units;
    struct unit *units; /* in the order of a pass: the layers' own, then the output's */
    struct tensor (*vectors)[N_VECTORS]; /* [n_layers + 1]; n_cols is 0 in one that is absent */

    /* In a mixture n_ffn is one expert's, and the layers' feed-forward units have no tensors. */
    uint32_t n_experts, n_choices; /* in a layer, and for a token; both 0 in a dense model */
    enum kern_gating gating;
    struct expert_row *experts; /* [n_layers] */
};

/* Refuses, by name, whatever it would not compute correctly. */
struct model *model_new(struct shards *shards, struct err *err);
void model_free(struct model *model);

/* Gives no logits for tokens from `n_vocab` on. */
void model_limit_vocabulary(struct model *model, uint32_t n_vocab);

static inline uint32_t model_output_unit(const struct model *model) {
    return model->n_units - 1;
}

static inline bool model_has_window(const struct model *model, uint32_t layer) {
    return model->window_size && (layer + 1) % model->window_period != 0;
}

/* What all that is not a matrix takes in the files. */
uint64_t model_vector_bytes(const struct model *model);

uint64_t unit_weight_bytes(const struct unit *unit);

#endif
