/* The feed-forward block, down * (silu(gate * x) * (up * x)): either one for all tokens, or a few
 * of many experts that a router chooses, perhaps with a shared one beside them. */
#ifndef NTX_GPUWORKER_BLOCKS_FFN_H
#define NTX_GPUWORKER_BLOCKS_FFN_H

#include "gpuworker/model/builder.h"

enum ffn_kinds { FFN_DENSE = 1, FFN_EXPERTS = 2 };

struct ffn_shape {
    uint32_t width; /* of the dense block, or of one expert */
    const char *norm_role;

    /* For experts only. */
    enum kern_gating gating;
    enum presence biases;
    uint32_t shared_width; /* of an expert that every token uses, behind a sigmoid; or 0 */
};

/* The widths that the metadata gives, with nothing added. `kinds` are those that the family has. */
struct ffn_shape ffn_read(struct builder *b, unsigned kinds);

void add_ffn(struct builder *b, uint32_t layer, const struct ffn_shape *shape);

#endif
