/* gpt-oss: biases everywhere, attention sinks, a sliding window in every other layer, and experts
 * whose activations are clamped. */
#include "gpuworker/arch/families.h"

void build_gpt_oss(struct builder *b) {
    struct ffn_shape experts = ffn_read(b, FFN_EXPERTS);
    experts.norm_role = "post_attention_norm.weight";
    experts.gating = KERN_GATING_CLAMPED;
    experts.biases = TENSOR_NEEDED;

    struct attention_shape full = attention_read(b, ROPE_SPLIT);
    full.qkv_biases = full.output_bias = full.sinks = TENSOR_NEEDED;
    struct attention_shape windowed = full;
    windowed.window_size = key_count(b, "attention.sliding_window", UINT32_MAX, 0);
    uint32_t period = key_count(b, "attention.sliding_window_pattern", UINT32_MAX, 2);
    if (key_real(b, "rope.freq_base_swa", b->model->rope.base) != b->model->rope.base)
        key_refuse(b, "rope.freq_base_swa", "another RoPE in the layers with a window");

    add_ends(b, TENSOR_ABSENT);
    for (uint32_t layer = 0; layer < b->model->n_layers; layer++) {
        add_attention(b, layer, (layer + 1) % period ? &windowed : &full);
        add_ffn(b, layer, &experts);
    }
}
