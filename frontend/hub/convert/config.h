/* A model's config.json, and the GGUF keys that say the same. */
#ifndef NTX_FRONTEND_HUB_CONVERT_CONFIG_H
#define NTX_FRONTEND_HUB_CONVERT_CONFIG_H

#include <jansson.h>

#include "frontend/hub/convert/header.h"

enum { CONFIG_MAX_HEAD_SIZE = 1024 };

/* A class of Transformers, and how its GGUF files differ from others. */
struct family {
    const char *class_name, *architecture;
    uint32_t head_size;    /* without head_dim; 0 for the hidden size over the heads */
    bool pairs_neighbours; /* in RoPE, so the rows of queries and keys get another order */
    bool has_qkv_biases, has_head_norms;
    bool has_window; /* sliding_window applies whenever it is given */
    bool is_granite; /* a mixture, with four scales */
};

struct config {
    const struct family *family;
    uint32_t n_layers, hidden_size, ffn_size, n_heads, n_kv_heads, head_size;
    uint32_t vocab_size, ctx_size;
    uint32_t window;               /* if it has cut the context short, else 0 */
    uint32_t n_experts, n_choices; /* in a layer and for a token, or 0 */
    double attention_scale, embedding_scale, residual_scale, logit_divisor; /* Granite's */
    double norm_epsilon, rope_base;
    double rope_factor;     /* of linear scaling or YaRN, else 0 */
    uint32_t yarn_ctx_size; /* the context that YaRN stretches, or 0 */
    bool tied_embeddings;
    bool has_rope_freqs;
    float rope_freqs[CONFIG_MAX_HEAD_SIZE / 2]; /* divisors, one for each pair in a head */
};

/* Refuses, by name, whatever would make the converted model compute something else. */
int config_parse(struct config *config, const json_t *json, struct err *err);

void config_write(const struct config *config, struct header *header);

#endif
