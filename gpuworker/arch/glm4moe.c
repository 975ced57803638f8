/* GLM-4.5 to 4.7, and GLM-4.5-Air. After a few dense layers come experts that sigmoids weigh, with
 * shared ones beside them. The large models norm each head's query and key. */
#include "gpuworker/arch/families.h"
#include "gpuworker/blocks/mtp.h"

/* In the models that also see, runs of pairs follow an image's time, height and width, which for
 * text are all the token's position. A fourth run would follow a coordinate that is 0. */
static void check_rope_sections(struct builder *b) {
    uint32_t sections[4];
    if (key_list(b, "rope.dimension_sections", sections, 4) && sections[3])
        key_refuse(b, "rope.dimension_sections", "leaving some pairs unturned for text");
}

void build_glm4moe(struct builder *b) {
    struct ffn_shape ffn = ffn_read_deepseek(b, FFN_SIGMOID_EXPERTS);
    ffn.norm_role = "post_attention_norm.weight";

    struct attention_shape attention = attention_read(b, ROPE_SPLIT);
    attention.qkv_biases = attention.head_norms = TENSOR_OPTIONAL;
    check_rope_sections(b);

    add_ends(b, TENSOR_ABSENT);
    add_plain_layers(b, &attention, &ffn);
    add_mtp(b, &attention, &ffn);
}
