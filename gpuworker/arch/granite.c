/* Granite 3, dense or as a mixture: Llama with four scales. */
#include <errno.h>
#include <math.h>

#include "gpuworker/arch/families.h"

/* 0 stands for none. */
static float scale_or(struct builder *b, const char *key, float otherwise) {
    float scale = key_real(b, key, 0);
    return scale > 0 ? scale : otherwise;
}

void build_granite(struct builder *b) {
    struct model *m = b->model;
    struct ffn_shape ffn = ffn_read(b, FFN_DENSE | FFN_EXPERTS);
    ffn.is_shared_ungated = true;
    if (key_u32(b, "expert_shared_feed_forward_length", 0))
        ffn.shared_width = key_count(b, "expert_shared_feed_forward_length", KERN_MAX_COLS, 0);
    struct attention_shape attention = attention_read(b, ROPE_ADJACENT);
    attention.qkv_biases = attention.output_bias = TENSOR_OPTIONAL;
    attention.scale = scale_or(b, "attention.scale", attention.scale);
    if (!key_bool(b, "rope.scaling.finetuned", true))
        key_refuse(b, "rope.scaling.finetuned", "attention without RoPE");
    rope_take_divisors(b);

    /* Each block's output is multiplied by r before it is added. Only norms read the residual, so
     * it is kept divided by r instead, and their epsilon with it. That costs no operation. */
    float r = scale_or(b, "residual_scale", 1);
    m->embedding_scale = scale_or(b, "embedding_scale", 1) / r;
    m->norm_eps /= r * r;

    float logit_divisor = key_real(b, "logit_scale", NAN);
    if (logit_divisor == 0) build_fail(b, EINVAL, "%s.logit_scale is 0", b->architecture);
    add_ends(b, TENSOR_ABSENT)->norm->scale = 1 / logit_divisor;
    add_plain_layers(b, &attention, &ffn);
}
