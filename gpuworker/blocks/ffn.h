/* The feed-forward block, down * (silu(gate * x) * (up * x)): either one for all tokens, or a few
 * of many experts that a router chooses, perhaps with a shared one beside them. */
#ifndef NTX_GPUWORKER_BLOCKS_FFN_H
#define NTX_GPUWORKER_BLOCKS_FFN_H

#include "gpuworker/model/builder.h"

enum ffn_kinds {
    FFN_DENSE = 1,
    FFN_EXPERTS = 2,         /* weighed by a softmax */
    FFN_SIGMOID_EXPERTS = 4, /* as struct kern_sigmoid_routing says */
};

struct ffn_shape {
    uint32_t width, expert_width; /* of the dense block, and of one expert */
    const char *norm_role;

    /* For experts only. */
    enum kern_gating gating;
    enum presence biases;
    bool has_sigmoid_routing;
    struct kern_sigmoid_routing sigmoid;
    uint32_t shared_width;  /* of an expert that every token uses; or 0 */
    bool is_shared_ungated; /* it is added as it is, and not behind a sigmoid */
};

/* The widths that the metadata gives, with nothing added. `kinds` are those that the family has. */
struct ffn_shape ffn_read(struct builder *b, unsigned kinds);

/* Lets a mixture begin with dense layers, if the metadata has any. */
void ffn_read_leading_dense(struct builder *b, struct ffn_shape *shape);

void add_ffn(struct builder *b, uint32_t layer, const struct ffn_shape *shape);

#endif
