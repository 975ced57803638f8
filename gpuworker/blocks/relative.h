/* Attention with a learned bias by distance in place of RoPE, as in Inkling. Keys and values pass
 * short convolutions, and queries and keys are clipped. Each token has its own sinks and gates.
 * Its inputs are those of depth.h, and its result takes the residual's place. */
#ifndef NTX_GPUWORKER_BLOCKS_RELATIVE_H
#define NTX_GPUWORKER_BLOCKS_RELATIVE_H

#include "gpuworker/blocks/attention.h"

struct relative_shape {
    struct attention_shape heads;
    uint32_t n_terms, n_distances; /* as in kern_relative */
    float head_limit, terms_limit; /* as in kern_clip */
};

/* Unless it `has_three_inputs`, keys and values come from the residual too. */
void add_relative_attention(struct builder *b, uint32_t layer, const struct relative_shape *shape,
                            bool has_three_inputs);

#endif
