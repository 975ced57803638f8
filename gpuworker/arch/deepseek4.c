/* DeepSeek V4: attention to a window and to compressed keys, and experts that the root of softplus
 * weighs, which in the first layers a table chooses. mHC joins them by four residual streams. */
#include "gpuworker/arch/families.h"
#include "gpuworker/blocks/compressed.h"
#include "gpuworker/blocks/mtp.h"

static struct ffn_shape read_experts(struct builder *b) {
    struct model *m = b->model;
    struct ffn_shape ffn = ffn_read_deepseek(b, FFN_ROOT_EXPERTS);
    ffn_read_clamps(b, &ffn);
    m->n_routed_by_token = key_u32(b, "hash_layer_count", 0);
    if (m->n_routed_by_token > m->n_layers)
        key_refuse(b, "hash_layer_count", "routing by token beyond the last layer");
    if (ffn.sigmoid.n_groups) key_refuse(b, "expert_group_count", "choosing experts in groups");
    shards_ignore(b->shards, "blk.*.exp_probs_b_vl.bias"); /* for images */
    return ffn;
}

void build_deepseek4(struct builder *b) {
    static const char sizes_key[] = "attention.compress_ratios";
    struct ffn_shape ffn = read_experts(b);
    struct attention_shape attention = compressed_read(b);
    hyper_read(b, MIXING_MHC);
    uint32_t sizes[WORK_MAX_LAYERS] = {0};
    key_list_start(b, sizes_key, sizes, b->model->n_layers);
    struct compression fine = {.block_size = COMPRESSED_FINE},
                       coarse = {.block_size = COMPRESSED_COARSE};

    add_ends(b, TENSOR_ABSENT);
    for (uint32_t layer = 0; layer < b->model->n_layers; layer++) {
        struct compression *compression = sizes[layer] == COMPRESSED_FINE ? &fine : &coarse;
        if (sizes[layer] && sizes[layer] != compression->block_size)
            key_refuse(b, sizes_key, "compressing other than 4 or 128 tokens");
        hyper_begin(b, layer, "hc_attn", false);
        add_compressed_attention(b, layer, &attention, sizes[layer] ? compression : NULL);
        hyper_end(b);
        add_ffn_between_streams(b, layer, &ffn);
    }
    add_mtp(b, &attention, &ffn);
}
