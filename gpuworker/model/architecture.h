/* What sets one family of models apart from the others. docs/architectures.md says how to add one.
 */
#ifndef NTX_GPUWORKER_MODEL_ARCHITECTURE_H
#define NTX_GPUWORKER_MODEL_ARCHITECTURE_H

#include <stdbool.h>
#include <stdint.h>

#include "kernels/mixture.h"
#include "shared/err.h"
#include "shared/model/gguf.h"

/* The small tensors, which passes keep at hand as floats. */
enum vector {
    VECTOR_ATTN_NORM,
    VECTOR_Q_BIAS,
    VECTOR_K_BIAS,
    VECTOR_V_BIAS,
    VECTOR_Q_NORM,
    VECTOR_K_NORM,
    VECTOR_SINKS,
    VECTOR_ATTN_OUT_BIAS,
    VECTOR_FFN_NORM,
    VECTOR_ROUTER, /* [n_experts][n_embd] */
    VECTOR_ROUTER_BIAS,
    VECTOR_GATE_BIASES, /* these three are [n_experts][rows], as enum kern_expert_matrix goes */
    VECTOR_UP_BIASES,
    VECTOR_DOWN_BIASES,
    VECTOR_OUTPUT_NORM, /* from here on they are the output's, which counts as layer n_layers */
    VECTOR_OUTPUT_BIAS,
    N_VECTORS,
};

#define VECTOR_BIT(vector) (UINT32_C(1) << (vector))

enum feed_forward { FEED_FORWARD_DENSE = 1, FEED_FORWARD_MIXTURE = 2 };

struct architecture {
    const char *name;       /* in general.architecture, and before each of its keys */
    unsigned feed_forwards; /* those of enum feed_forward that it may have */
    enum kern_gating gating;

    /* Sets of VECTOR_BITs, besides the three norms that all have and a mixture's router. */
    uint32_t needed_vectors, optional_vectors;
    const char *ffn_norm_name; /* NULL for the usual one */

    bool is_rope_split;     /* see struct kern_attention */
    bool has_rope_divisors; /* it heeds rope_freqs.weight */
    uint32_t window_period; /* of so many layers all but the last have a sliding window; or 0 */
};

/* If the file is not a model, or not of an architecture that ntx runs, the error says what it is.
 */
const struct architecture *architecture_find(const struct gguf *meta, struct err *err);

#endif
