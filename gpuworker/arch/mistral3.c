/* Ministral 3 and Devstral 2: Llama, with queries that grow past the original context. */
#include "gpuworker/arch/families.h"

void build_mistral3(struct builder *b) {
    struct ffn_shape ffn = ffn_read(b, FFN_DENSE);
    struct attention_shape attention = attention_read(b, ROPE_ADJACENT);
    attention.qkv_biases = attention.output_bias = TENSOR_OPTIONAL;
    rope_take_divisors(b);
    rope_read_yarn_keys(b);
    rope_read_temperature(b);

    add_ends(b, TENSOR_ABSENT);
    add_plain_layers(b, &attention, &ffn);
}
