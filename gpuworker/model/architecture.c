#include "gpuworker/model/architecture.h"

#include <errno.h>
#include <stdio.h>

#include "shared/util.h"

#define QKV_BIASES                                                                                 \
    (VECTOR_BIT(VECTOR_Q_BIAS) | VECTOR_BIT(VECTOR_K_BIAS) | VECTOR_BIT(VECTOR_V_BIAS))
#define ATTENTION_BIASES (QKV_BIASES | VECTOR_BIT(VECTOR_ATTN_OUT_BIAS))
#define HEAD_NORMS (VECTOR_BIT(VECTOR_Q_NORM) | VECTOR_BIT(VECTOR_K_NORM))
#define MIXTURE_BIASES                                                                             \
    (VECTOR_BIT(VECTOR_ROUTER_BIAS) | VECTOR_BIT(VECTOR_GATE_BIASES) |                             \
     VECTOR_BIT(VECTOR_UP_BIASES) | VECTOR_BIT(VECTOR_DOWN_BIASES))

static const struct architecture architectures[] = {
    {.name = "llama",
     .feed_forwards = FEED_FORWARD_DENSE | FEED_FORWARD_MIXTURE,
     .optional_vectors = ATTENTION_BIASES,
     .has_rope_divisors = true},
    {.name = "qwen2",
     .feed_forwards = FEED_FORWARD_DENSE,
     .optional_vectors = QKV_BIASES | VECTOR_BIT(VECTOR_OUTPUT_BIAS),
     .is_rope_split = true},
    {.name = "qwen3",
     .feed_forwards = FEED_FORWARD_DENSE,
     .needed_vectors = HEAD_NORMS,
     .optional_vectors = QKV_BIASES,
     .is_rope_split = true},
    {.name = "qwen3moe",
     .feed_forwards = FEED_FORWARD_MIXTURE,
     .needed_vectors = HEAD_NORMS,
     .optional_vectors = QKV_BIASES,
     .is_rope_split = true},
    {.name = "gpt-oss",
     .feed_forwards = FEED_FORWARD_MIXTURE,
     .gating = KERN_GATING_CLAMPED,
     .needed_vectors = ATTENTION_BIASES | VECTOR_BIT(VECTOR_SINKS) | MIXTURE_BIASES,
     .ffn_norm_name = "post_attention_norm.weight",
     .is_rope_split = true,
     .window_period = 2},
};

static int read_name(const struct gguf *meta, struct gguf_str *name, struct err *err) {
    struct gguf_str type = {"model", 5};
    if (gguf_get_str(meta, "general.type", &type, err) < 0) return -1;
    if (gguf_str_is(type, "adapter"))
        return err_set(err, EINVAL,
                       "this is a LoRA adapter, not a model; merge it into its base model first");
    if (gguf_str_is(type, "imatrix"))
        return err_set(err, EINVAL, "this is an importance matrix for quantizing, not a model");

    int found = gguf_get_str(meta, "general.architecture", name, err);
    if (found < 0) return -1;
    if (!found) return err_set(err, EINVAL, "general.architecture is missing: this is not a model");
    if (gguf_str_is(type, "mmproj") || gguf_str_is(*name, "clip"))
        return err_set(err, EINVAL,
                       "this is a multimodal projector (mmproj), not a model; pass the language "
                       "model that came with it");
    if (gguf_str_is(*name, "gptoss"))
        return err_set(err, ENOTSUP,
                       "Ollama's own form of gpt-oss is not supported; take llama.cpp's, such as "
                       "hf:ggml-org/gpt-oss-20b-GGUF");
    return 0;
}

const struct architecture *architecture_find(const struct gguf *meta, struct err *err) {
    struct gguf_str name;
    if (read_name(meta, &name, err) < 0) return NULL;
    for (size_t i = 0; i < ARRAY_SIZE(architectures); i++)
        if (gguf_str_is(name, architectures[i].name)) return &architectures[i];

    char known[sizeof err->text];
    for (size_t i = 0, at = 0; i < ARRAY_SIZE(architectures) && at < sizeof known; i++)
        at += (size_t)snprintf(known + at, sizeof known - at, "%s%s", i ? ", " : "",
                               architectures[i].name);
    err_format(err, ENOTSUP, "architecture '%.*s' is not supported (supported: %s)",
               (int)min_u64(name.size, 64), name.data, known);
    return NULL;
}
