/* A Llama or Mistral model's config.json, and the GGUF keys that say the same. */
#ifndef NTX_FRONTEND_HUB_CONVERT_CONFIG_H
#define NTX_FRONTEND_HUB_CONVERT_CONFIG_H

#include <jansson.h>

#include "frontend/hub/convert/header.h"

enum { CONFIG_MAX_HEAD_SIZE = 1024 };

struct config {
    uint32_t n_layers, hidden_size, ffn_size, n_heads, n_kv_heads, head_size;
    uint32_t vocab_size, ctx_size;
    double norm_epsilon, rope_base;
    double linear_factor; /* 0 without linear RoPE scaling */
    bool tied_embeddings;
    bool has_rope_freqs;
    float rope_freqs[CONFIG_MAX_HEAD_SIZE / 2]; /* divisors, one for each pair in a head */
};

/* Refuses, by name, whatever would make the converted model compute something else. */
int config_parse(struct config *config, const json_t *json, struct err *err);

void config_write(const struct config *config, struct header *header);

#endif
