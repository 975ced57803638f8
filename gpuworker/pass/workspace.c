#include "gpuworker/pass/workspace.h"

#include "gpuworker/pass/batch.h"
#include "shared/util.h"

static size_t take(struct workspace *ws, size_t size_bytes) {
    size_t at = ws->size_bytes;
    ws->size_bytes += round_up(size_bytes, KERN_ALIGN);
    return at;
}

static void take_vector(struct workspace *ws, const struct model *model, enum vector vector) {
    size_t most = 0;
    for (uint32_t layer = 0; layer <= model->n_layers; layer++)
        if (workspace_has_vector(ws, model, layer, vector))
            most = max_u64(most, tensor_n_weights(&model->vectors[layer][vector]));
    ws->vector_at[vector] = take(ws, sizeof(float) * most);
}

static void take_vectors(struct workspace *ws, const struct model *model) {
    size_t start = ws->size_bytes;
    for (int i = 0; i < VECTOR_OUTPUT_NORM; i++) take_vector(ws, model, i);
    ws->layer_vectors_bytes = ws->size_bytes - start;
    take(ws, (model->n_layers - 1) * ws->layer_vectors_bytes);
    for (int i = VECTOR_OUTPUT_NORM; i < N_VECTORS; i++) take_vector(ws, model, i);
}

static void take_common(struct workspace *ws, const struct model *model,
                        const struct backend_ops *ops) {
    uint32_t q_size = model->n_heads * model->head_size;
    uint32_t widest = (uint32_t)max_u64(max_u64(model->n_embd, model->n_ffn), q_size);
    struct kern_limits limits = {.n_tokens = ws->n_tokens,
                                 .n_cols = widest,
                                 .n_rows = widest,
                                 .n_heads = model->n_heads,
                                 .n_kv_heads = model->n_kv_heads,
                                 .head_size = model->head_size,
                                 .n_experts = model->n_experts,
                                 .n_choices = model->n_choices,
                                 .n_embd = model->n_experts ? model->n_embd : 0,
                                 .n_expert_ffn = model->n_experts ? model->n_ffn : 0};
    ws->input_at = take(ws, ws->input_bytes);
    take_vectors(ws, model);
    ws->scratch_at = take(ws, ops->scratch_bytes(&limits));
    size_t ffn_size = model->n_experts ? model->n_choices * model->n_embd : model->n_ffn;
    ws->choices_at = take(ws, sizeof(struct kern_choice) * ws->n_tokens * model->n_choices);
    ws->ffn_at = take(ws, sizeof(float) * ws->n_tokens * ffn_size);
}

struct workspace workspace_lay_out_share(const struct model *model, uint32_t n_tokens,
                                         const struct backend_ops *ops) {
    struct workspace ws = {.n_tokens = n_tokens,
                           .input_bytes = sizeof(float) * n_tokens * model->n_embd,
                           .vectors = VECTOR_BIT(VECTOR_FFN_NORM) | VECTOR_BIT(VECTOR_GATE_BIASES) |
                                      VECTOR_BIT(VECTOR_UP_BIASES) |
                                      VECTOR_BIT(VECTOR_DOWN_BIASES)};
    take_common(&ws, model, ops);
    return ws;
}

struct workspace workspace_lay_out(const struct model *model, uint32_t n_tokens, uint32_t ctx_size,
                                   const struct backend_ops *ops) {
    struct workspace ws = {
        .n_tokens = (uint32_t)max_u64(min_u64(n_tokens, ops->batch_tokens), WORKSPACE_LEAST_TOKENS),
        .vectors = VECTOR_BIT(N_VECTORS) - 1};
    uint32_t n_table_pages = WORKSPACE_LEAST_TOKENS * (uint32_t)div_up(ctx_size, KERN_PAGE_SLOTS);
    ws.input_bytes = batch_max_bytes(model, ws.n_tokens, n_table_pages);
    take_common(&ws, model, ops);

    /* Attention and the feed-forward block take turns, so their activations share one place. */
    size_t ffn_end = ws.size_bytes, head_bytes = sizeof(float) * ws.n_tokens * model->head_size;
    ws.size_bytes = ws.ffn_at;
    ws.q_at = take(&ws, head_bytes * model->n_heads);
    ws.k_at = take(&ws, head_bytes * model->n_kv_heads);
    ws.v_at = take(&ws, head_bytes * model->n_kv_heads);
    ws.attended_at = take(&ws, head_bytes * model->n_heads);
    ws.size_bytes = max_u64(ws.size_bytes, ffn_end);

    ws.logits_at = take(&ws, sizeof(float) * WORKSPACE_LOGIT_ROWS * model->n_vocab);
    ws.top_at = take(&ws, workspace_top_bytes());
    return ws;
}
