#include "gpuworker/pass/pass.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "gpuworker/pass/forward.h"
#include "shared/util.h"

_Static_assert((int)WORK_MAX_TOP <= (int)KERN_MAX_TOP &&
                   sizeof(struct work_top) == sizeof(double) &&
                   sizeof(struct work_candidate) == sizeof(struct kern_candidate),
               "the kernels' top candidates go to the frontend as they are");

struct pass {
    struct forward forward;
    struct backend *backend;
    struct pool *pool;
    struct weights *weights;
    struct pool_block block;
    uint8_t *input; /* the host's side of the workspace's input and logits */
    void *logits;
    int32_t *tokens;
    void *own_kv;
    double rope_turns[KERN_MAX_HEAD_SIZE / 2];
};

static size_t row_bytes(const struct pass *p) {
    return sizeof(float) * p->forward.model->n_embd;
}

static uint8_t *device_input(const struct pass *p) {
    return p->block.data + p->forward.ws->input_at;
}

static int upload_input(struct pass *p, size_t size_bytes, struct err *err) {
    return p->backend->ops->upload(p->backend, device_input(p), p->input, size_bytes, err);
}

static int load_rope(struct pass *p, struct err *err) {
    const struct model *m = p->forward.model;
    float divisors[ARRAY_SIZE(p->rope_turns)];
    for (uint32_t i = 0; i < m->n_rope_pairs; i++) divisors[i] = 1;
    if (m->rope_divisors.n_cols &&
        weights_decode(p->weights, &m->rope_divisors, 1, divisors, err) < 0)
        return -1;
    for (uint32_t i = 0; i < m->n_rope_pairs; i++) {
        p->rope_turns[i] =
            pow(m->rope_base, -(double)i / m->n_rope_pairs) / m->rope_scale / divisors[i];
        if (!isfinite(p->rope_turns[i]))
            return err_set(err, EINVAL, "rope_freqs.weight holds %g, which makes no sense",
                           divisors[i]);
    }
    return 0;
}

static int load_norms(struct pass *p, struct err *err) {
    const struct model *m = p->forward.model;
    struct backend *b = p->backend;
    float *gains = b->ops->host_alloc(b, m->n_norms * row_bytes(p), err);
    if (!gains) return -1;
    const struct share *share = p->forward.share;
    int result = weights_decode(p->weights, m->norms, m->n_norms, gains, err);
    for (size_t i = 0; result == 0 && i < m->n_norms; i++) {
        size_t at = i * workspace_norm_bytes(m);
        const float *row = gains + i * m->n_embd;
        if (share) memcpy(share->memory + share->ws.norms_at + at, row, row_bytes(p));
        result =
            b->ops->upload(b, p->block.data + p->forward.ws->norms_at + at, row, row_bytes(p), err);
    }
    if (result == 0) result = weights_sync(p->weights, err);
    b->ops->host_free(b, gains);
    return result;
}

struct pass *pass_new(const struct model *model, const struct workspace *ws, struct kern_kv *kv,
                      struct pool *pool, struct weights *weights, const struct share *share,
                      struct err *err) {
    struct backend *b = pool->backend;
    struct pass *p = xcalloc(1, sizeof *p);
    p->backend = b;
    p->pool = pool;
    p->weights = weights;
    if (pool_alloc(pool, &p->block, ws->size_bytes, err) < 0) goto fail;
    p->forward = (struct forward){
        model, ws, p->block.data, schedule_new(model, weights, b), weights, share, kv};
    if (!kv->data) kv->data = p->own_kv = p->block.data + ws->kv_at;
    p->tokens = xcalloc(ws->n_tokens, sizeof *p->tokens);
    p->input = b->ops->host_alloc(b, ws->input_bytes, err);
    if (!p->input) goto fail;
    p->logits = b->ops->host_alloc(b, max_u64(ws->logits_bytes, workspace_top_bytes()), err);
    if (p->logits && load_rope(p, err) == 0 && load_norms(p, err) == 0) return p;
fail:
    pass_free(p);
    return NULL;
}

void pass_free(struct pass *p) {
    if (!p) return;
    if (p->logits) p->backend->ops->host_free(p->backend, p->logits);
    if (p->input) p->backend->ops->host_free(p->backend, p->input);
    free(p->tokens);
    if (p->own_kv && p->forward.kv->data == p->own_kv) p->forward.kv->data = NULL;
    schedule_free(p->forward.schedule);
    pool_release(p->pool, &p->block);
    free(p);
}

/* How many of the part's nodes, at its start, keep no hidden state. */
static uint32_t n_unkept(const struct batch_part *part) {
    return (uint32_t)min_u64(sub_or_zero(part->first_kept, part->seq->n_evaluated), part->n_nodes);
}

/* Hidden states come back to the rows of `input` that their embeddings left from. */
static int download_kept(struct pass *p, const struct batch *batch, struct err *err) {
    size_t end = 0;
    for (const struct batch_part *part = batch->parts; part < batch->parts + batch->n_parts;
         part++) {
        size_t start = end + n_unkept(part) * row_bytes(p);
        end += part->n_nodes * row_bytes(p);
        if (start < end && p->backend->ops->download(p->backend, p->input + start,
                                                     device_input(p) + start, end - start, err) < 0)
            return -1;
    }
    return 0;
}

static void record_results(struct pass *p, const struct batch *batch) {
    const uint8_t *rows = p->input;
    for (const struct batch_part *part = batch->parts; part < batch->parts + batch->n_parts;
         part++) {
        struct node *nodes = part->seq->nodes + part->seq->n_evaluated;
        for (uint32_t i = n_unkept(part); i < part->n_nodes; i++)
            nodes[i].hidden =
                memcpy(xcalloc(1, row_bytes(p)), rows + i * row_bytes(p), row_bytes(p));
        rows += part->n_nodes * row_bytes(p);
        part->seq->n_evaluated += part->n_nodes;
    }
}

int pass_eval(struct pass *p, const struct batch_part *parts, uint32_t n_parts,
              const struct progress *progress, struct err *err) {
    struct batch batch =
        batch_describe(p->forward.model, p->rope_turns, parts, n_parts, p->input, p->tokens);
    if (p->forward.share)
        weights_share(p->weights, share_gb(p->forward.share, p->weights, batch.n_tokens));
    if (weights_embed(p->weights, p->tokens, batch.n_tokens, (float *)p->input, err) < 0 ||
        upload_input(p, batch.size_bytes, err) < 0)
        return -1;
    forward_layers(&p->forward, &batch, p->input);
    if (schedule_run(p->forward.schedule, progress, err) < 0) {
        weights_rewind(p->weights);
        return -1;
    }
    if (download_kept(p, &batch, err) < 0 || weights_sync(p->weights, err) < 0) return -1;
    record_results(p, &batch);
    return 0;
}

static int download_logits(struct pass *p, const struct pass_rows *rows, struct err *err) {
    struct backend *b = p->backend;
    const struct workspace *ws = p->forward.ws;
    struct kern_top top = {rows->n_nodes,
                           p->forward.model->n_vocab,
                           rows->n_top,
                           rows->wants_log_sum,
                           (const float *)(p->block.data + ws->logits_at),
                           p->block.data + ws->top_at};
    if (rows->n_top == 0)
        return b->ops->download(b, p->logits, top.logits, sizeof(float) * top.n_rows * top.n_cols,
                                err);
    if (b->ops->top(b, &top, err) < 0) return -1;
    return b->ops->download(b, p->logits, top.out, top.n_rows * kern_top_row_bytes(top.n_top), err);
}

const void *pass_logits(struct pass *p, const struct pass_rows *rows, struct err *err) {
    for (uint32_t i = 0; i < rows->n_nodes; i++)
        memcpy(p->input + i * row_bytes(p), rows->seq->nodes[rows->nodes[i]].hidden, row_bytes(p));
    if (upload_input(p, rows->n_nodes * row_bytes(p), err) < 0) return NULL;
    forward_output(&p->forward, rows->n_nodes);
    if (schedule_run(p->forward.schedule, NULL, err) < 0 || download_logits(p, rows, err) < 0 ||
        weights_sync(p->weights, err) < 0)
        return NULL;
    return p->logits;
}

int pass_commit(struct pass *p, struct sequence *seq, int32_t node, struct err *err) {
    /* The room that the input has for a batch's masks is many times enough. */
    uint32_t *cells = (uint32_t *)p->input;
    uint32_t n_moves = sequence_commit(seq, node, cells);
    if (n_moves == 0) return 0;
    for (uint32_t i = 0; i < 2 * n_moves; i++)
        cells[i] =
            seq->pages[cells[i] / KERN_PAGE_SLOTS] * KERN_PAGE_SLOTS + cells[i] % KERN_PAGE_SLOTS;

    struct kern_kv_move move = {*p->forward.kv, n_moves, (const uint32_t *)device_input(p)};
    if (upload_input(p, sizeof *cells * 2 * n_moves, err) < 0 ||
        p->backend->ops->kv_move(p->backend, &move, err) < 0)
        return -1;
    return weights_sync(p->weights, err);
}
