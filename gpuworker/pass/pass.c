#include "gpuworker/pass/pass.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "gpuworker/pass/vectors.h"
#include "shared/util.h"

struct pass {
    const struct actor *actor;
    struct forward forward;
    struct backend *backend;
    struct vram *vram;
    struct weights *weights;
    struct vram_block block;
    uint8_t *input; /* the host's side of the workspace's */
    struct logits *logits;
    int32_t *tokens;
    double rope_turns[KERN_MAX_HEAD_SIZE / 2];
};

static size_t row_bytes(const struct pass *p) {
    return sizeof(float) * p->actor->model->n_embd;
}

static uint8_t *device_input(const struct pass *p) {
    return p->block.data + p->forward.ws->input_at;
}

static int upload_input(struct pass *p, size_t size_bytes, struct err *err) {
    return p->backend->ops->upload(p->backend, device_input(p), p->input, size_bytes, err);
}

static int load_rope(struct pass *p, struct err *err) {
    const struct rope *rope = &p->actor->model->rope;
    float divisors[ARRAY_SIZE(p->rope_turns)];
    for (uint32_t i = 0; i < rope->n_pairs; i++) divisors[i] = 1;
    if (rope->divisors.n_cols && weights_decode(p->weights, &rope->divisors, 1, divisors, err) < 0)
        return -1;
    for (uint32_t i = 0; i < rope->n_pairs; i++) {
        p->rope_turns[i] = rope_turn(rope, i) / divisors[i];
        if (!isfinite(p->rope_turns[i]))
            return err_set(err, EINVAL, "rope_freqs.weight holds %g, which makes no sense",
                           divisors[i]);
    }
    return 0;
}

struct pass *pass_new(const struct actor *actor, struct vram *vram, struct weights *weights,
                      const struct share *share, struct dispatch *dispatch, struct err *err) {
    const struct workspace *ws = &actor->ws;
    struct backend *b = vram->backend;
    struct pass *p = xcalloc(1, sizeof *p);
    p->actor = actor;
    p->backend = b;
    p->vram = vram;
    p->weights = weights;
    if (vram_alloc(vram, &p->block, ws->size_bytes, err) < 0) goto fail;
    p->forward = (struct forward){
        actor, ws, p->block.data, schedule_new(actor->model, weights, b), weights, share, dispatch};
    p->tokens = xcalloc(ws->n_tokens, sizeof *p->tokens);
    p->input = b->ops->host_alloc(b, ws->input_bytes, err);
    if (!p->input) goto fail;
    p->logits = logits_new(&p->forward, b, err);
    if (p->logits && load_rope(p, err) == 0 && vectors_load(&p->forward, b, err) == 0) return p;
fail:
    pass_free(p);
    return NULL;
}

void pass_free(struct pass *p) {
    if (!p) return;
    logits_free(p->logits);
    if (p->input) p->backend->ops->host_free(p->backend, p->input);
    free(p->tokens);
    schedule_free(p->forward.schedule);
    vram_release(p->vram, &p->block);
    free(p);
}

/* Hidden states come back to the rows of `input` that their embeddings left from. */
static int download_kept(struct pass *p, const struct batch *batch, struct err *err) {
    size_t end = 0;
    for (const struct batch_part *part = batch->parts; part < batch->parts + batch->n_parts;
         part++) {
        size_t start = end + batch_n_unkept(part) * row_bytes(p);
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
        for (uint32_t i = batch_n_unkept(part); i < part->n_nodes; i++)
            nodes[i].hidden =
                memcpy(xcalloc(1, row_bytes(p)), rows + i * row_bytes(p), row_bytes(p));
        rows += part->n_nodes * row_bytes(p);
        part->seq->n_evaluated += part->n_nodes;
    }
}

static int upload_batch(struct pass *p, const struct batch_part *parts, uint32_t n_parts,
                        struct batch *batch, struct err *err) {
    const struct model *model = p->actor->model;
    *batch = batch_describe(model, p->rope_turns, parts, n_parts, p->input, p->tokens);
    /* Only a draft can meet a token that it lacks, and then merely drafts worse. */
    for (uint32_t i = 0; i < batch->n_tokens; i++)
        if ((uint32_t)p->tokens[i] >= model->n_vocab) p->tokens[i] = 0;
    if (p->forward.share)
        weights_share(p->weights, share_gb(p->forward.share, p->weights, batch->n_tokens));
    if (weights_embed(p->weights, p->tokens, batch->n_tokens, (float *)p->input, err) < 0)
        return -1;
    return upload_input(p, batch->size_bytes, err);
}

static int begin_layers(struct pass *p, const struct batch *batch, struct err *err) {
    if (!p->forward.dispatch) return 0;
    return dispatch_begin_pass(p->forward.dispatch, batch->n_tokens,
                               batch->parts[0].seq->n_committed, err);
}

static void end_layers(struct pass *p, bool is_complete) {
    if (p->forward.dispatch) dispatch_end_pass(p->forward.dispatch, is_complete);
}

int pass_eval(struct pass *p, const struct batch_part *parts, uint32_t n_parts,
              const struct progress *progress, struct err *err) {
    struct batch batch;
    if (upload_batch(p, parts, n_parts, &batch, err) < 0 || begin_layers(p, &batch, err) < 0)
        return -1;
    for (uint32_t layer = 0; layer < p->actor->model->n_layers; layer++)
        if (actor_runs(p->actor, layer)) forward_layer(&p->forward, &batch, p->input, layer);
    int result = schedule_run(p->forward.schedule, progress, err);
    end_layers(p, result == 0);
    if (result < 0) {
        weights_rewind(p->weights);
        return -1;
    }
    if (logits_follow(p->logits, &batch, err) < 0 || download_kept(p, &batch, err) < 0 ||
        weights_sync(p->weights, err) < 0)
        return -1;
    record_results(p, &batch);
    return 0;
}

const void *pass_logits(struct pass *p, const struct pass_rows *rows, struct err *err) {
    return logits_get(p->logits, rows, p->input, err);
}

int pass_commit(struct pass *p, struct sequence *seq, int32_t node, struct err *err) {
    /* The room that the input has for a batch's masks is many times enough. */
    uint32_t *cells = (uint32_t *)p->input;
    uint32_t n_moves = sequence_commit(seq, node, cells);
    if (n_moves == 0) return 0;
    for (uint32_t i = 0; i < 2 * n_moves; i++)
        cells[i] =
            seq->pages[cells[i] / KERN_PAGE_SLOTS] * KERN_PAGE_SLOTS + cells[i] % KERN_PAGE_SLOTS;

    struct kern_kv_move move = {p->actor->kv, n_moves, (const uint32_t *)device_input(p)};
    if (upload_input(p, sizeof *cells * 2 * n_moves, err) < 0 ||
        p->backend->ops->kv_move(p->backend, &move, err) < 0)
        return -1;
    return weights_sync(p->weights, err);
}

/* The first token is left out: attention makes a sink of it, and its values dwarf all others. */
static double mean_similarity(const float *a, const float *b, uint32_t n_tokens, size_t n_embd) {
    double sum = 0;
    for (size_t token = 1; token < n_tokens; token++) {
        double ab = 0, aa = 0, bb = 0;
        for (size_t i = token * n_embd; i < (token + 1) * n_embd; i++) {
            ab += (double)a[i] * b[i];
            aa += (double)a[i] * a[i];
            bb += (double)b[i] * b[i];
        }
        sum += ab / sqrt(aa * bb);
    }
    return sum / (n_tokens - 1);
}

static int compare_layers(struct pass *p, const struct forward *f, const struct batch *batch,
                          double *similarity, const struct progress *progress, struct err *err) {
    const struct model *model = p->actor->model;
    size_t size_bytes = batch->n_tokens * row_bytes(p);
    uint64_t layer_bytes = 0;
    for (uint32_t i = 0; i < UNITS_PER_LAYER; i++)
        layer_bytes += unit_weight_bytes(&model->units[i]);
    if (begin_layers(p, batch, err) < 0) return -1;
    float *before = xcalloc(1, size_bytes);
    int result = 0;
    for (uint32_t layer = 0; result == 0 && layer < model->n_layers; layer++) {
        memcpy(before, p->input, size_bytes);
        forward_layer(f, batch, p->input, layer);
        schedule_to_host(f->schedule, p->input, device_input(p), size_bytes);
        result = schedule_run(f->schedule, NULL, err);
        similarity[layer] =
            mean_similarity(before, (const float *)p->input, batch->n_tokens, model->n_embd);
        if (result == 0)
            result = progress_report(progress, (layer + 1) * layer_bytes,
                                     model->n_layers * layer_bytes, err);
    }
    free(before);
    end_layers(p, result == 0);
    return result;
}

int pass_compare_layers(struct pass *p, const int32_t *tokens, uint32_t n_tokens,
                        double *similarity, const struct progress *progress, struct err *err) {
    /* No later pass needs the keys and values, so all layers take turns with one layer's room. */
    struct actor actor = {.model = p->actor->model, .kv = p->actor->kv};
    actor.kv.n_layers = 1;
    struct forward f = p->forward;
    f.actor = &actor;

    uint32_t pages[WORKSPACE_LEAST_TOKENS / KERN_PAGE_SLOTS];
    for (uint32_t i = 0; i < ARRAY_SIZE(pages); i++) pages[i] = i;
    struct sequence seq = {.pages = pages, .n_pages = ARRAY_SIZE(pages)};
    for (int32_t i = 0; i < (int32_t)n_tokens; i++)
        sequence_add(&seq, &(struct work_node){tokens[i], i - 1}, 1);

    struct vram_block kv = {0};
    struct batch_part part = {.seq = &seq, .n_nodes = n_tokens};
    struct batch batch;
    int result = vram_alloc(p->vram, &kv, ARRAY_SIZE(pages) * kern_kv_page_bytes(&actor.kv), err);
    actor.kv.data = kv.data;
    if (result == 0) result = upload_batch(p, &part, 1, &batch, err);
    if (result == 0) result = compare_layers(p, &f, &batch, similarity, progress, err);
    weights_rewind(p->weights);
    vram_release(p->vram, &kv);
    seq.pages = NULL;
    sequence_fini(&seq);
    return result;
}
