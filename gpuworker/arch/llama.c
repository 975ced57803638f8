/* Llama 2 and 3, Mistral, Mixtral and SmolLM2. */
#include "gpuworker/arch/families.h"

void build_llama(struct builder *b) {
    struct ffn_shape ffn = ffn_read(b, FFN_DENSE | FFN_EXPERTS);
    struct attention_shape attention = attention_read(b, ROPE_ADJACENT);
    attention.qkv_biases = attention.output_bias = TENSOR_OPTIONAL;
    rope_take_divisors(b);

    add_ends(b, TENSOR_ABSENT);
    add_plain_layers(b, &attention, &ffn);
}
