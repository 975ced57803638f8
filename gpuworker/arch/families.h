/* The families of models. Each has a file here that adds its blocks, once load.c has read what all
 * have in common: the number of layers, the residual's width and the norms' epsilon. */
#ifndef NTX_GPUWORKER_ARCH_FAMILIES_H
#define NTX_GPUWORKER_ARCH_FAMILIES_H

#include "gpuworker/blocks/attention.h"
#include "gpuworker/blocks/ffn.h"
#include "gpuworker/blocks/head.h"
#include "gpuworker/model/keys.h"

void build_llama(struct builder *b);
void build_qwen2(struct builder *b);
void build_qwen3(struct builder *b);
void build_qwen3moe(struct builder *b);
void build_gpt_oss(struct builder *b);
void build_granite(struct builder *b);
void build_glm4moe(struct builder *b);
void build_minimax_m2(struct builder *b);
void build_mistral3(struct builder *b);
void build_qwen35(struct builder *b);
void build_qwen35moe(struct builder *b);
void build_qwen3next(struct builder *b);

/* Makes every layer of these two blocks. */
static inline void add_plain_layers(struct builder *b, const struct attention_shape *attention,
                                    const struct ffn_shape *ffn) {
    for (uint32_t layer = 0; layer < b->model->n_layers; layer++) {
        add_attention(b, layer, attention);
        add_ffn(b, layer, ffn);
    }
}

#endif
