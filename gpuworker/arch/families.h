/* The families of models. Each has a file here that adds its blocks, once load.c has read what all
 * have in common: the number of layers, the residual's width and the norms' epsilon. */
#ifndef NTX_GPUWORKER_ARCH_FAMILIES_H
#define NTX_GPUWORKER_ARCH_FAMILIES_H

#include "gpuworker/blocks/attention.h"
#include "gpuworker/blocks/delta_net.h"
#include "gpuworker/blocks/ffn.h"
#include "gpuworker/blocks/head.h"
#include "gpuworker/blocks/hyper.h"
#include "gpuworker/model/keys.h"

void build_llama(struct builder *b);
void build_qwen2(struct builder *b);
void build_qwen3(struct builder *b);
void build_qwen3moe(struct builder *b);
void build_gpt_oss(struct builder *b);
void build_granite(struct builder *b);
void build_gemma4(struct builder *b);
void build_deepseek2(struct builder *b);
void build_deepseek4(struct builder *b);
void build_glm4moe(struct builder *b);
void build_glm_dsa(struct builder *b);
void build_glm5_next(struct builder *b);
void build_inkling2(struct builder *b);
void build_inkling2_loop(struct builder *b);
void build_minimax_m2(struct builder *b);
void build_mistral3(struct builder *b);
void build_qwen35(struct builder *b);
void build_qwen35moe(struct builder *b);
void build_qwen3next(struct builder *b);
void build_qwen4exp(struct builder *b);

/* The layers of Qwen 3.5, on which later families build. */
struct qwen35_shape {
    struct attention_shape attention;
    struct delta_net_shape delta_net;
    struct ffn_shape ffn;
    uint32_t is_recurrent[WORK_MAX_LAYERS];
};

struct qwen35_shape qwen35_read(struct builder *b, unsigned ffn_kinds, enum delta_net_order order);

/* Makes every layer of these two blocks. */
static inline void add_plain_layers(struct builder *b, const struct attention_shape *attention,
                                    const struct ffn_shape *ffn) {
    for (uint32_t layer = 0; layer < b->model->n_layers; layer++) {
        add_attention(b, layer, attention);
        add_ffn(b, layer, ffn);
    }
}

static inline void add_ffn_between_streams(struct builder *b, uint32_t layer,
                                           const struct ffn_shape *ffn) {
    hyper_begin(b, layer, "hc_ffn", false);
    add_ffn(b, layer, ffn);
    hyper_end(b);
}

#endif
