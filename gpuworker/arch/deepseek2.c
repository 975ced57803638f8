/* DeepSeek V3 and R1, Kimi K2 and GLM-4.7-Flash: latent attention, and after a few dense layers,
 * experts that sigmoids weigh, with shared ones beside them. */
#include "gpuworker/arch/families.h"
#include "gpuworker/blocks/latent.h"
#include "gpuworker/blocks/mtp.h"

void build_deepseek2(struct builder *b) {
    /* Without the key it is V2's softmax, but for early files of GLM-4.7-Flash, which have the bias
     * that only a sigmoid takes. */
    if (!key_u32(b, "expert_gating_func", 0) && !shards_has(b->shards, "blk.*.exp_probs_b.bias"))
        key_refuse(b, "expert_gating_func", "the softmax of DeepSeek V2");
    if (key_real(b, "attention.temperature_scale", 0) != 0)
        key_refuse(b, "attention.temperature_scale", "scaling latent queries by their position");
    struct ffn_shape ffn = ffn_read_deepseek(b, FFN_SIGMOID_EXPERTS);
    struct attention_shape attention = latent_read(b);

    add_ends(b, TENSOR_ABSENT);
    add_plain_layers(b, &attention, &ffn);
    add_mtp(b, &attention, &ffn);
}
