/* Qwen 2, 2.5 and 3. Qwen 3 norms each head's query and key. */
#include "gpuworker/arch/families.h"

static void build(struct builder *b, unsigned ffn_kinds, enum presence head_norms,
                  enum presence output_bias) {
    struct ffn_shape ffn = ffn_read(b, ffn_kinds);
    struct attention_shape attention = attention_read(b, ROPE_SPLIT);
    attention.qkv_biases = TENSOR_OPTIONAL;
    attention.head_norms = head_norms;

    add_ends(b, output_bias);
    add_plain_layers(b, &attention, &ffn);
}

void build_qwen2(struct builder *b) {
    build(b, FFN_DENSE, TENSOR_ABSENT, TENSOR_OPTIONAL);
}

void build_qwen3(struct builder *b) {
    build(b, FFN_DENSE, TENSOR_NEEDED, TENSOR_ABSENT);
}

void build_qwen3moe(struct builder *b) {
    build(b, FFN_EXPERTS, TENSOR_NEEDED, TENSOR_ABSENT);
}
