/* MiniMax-M2 to M2.7: experts that sigmoids weigh, and norms that span all heads. */
#include "gpuworker/arch/families.h"

void build_minimax_m2(struct builder *b) {
    struct ffn_shape experts = ffn_read(b, FFN_SIGMOID_EXPERTS);
    experts.sigmoid.normalizes = true;
    if (!key_bool(b, "expert_weights_norm", true))
        key_refuse(b, "expert_weights_norm", "leaving the experts' weights unnormalized");
    if (experts.sigmoid.scale != 1)
        key_refuse(b, "expert_weights_scale", "scaling the experts' weights");

    struct attention_shape attention = attention_read(b, ROPE_SPLIT);
    attention.qkv_biases = TENSOR_OPTIONAL;
    attention.norms_across_heads = true;

    add_ends(b, TENSOR_ABSENT);
    add_plain_layers(b, &attention, &experts);
}
