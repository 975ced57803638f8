/* Gemma 4, dense or a mixture. Five layers in six have a window, and the others have fewer but
 * larger heads and another RoPE. Each block has a norm before it and one after. */
#include <errno.h>
#include <math.h>

#include "gpuworker/arch/families.h"
#include "gpuworker/blocks/assistant.h"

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

/* The assistant's keys are read as those of a model of its own. It reads the target's cache with
 * the target's RoPE, so the two must agree in both. */
static void read_assistant(struct builder *b, const struct attention_shape *targets,
                           struct assistant_shape *s) {
    const struct model *m = b->model;
    struct model own = {0};
    struct builder keys = {&own, "gemma4-assistant", shards_metadata(b->mtp_shards),
                           .has_failed = b->has_failed, .err = b->err};
    s->n_layers = own.n_layers = key_count(&keys, "block_count", WORK_MAX_LAYERS, 0);
    s->n_embd = own.n_embd = key_count(&keys, "embedding_length", KERN_MAX_COLS, 0);
    s->ffn_width = key_count(&keys, "feed_forward_length", KERN_MAX_COLS, 0);
    key_each_layer(&keys, "attention.sliding_window_pattern", s->has_window);
    bool fits = key_count(&keys, "embedding_length_out", KERN_MAX_COLS, 0) == m->n_embd &&
                s->n_embd <= m->n_embd &&
                key_real(&keys, "attention.layer_norm_rms_epsilon", NAN) == m->norm_eps &&
                key_real(&keys, "rope.freq_base", 10000) == m->rope.base &&
                key_real(&keys, "rope.freq_base_swa", 10000) == m->window_rope.base;
    for (int windowed = 0; windowed < 2; windowed++) {
        const struct attention_shape *theirs = &targets[windowed];
        struct attention_shape mine = read_attention(&keys, s->has_window, windowed);
        fits &= mine.n_kv_heads == theirs->n_kv_heads && mine.head_size == theirs->head_size &&
                mine.window_size == theirs->window_size;
        s->attention[windowed] = mine;
    }
    if (!fits) build_fail(&keys, EINVAL, "it is the assistant of another size of Gemma 4");
    shards_ignore(b->mtp_shards, "rope_freqs.weight");
    b->has_failed = keys.has_failed;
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
    struct attention_shape attention[2];
    for (int windowed = 0; windowed < 2; windowed++)
        attention[windowed] = read_attention(b, has_window, windowed);
    rope_read(b, attention[false].head_size, ROPE_SPLIT);
    m->rope.divisors = build_take(b, "rope_freqs.weight", m->rope.n_pairs, 1);
    rope_read_window(b, attention[true].head_size);

    m->embedding_scale = sqrtf((float)m->n_embd);
    add_ends(b, TENSOR_ABSENT)->logit_cap = key_real(b, "final_logit_softcapping", 30);
    for (uint32_t layer = 0; layer < m->n_layers; layer++) {
        add_attention(b, layer, &attention[has_window[layer] != 0]);
        add_ffn(b, layer, &ffn);
    }
    if (!b->mtp_shards) return;
    struct assistant_shape assistant = {0};
    read_assistant(b, attention, &assistant);
    /* Neither of these can be skipped, so there is always a layer of each kind to read. */
    if (!has_window[0] || has_window[m->n_layers - 1])
        build_fail(b, EINVAL,
                   "an assistant needs a window in the first layer, and none in the last");
    add_assistant(b, &assistant);
}
