/* The feed-forward block, down * gating(gate * x, up * x): either one for all tokens, or a few
 * of many experts that a router chooses, perhaps with a shared one beside them. */
#ifndef NTX_GPUWORKER_BLOCKS_FFN_H
#define NTX_GPUWORKER_BLOCKS_FFN_H

#include "gpuworker/model/builder.h"

enum ffn_kinds {
    FFN_DENSE = 1,
    FFN_EXPERTS = 2,         /* weighed by a softmax */
    FFN_SIGMOID_EXPERTS = 4, /* as struct kern_sigmoid_routing says */
    FFN_ROOT_EXPERTS = 8,    /* the same with kern_route's weighs_by_root */
};

struct ffn_shape {
    uint32_t width, expert_width; /* of the dense block, and of one expert */
    const char *norm_role;
    enum kern_gating gating;
    struct kern_caps dense_caps; /* of a dense block or a shared expert, or 0 */
    /* As in Gemma 4: the result is normed, and a scale ends the layer. Experts then have a dense
     * block beside them, and each of the two and the router has norms of its own. */
    bool has_post_norms;

    /* For experts only. */
    enum presence biases;
    struct kern_caps caps;
    bool replaces_input; /* the result is not added to the residual, but takes its place */
    bool has_sigmoid_routing, weighs_by_root;
    struct kern_sigmoid_routing sigmoid;
    uint32_t shared_width;  /* of an expert that every token uses; or 0 */
    bool is_shared_ungated; /* it is added as it is, and not behind a sigmoid */
};

/* The widths that the metadata gives, with nothing added. `kinds` are those that the family has. */
struct ffn_shape ffn_read(struct builder *b, unsigned kinds);

/* DeepSeek V3's form: a few dense layers, and then experts with shared ones beside them. */
struct ffn_shape ffn_read_deepseek(struct builder *b, enum ffn_kinds kind);

/* Gives the shape the limits of its gates and ups, if the metadata has any. */
void ffn_read_clamps(struct builder *b, struct ffn_shape *shape);

/* The first half of a dense block or a shared expert: appends it, and returns where its result is.
 * The second gives the floats that it takes for a token. */
float *ffn_gate_and_up(const struct ffn_shape *shape, struct forward *f, uint32_t unit,
                       const struct vector *norm);
size_t ffn_measure_gate_and_up(const struct ffn_shape *shape, uint32_t width);

/* What a block with has_post_norms ends with, as forward_add_normed takes it; or NULLs. */
struct ffn_ending {
    const struct vector *norm, *scale;
};

struct ffn_ending ffn_take_ending(struct builder *b, const struct ffn_shape *shape);

void add_ffn(struct builder *b, uint32_t layer, const struct ffn_shape *shape);

#endif
