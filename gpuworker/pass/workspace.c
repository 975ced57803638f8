#include "gpuworker/pass/workspace.h"

#include "gpuworker/pass/batch.h"
#include "shared/util.h"

static size_t take(struct workspace *ws, size_t size_bytes) {
    size_t at = ws->size_bytes;
    ws->size_bytes += round_up(size_bytes, KERN_ALIGN);
    return at;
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
                                 .head_size = model->head_size};
    ws->input_at = take(ws, ws->input_bytes);
    ws->norms_at = take(ws, model->n_norms * workspace_norm_bytes(model));
    ws->scratch_at = take(ws, ops->scratch_bytes(&limits));
    ws->ffn_at = take(ws, sizeof(float) * ws->n_tokens * model->n_ffn);
}

struct workspace workspace_lay_out_share(const struct model *model, uint32_t n_tokens,
                                         const struct backend_ops *ops) {
    struct workspace ws = {.n_tokens = n_tokens,
                           .input_bytes = sizeof(float) * n_tokens * model->n_embd};
    take_common(&ws, model, ops);
    return ws;
}

struct workspace workspace_lay_out(const struct model *model, uint32_t n_tokens, uint32_t ctx_size,
                                   const struct backend_ops *ops) {
    struct workspace ws = {.n_tokens = (uint32_t)max_u64(min_u64(n_tokens, ops->batch_tokens),
                                                         WORKSPACE_LEAST_TOKENS)};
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
