#include "gpuworker/pass/logits.h"

#include <stdlib.h>
#include <string.h>

#include "gpuworker/backend/memory.h"
#include "shared/util.h"

_Static_assert((int)WORK_MAX_TOP <= (int)KERN_MAX_TOP &&
                   sizeof(struct work_top) == sizeof(double) &&
                   sizeof(struct work_candidate) == sizeof(struct kern_candidate),
               "the kernels' top candidates go to the frontend as they are");

/* For the tokens that a draft's vocabulary lacks. The protocol has finite numbers only. */
#define NO_CHANCE (-1e30F)

struct logits {
    const struct forward *forward; /* during a call */
    struct backend *backend;
    uint32_t n_vocab, n_cols; /* the target's vocabulary, and the model's own */

    uint32_t n_rows; /* on the device */
    struct {
        const struct sequence *seq;
        int32_t node;
    } rows[WORKSPACE_LOGIT_ROWS];

    uint32_t n_top; /* in each row of `top`, or 0 if that is stale */
    bool has_log_sums;
    uint8_t *top, *answer; /* on the host */
};

struct logits *logits_new(const struct model *model, uint32_t n_vocab, struct backend *b,
                          struct err *err) {
    size_t whole_bytes = sizeof(float) * WORKSPACE_LOGIT_ROWS * n_vocab;
    struct logits *l = xcalloc(1, sizeof *l);
    *l = (struct logits){.backend = b, .n_vocab = n_vocab, .n_cols = model->n_vocab};
    l->top = memory_host_alloc(b, workspace_top_bytes(), err);
    if (l->top) l->answer = memory_host_alloc(b, max_u64(whole_bytes, workspace_top_bytes()), err);
    if (l->answer) return l;
    logits_free(l);
    return NULL;
}

void logits_free(struct logits *l) {
    if (!l) return;
    memory_host_free(l->backend, l->answer);
    memory_host_free(l->backend, l->top);
    free(l);
}

static const float *device_row(const struct logits *l, size_t row) {
    return (const float *)(l->forward->memory + l->forward->ws->logits_at) + row * l->n_cols;
}

static size_t hidden_bytes(const struct logits *l) {
    return sizeof(float) * l->forward->program->n_residual;
}

static void note_row(struct logits *l, size_t row, const struct sequence *seq, int32_t node) {
    l->rows[row].seq = seq;
    l->rows[row].node = node;
}

static int start_output(struct logits *l, uint32_t first_token, uint32_t n_rows, struct err *err) {
    l->n_rows = n_rows;
    l->n_top = 0;
    struct forward f = *l->forward;
    f.n_tokens = n_rows;
    f.x += (size_t)first_token * f.program->n_residual;
    f.program->head->ops->emit(f.program->head, &f, 0);
    return schedule_run(l->forward->schedule, NULL, err);
}

static int start_top(struct logits *l, uint32_t n_top, bool wants_log_sums, struct err *err) {
    struct backend *b = l->backend;
    l->n_top = (uint32_t)min_u64(n_top, l->n_cols);
    l->has_log_sums = wants_log_sums;
    struct kern_top top = {l->n_rows,        l->n_cols,
                           l->n_top,         wants_log_sums,
                           device_row(l, 0), l->forward->memory + l->forward->ws->top_at};
    if (b->ops->top(b, &top, err) < 0) return -1;
    return b->ops->download(b, l->top, top.out, l->n_rows * kern_top_row_bytes(l->n_top), err);
}

/* One run of the batch's tokens is taken, from the first that is wanted to the last. */
int logits_follow(struct logits *l, const struct forward *f, struct err *err) {
    const struct batch *batch = f->batch;
    uint32_t first = 0, end = 0, n_top = 0, token = 0;
    bool wants_log_sums = false;
    l->forward = f;
    l->n_rows = 0;
    memset(l->rows, 0, sizeof l->rows);
    for (const struct batch_part *part = batch->parts; part < batch->parts + batch->n_parts;
         token += part++->n_nodes) {
        if (!part->step || part->step->n_rows == 0) continue;
        for (uint32_t i = batch_n_unkept(part); i < part->n_nodes; i++) {
            if (end == 0) first = token + i;
            end = token + i + 1;
            if (end - first > WORKSPACE_LOGIT_ROWS) return 0;
            note_row(l, end - first - 1, part->seq, (int32_t)(part->seq->n_evaluated + i));
        }
        n_top = (uint32_t)max_u64(n_top, part->step->n_top);
        wants_log_sums |= part->step->want_log_sum != 0;
    }
    if (end == 0 || first * hidden_bytes(l) % KERN_ALIGN) return 0;
    if (start_output(l, first, end - first, err) < 0) return -1;
    return n_top ? start_top(l, n_top, wants_log_sums, err) : 0;
}

static bool find_rows(const struct logits *l, const struct pass_rows *wanted, uint32_t *found) {
    for (uint32_t i = 0; i < wanted->n_nodes; i++) {
        uint32_t row = 0;
        while (row < l->n_rows &&
               (l->rows[row].seq != wanted->seq || l->rows[row].node != wanted->nodes[i]))
            row++;
        if (row == l->n_rows) return false;
        found[i] = row;
    }
    return true;
}

static int start_from_hidden(struct logits *l, const struct pass_rows *wanted, uint8_t *input,
                             uint32_t *rows, struct err *err) {
    const struct forward *f = l->forward;
    for (uint32_t i = 0; i < wanted->n_nodes; i++) {
        memcpy(input + i * hidden_bytes(l), wanted->seq->nodes[wanted->nodes[i]].hidden,
               hidden_bytes(l));
        note_row(l, i, wanted->seq, wanted->nodes[i]);
        rows[i] = i;
    }
    if (l->backend->ops->upload(l->backend, f->x, input, wanted->n_nodes * hidden_bytes(l), err) <
        0)
        return -1;
    return start_output(l, 0, wanted->n_nodes, err);
}

static int answer_whole(struct logits *l, const uint32_t *rows, uint32_t n_rows, struct err *err) {
    uint32_t n_vocab = l->n_vocab;
    for (size_t i = 0; i < n_rows; i++) {
        float *out = (float *)l->answer + i * n_vocab;
        for (uint32_t token = l->n_cols; token < n_vocab; token++) out[token] = NO_CHANCE;
        if (l->backend->ops->download(l->backend, out, device_row(l, rows[i]),
                                      l->n_cols * sizeof *out, err) < 0)
            return -1;
    }
    return weights_sync(l->forward->weights, err);
}

static int answer_top(struct logits *l, const uint32_t *rows, const struct pass_rows *wanted,
                      struct err *err) {
    uint32_t n_top = (uint32_t)min_u64(wanted->n_top, l->n_cols);
    if ((n_top > l->n_top || (wanted->wants_log_sum && !l->has_log_sums)) &&
        (start_top(l, n_top, wanted->wants_log_sum, err) < 0 ||
         weights_sync(l->forward->weights, err) < 0))
        return -1;
    for (size_t i = 0; i < wanted->n_nodes; i++) {
        struct work_top *out =
            (struct work_top *)(l->answer + i * kern_top_row_bytes(wanted->n_top));
        memcpy(out, l->top + rows[i] * kern_top_row_bytes(l->n_top), kern_top_row_bytes(n_top));
        for (uint32_t token = n_top; token < wanted->n_top; token++)
            out->best[token] = (struct work_candidate){(int32_t)token, NO_CHANCE};
    }
    return 0;
}

const void *logits_get(struct logits *l, const struct forward *f, const struct pass_rows *wanted,
                       uint8_t *input, struct err *err) {
    uint32_t rows[WORKSPACE_LOGIT_ROWS];
    l->forward = f;
    if (!find_rows(l, wanted, rows) && start_from_hidden(l, wanted, input, rows, err) < 0)
        return NULL;
    int result = wanted->n_top ? answer_top(l, rows, wanted, err)
                               : answer_whole(l, rows, wanted->n_nodes, err);
    return result < 0 ? NULL : l->answer;
}
