/* Qwen3-Next and Qwen 3.5 to 3.8. Three layers in four are gated delta nets, and the fourth is
 * attention with a gate on its output. The mixtures have a shared expert, and any of them may have
 * an MTP layer. */
#include "gpuworker/arch/families.h"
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

struct qwen35_shape qwen35_read(struct builder *b, unsigned ffn_kinds, enum delta_net_order order) {
    struct qwen35_shape s = {.ffn = ffn_read(b, ffn_kinds)};
    s.ffn.norm_role = "post_attention_norm.weight";
    if (b->model->n_experts)
        s.ffn.shared_width = key_count(b, "expert_shared_feed_forward_length", KERN_MAX_COLS,
                                       key_u32(b, "feed_forward_length", 0));

    s.attention = attention_read(b, ROPE_SPLIT);
    s.attention.is_gated = true;
    s.attention.head_norms = TENSOR_NEEDED;
    s.attention.qkv_biases = TENSOR_OPTIONAL;
    check_rope_sections(b);

    s.delta_net.heads = delta_net_read(b, order);
    read_recurrent_layers(b, s.is_recurrent);
    return s;
}

static void build(struct builder *b, unsigned ffn_kinds, enum delta_net_order order) {
    struct qwen35_shape s = qwen35_read(b, ffn_kinds, order);
    add_ends(b, TENSOR_ABSENT);
    for (uint32_t layer = 0; layer < b->model->n_layers; layer++) {
        if (s.is_recurrent[layer])
            add_delta_net(b, layer, &s.delta_net);
        else
            add_attention(b, layer, &s.attention);
        add_ffn(b, layer, &s.ffn);
    }
    add_mtp(b, &s.attention, &s.ffn);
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
