#include "gpuworker/serve/scheduler.h"

#include <errno.h>
#include <string.h>

#include "gpuworker/pass/top.h"
#include "shared/util.h"

void scheduler_init(struct scheduler *s, struct runner *runner) {
    *s = (struct scheduler){.runner = runner, .cache = cache_new(runner->ws.n_kv_pages)};
}

void scheduler_fini(struct scheduler *s) {
    cache_free(s->cache);
}

static int finish(struct scheduler *s, struct job *job) {
    job_push(&s->finished, job);
    return 0;
}

static int refuse(struct scheduler *s, struct job *job, const struct err *why) {
    job_fail(job, why);
    return finish(s, job);
}

static int break_down(struct scheduler *s, struct job *job, const struct err *err) {
    refuse(s, job, err);
    return -1;
}

static struct sequence *find_idle(struct scheduler *s, const struct job *job, uint32_t id,
                                  struct err *err) {
    struct sequence *seq = cache_find(s->cache, job->owner, id, err);
    if (!seq || seq->n_evaluated == seq->n_pending) return seq;
    err_format(err, EBUSY, "sequence %u has a step under way", id);
    return NULL;
}

static int write_row(const struct work_step *step, const float *row, uint32_t n_vocab, uint8_t *out,
                     struct err *err) {
    if (step->n_top == 0) {
        memcpy(out, row, n_vocab * sizeof *row);
        return 0;
    }
    struct work_candidate best[WORK_MAX_TOP]; /* sorted here, where the peer cannot change it */
    if (top_select(row, n_vocab, best, step->n_top, err) < 0) return -1;
    struct work_top *top = (struct work_top *)out;
    top->log_sum_exp = step->want_log_sum ? top_log_sum_exp(row, n_vocab, best[0].logit) : 0;
    memcpy(top->best, best, step->n_top * sizeof *best);
    return 0;
}

/* For a step whose nodes are all evaluated. */
static int answer(struct scheduler *s, struct job *job, struct err *err) {
    const struct work_step *step = &job->request.step;
    uint32_t n_vocab = s->runner->model->n_vocab;
    uint8_t *out = job->logits;
    for (uint32_t first = 0; first < step->n_rows; first += WORKSPACE_LOGIT_ROWS) {
        uint32_t count = (uint32_t)min_u64(step->n_rows - first, WORKSPACE_LOGIT_ROWS);
        const float *rows = pass_logits(s->runner->pass, job->seq, job->rows + first, count, err);
        if (!rows) return break_down(s, job, err);
        for (size_t i = 0; i < count; i++, out += job_row_bytes(step, n_vocab))
            if (write_row(step, rows + i * n_vocab, n_vocab, out, err) < 0)
                return refuse(s, job, err);
    }
    return finish(s, job);
}

static void keep_stepping(struct scheduler *s, struct job *job) {
    job_push(&s->stepping, job);
    s->n_stepping++;
}

static int admit_step(struct scheduler *s, struct job *job, struct err *err) {
    const struct work_step *step = &job->request.step;
    struct sequence_limits limits = {s->runner->ctx_size, s->runner->model->n_vocab};
    uint32_t n_slots;
    job->seq = find_idle(s, job, step->sequence, err);
    if (!job->seq ||
        sequence_check_step(job->seq, step, job->nodes, job->rows, &limits, &n_slots, err) < 0)
        return refuse(s, job, err);

    if (step->commit != WORK_NO_COMMIT &&
        pass_commit(s->runner->pass, job->seq, step->commit, err) < 0)
        return break_down(s, job, err);
    if (cache_resize(s->cache, job->seq, n_slots, err) < 0) return refuse(s, job, err);
    if (step->n_nodes == 0) return answer(s, job, err);
    sequence_add(job->seq, job->nodes, step->n_nodes);
    keep_stepping(s, job);
    return 0;
}

int scheduler_admit(struct scheduler *s, struct job *job, struct err *err) {
    const struct work_request *request = &job->request;
    struct sequence *seq;
    switch (request->kind) {
    case WORK_STEP: return admit_step(s, job, err);
    case WORK_OPEN:
        seq = cache_open(s->cache, job->owner, job->tokens, request->open.n_tokens,
                         &job->reply.opened.sequence, err);
        if (!seq) return refuse(s, job, err);
        job->reply.opened.n_cached = seq->n_committed;
        return finish(s, job);
    case WORK_CLOSE:
        seq = find_idle(s, job, request->close.sequence, err);
        if (!seq) return refuse(s, job, err);
        cache_close(s->cache, seq);
        return finish(s, job);
    default: cache_close_all(s->cache, job->owner); return finish(s, job);
    }
}

static uint32_t n_unevaluated(const struct job *job) {
    return job->seq->n_pending - job->seq->n_evaluated;
}

/* Every step gets one node, so a prompt never starves a decode; the rest go in order of arrival.
 * There is room for that, since each step's sequence holds a page of the cache. */
static uint32_t fill_batch(const struct scheduler *s, struct batch_part *parts) {
    uint32_t n_parts = 0, n_spare = s->runner->ws.n_tokens - s->n_stepping;
    for (const struct job *job = s->stepping.first; job; job = job->next) {
        uint32_t n_more = (uint32_t)min_u64(n_unevaluated(job) - 1, n_spare);
        n_spare -= n_more;
        parts[n_parts++] = (struct batch_part){job->seq, 1 + n_more,
                                               job->seq->n_pending - job->request.step.n_keep};
    }
    return n_parts;
}

struct pass_watch {
    const struct scheduler *scheduler;
    const struct batch_part *parts;
};

static bool is_pass_wanted(void *context, uint64_t done, uint64_t total) {
    const struct pass_watch *watch = context;
    const struct batch_part *part = watch->parts;
    bool is_wanted = false;
    for (struct job *job = watch->scheduler->stepping.first; job; job = job->next, part++) {
        uint32_t n_nodes = job->request.step.n_nodes;
        atomic_store_explicit(&job->total, n_nodes, memory_order_relaxed);
        atomic_store_explicit(&job->done,
                              n_nodes - n_unevaluated(job) + part->n_nodes * done / total,
                              memory_order_relaxed);
        is_wanted |= !atomic_load_explicit(&job->is_cancelled, memory_order_relaxed);
    }
    return is_wanted;
}

static int move_on(struct scheduler *s, struct job *job, struct err *err) {
    if (atomic_load_explicit(&job->is_cancelled, memory_order_relaxed)) {
        sequence_drop_unevaluated(job->seq);
        err_format(err, ECANCELED, "cancelled");
        return refuse(s, job, err);
    }
    if (n_unevaluated(job) == 0) return answer(s, job, err);
    keep_stepping(s, job);
    return 0;
}

int scheduler_run_pass(struct scheduler *s, struct err *err) {
    struct batch_part parts[CACHE_MAX_SEQUENCES];
    struct pass_watch watch = {s, parts};
    uint32_t n_parts = fill_batch(s, parts);
    uint64_t start_ns = now_ns();
    if (pass_eval(s->runner->pass, parts, n_parts, &(struct progress){is_pass_wanted, &watch},
                  err) == 0) {
        s->n_last_parts = n_parts;
        s->last_pass_ns = now_ns() - start_ns;
        s->n_passes++;
        s->pass_ns += s->last_pass_ns;
        for (uint32_t i = 0; i < n_parts; i++) s->n_nodes += parts[i].n_nodes;
    } else if (err->code != ECANCELED) {
        return -1;
    }

    int result = 0;
    struct job_list jobs = job_take_all(&s->stepping);
    s->n_stepping = 0;
    for (struct job *job; (job = job_pop(&jobs));)
        result = result < 0 ? break_down(s, job, err) : move_on(s, job, err);
    return result;
}

void scheduler_fail_all(struct scheduler *s, const struct err *err) {
    for (struct job *job; (job = job_pop(&s->stepping));) refuse(s, job, err);
    s->n_stepping = 0;
}
