/* Qwen3-Next and Qwen 3.5 to 3.8. Three layers in four are gated delta nets, and the fourth is
 * attention with a gate on its output. The mixtures have a shared expert, and any of them may have
 * an MTP layer. */
#include "gpuworker/arch/families.h"
#include "gpuworker/blocks/delta_net.h"
#include "gpuworker/blocks/mtp.h"

/* Pairs take turns to follow an image's time, height and width, which for text are all the token's
 * position. One that lay beyond its section would follow a fourth coordinate, which is 0. */
static void check_rope_sections(struct builder *b) {
    uint32_t sections[4];
    if (!key_list(b, "rope.dimension_sections", sections, 4)) return;
    uint64_t period = max_u64((uint64_t)sections[0] + sections[1] + sections[2] + sections[3], 1);
    for (uint32_t pair = 0; pair < b->model->rope.n_pairs; pair++)
        if (pair % period / 3 >= sections[pair % period % 3])
            key_refuse(b, "rope.dimension_sections", "leaving some pairs unturned for text");
}

static void read_recurrent_layers(struct builder *b, uint32_t *is_recurrent) {
    uint32_t n_blocks = key_count(b, "block_count", WORK_MAX_LAYERS, 0);
    if (key_list(b, "attention.recurrent_layers", is_recurrent, n_blocks)) return;
    uint32_t period = key_count(b, "full_attention_interval", UINT32_MAX, 4);
    for (uint32_t layer = 0; layer < n_blocks; layer++) is_recurrent[layer] = (layer + 1) % period;
}

static void build(struct builder *b, unsigned ffn_kinds, enum delta_net_order order) {
    struct ffn_shape ffn = ffn_read(b, ffn_kinds);
    ffn.norm_role = "post_attention_norm.weight";
    if (b->model->n_experts)
        ffn.shared_width = key_count(b, "expert_shared_feed_forward_length", KERN_MAX_COLS,
                                     key_u32(b, "feed_forward_length", 0));

    struct attention_shape attention = attention_read(b, ROPE_SPLIT);
    attention.is_gated = true;
    attention.head_norms = TENSOR_NEEDED;
    attention.qkv_biases = TENSOR_OPTIONAL;
    check_rope_sections(b);

    struct kern_delta_heads delta_heads = delta_net_read(b, order);
    uint32_t is_recurrent[WORK_MAX_LAYERS] = {0};
    read_recurrent_layers(b, is_recurrent);

    add_ends(b, TENSOR_ABSENT);
    for (uint32_t layer = 0; layer < b->model->n_layers; layer++) {
        if (is_recurrent[layer])
            add_delta_net(b, layer, delta_heads);
        else
            add_attention(b, layer, &attention);
        add_ffn(b, layer, &ffn);
    }
    add_mtp(b, &attention, &ffn);
}

void build_qwen35(struct builder *b) {
    build(b, FFN_DENSE, DELTA_NET_TILED);
}

void build_qwen35moe(struct builder *b) {
    build(b, FFN_EXPERTS, DELTA_NET_TILED);
}

void build_qwen3next(struct builder *b) {
    build(b, FFN_EXPERTS, DELTA_NET_GROUPED);
}
