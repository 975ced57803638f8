/* GLM-5.3-Flash. Three layers in four are delta nets whose decay is by channel, and the fourth is
 * latent attention without RoPE, to the blocks that an indexer chooses. mHC joins them by four
 * residual streams. */
#include "gpuworker/arch/families.h"
#include "gpuworker/blocks/latent.h"
#include "gpuworker/blocks/lightning.h"
#include "gpuworker/blocks/mtp.h"

static struct attention_shape read_attention(struct builder *b) {
    static const char tail_key[] = "attention.indexer.kpool_select_tail";
    struct attention_shape s = latent_read_unturned(b);
    if (key_u32(b, "rope.dimension_count", 0))
        key_refuse(b, "rope.dimension_count", "RoPE in this architecture");
    uint32_t block_size = key_count(b, "attention.indexer.kpool", KERN_COMPRESS_MAX_INPUTS, 0);
    if (block_size == 1) key_refuse(b, "attention.indexer.kpool", "a pool of one token");
    if (!key_bool(b, tail_key, true))
        key_refuse(b, tail_key, "hiding the block that is not yet whole");
    s.lightning = lightning_read(b, block_size, 1);
    return s;
}

void build_glm5_next(struct builder *b) {
    const struct model *m = b->model;
    struct ffn_shape ffn = ffn_read_deepseek(b, FFN_SIGMOID_EXPERTS);
    ffn_read_clamps(b, &ffn);
    struct attention_shape attention = read_attention(b);
    struct delta_net_shape delta_net = kda_read(b);
    hyper_read(b, MIXING_MHC_THEN_MEAN);
    uint32_t n_kv_heads[WORK_MAX_LAYERS] = {0}, chooses[WORK_MAX_LAYERS] = {0};
    key_list_start(b, "attention.head_count_kv", n_kv_heads, m->n_layers);
    for (uint32_t layer = 0; layer < m->n_layers; layer++) chooses[layer] = true;
    lightning_read_choosers(b, chooses);

    add_ends(b, TENSOR_ABSENT);
    for (uint32_t layer = 0; layer < m->n_layers; layer++) {
        if (n_kv_heads[layer] > 1) key_refuse(b, "attention.head_count_kv", "more than one latent");
        if (n_kv_heads[layer] && chooses[layer]) attention.lightning.chooser = layer;
        hyper_begin(b, layer, "hc_attn", false);
        if (n_kv_heads[layer])
            add_attention(b, layer, &attention);
        else
            add_kda(b, layer, &delta_net);
        hyper_end(b);
        add_ffn_between_streams(b, layer, &ffn);
    }
    attention.lightning.chooser = m->n_layers;
    add_mtp(b, &attention, &ffn);
}
