/* Gemma 4, dense or a mixture. Five layers in six have a window, and the others have fewer but
 * larger heads and another RoPE. Each block has a norm before it and one after. */
#include <math.h>

#include "gpuworker/arch/families.h"

/* Of the layers with a window, or of the others. */
static struct attention_shape read_attention(struct builder *b, const uint32_t *has_window,
                                             bool windowed) {
    uint32_t n_heads = key_count(b, "attention.head_count", KERN_MAX_COLS, 0);
    uint32_t n_kv_heads = key_of_kind(b, "attention.head_count_kv", has_window, windowed, n_heads);
    struct attention_shape s = attention_read_heads(b, n_heads, n_kv_heads, windowed ? "_swa" : "");
    s.scale = 1;
    s.head_norms = TENSOR_NEEDED;
    s.norms_values = s.has_post_norm = true;
    if (windowed) s.window_size = key_count(b, "attention.sliding_window", UINT32_MAX, 0);
    return s;
}

void build_gemma4(struct builder *b) {
    struct model *m = b->model;
    if (key_u32(b, "embedding_length_per_layer_input", 0))
        key_refuse(b, "embedding_length_per_layer_input",
                   "an embedding for each layer, as in E2B and E4B");
    if (key_u32(b, "attention.shared_kv_layers", 0))
        key_refuse(b, "attention.shared_kv_layers", "sharing keys and values among layers");

    struct ffn_shape ffn = ffn_read(b, FFN_DENSE | FFN_EXPERTS);
    ffn.gating = KERN_GATING_GELU;
    ffn.has_post_norms = ffn.is_shared_ungated = true;
    ffn.shared_width = key_count(b, "feed_forward_length", KERN_MAX_COLS, 0);

    uint32_t has_window[WORK_MAX_LAYERS] = {0};
    key_each_layer(b, "attention.sliding_window_pattern", has_window);
    struct attention_shape full = read_attention(b, has_window, false);
    struct attention_shape windowed = read_attention(b, has_window, true);
    rope_read(b, full.head_size, ROPE_SPLIT);
    m->rope.divisors = build_take(b, "rope_freqs.weight", m->rope.n_pairs, 1);
    rope_read_window(b, windowed.head_size);

    m->embedding_scale = sqrtf((float)m->n_embd);
    add_ends(b, TENSOR_ABSENT)->logit_cap = key_real(b, "final_logit_softcapping", 30);
    for (uint32_t layer = 0; layer < m->n_layers; layer++) {
        add_attention(b, layer, has_window[layer] ? &windowed : &full);
        add_ffn(b, layer, &ffn);
    }
}
