#include "gpuworker/pass/workspace.h"

#include "gpuworker/pass/batch.h"
#include "shared/util.h"

struct kern_kv workspace_kv(const struct model *model, void *data) {
    return (struct kern_kv){data, model->n_layers, model->n_kv_heads, model->head_size, QUANT_F16};
}

static size_t take(struct workspace *ws, size_t size_bytes) {
    size_t at = ws->size_bytes;
    ws->size_bytes += round_up(size_bytes, KERN_ALIGN);
    return at;
}

/* `n_tokens` is the most that any kernel gets. */
static void take_common(struct workspace *ws, const struct model *model, uint32_t n_tokens,
                        const struct backend_ops *ops) {
    uint32_t q_size = model->n_heads * model->head_size;
    uint32_t widest = (uint32_t)max_u64(max_u64(model->n_embd, model->n_ffn), q_size);
    struct kern_limits limits = {n_tokens,          widest,          widest, model->n_heads,
                                 model->n_kv_heads, model->head_size};
    ws->input_at = take(ws, ws->input_bytes);
    ws->norms_at = take(ws, model->n_norms * workspace_norm_bytes(model));
    ws->scratch_at = take(ws, ops->scratch_bytes(&limits));
    ws->ffn_at = take(ws, sizeof(float) * ws->n_tokens * model->n_ffn);
}

struct workspace workspace_lay_out_share(const struct model *model, uint32_t n_tokens,
                                         const struct backend_ops *ops) {
    struct workspace ws = {.n_tokens = n_tokens,
                           .input_bytes = sizeof(float) * n_tokens * model->n_embd};
    take_common(&ws, model, n_tokens, ops);
    return ws;
}

struct workspace workspace_lay_out(const struct model *model, uint32_t ctx_size,
                                   const struct backend_ops *ops) {
    struct workspace ws = {.n_tokens = (uint32_t)min_u64(ctx_size, ops->batch_tokens),
                           .n_kv_pages = (uint32_t)div_up(ctx_size, KERN_PAGE_SLOTS)};
    uint32_t n_rows = (uint32_t)max_u64(ws.n_tokens, WORKSPACE_LOGIT_ROWS);
    struct kern_kv kv = workspace_kv(model, NULL);
    ws.input_bytes = batch_max_bytes(model, n_rows, ws.n_kv_pages);
    ws.logits_bytes = sizeof(float) * WORKSPACE_LOGIT_ROWS * model->n_vocab;
    ws.kv_bytes = ws.n_kv_pages * kern_kv_page_bytes(&kv);
    take_common(&ws, model, n_rows, ops);

    /* Attention and the feed-forward block take turns, so their activations share one place. */
    size_t ffn_end = ws.size_bytes, head_bytes = sizeof(float) * ws.n_tokens * model->head_size;
    ws.size_bytes = ws.ffn_at;
    ws.q_at = take(&ws, head_bytes * model->n_heads);
    ws.k_at = take(&ws, head_bytes * model->n_kv_heads);
    ws.v_at = take(&ws, head_bytes * model->n_kv_heads);
    ws.attended_at = take(&ws, head_bytes * model->n_heads);
    ws.size_bytes = max_u64(ws.size_bytes, ffn_end);

    ws.logits_at = take(&ws, ws.logits_bytes);
    ws.top_at = take(&ws, workspace_top_bytes());
    ws.kv_at = take(&ws, ws.kv_bytes);
    return ws;
}
