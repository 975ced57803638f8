#include "gpuworker/serve/scheduler.h"

#include <errno.h>
#include <string.h>

#include "shared/util.h"

/* Between two of its steps a foreground sequence is away for a round trip, or for a busy moment of
 * its frontend. A background pass that slipped in then could hold it up for seconds. */
#define FOREGROUND_GRACE_NS UINT64_C(50000000)

void scheduler_init(struct scheduler *s, struct runner *runner) {
    *s = (struct scheduler){.runner = runner,
                            .cache = cache_new(runner->kv_tokens / KERN_PAGE_SLOTS)};
}

void scheduler_fini(struct scheduler *s) {
    cache_free(s->cache);
}

int scheduler_clear(struct scheduler *s, struct err *err) {
    uint32_t n_open = cache_n_open(s->cache);
    if (n_open) return err_set(err, EBUSY, "%u sequences are open", n_open);
    cache_free(s->cache);
    s->cache = cache_new(s->runner->kv_tokens / KERN_PAGE_SLOTS);
    return 0;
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

/* For a step whose nodes are all evaluated. */
static int answer(struct scheduler *s, struct job *job, struct err *err) {
    const struct work_step *step = &job->request.step;
    size_t row_bytes = job_row_bytes(step, s->runner->n_vocab);
    for (uint32_t first = 0; first < step->n_rows; first += WORKSPACE_LOGIT_ROWS) {
        uint32_t count = (uint32_t)min_u64(step->n_rows - first, WORKSPACE_LOGIT_ROWS);
        struct pass_rows wanted = {job->seq, job->rows + first, count, step->n_top,
                                   step->want_log_sum};
        const uint8_t *rows = pass_logits(s->runner->actors[WORK_TARGET].pass, &wanted, err);
        if (!rows) return break_down(s, job, err);
        for (uint32_t i = 0; step->n_top && i < count; i++) {
            if (((const struct work_top *)(rows + i * row_bytes))->best[0].token >= 0) continue;
            err_format(err, EDOM, "the model's logits are not numbers; its file may be damaged");
            return refuse(s, job, err);
        }
        memcpy(job->logits + first * row_bytes, rows, count * row_bytes);
    }
    return finish(s, job);
}

static int refuse_evicted(struct scheduler *s, struct job *job) {
    struct err err;
    err_format(&err, ENOSPC, "this background sequence's part of the KV cache went to another");
    return refuse(s, job, &err);
}

static void drop_evicted(struct scheduler *s) {
    struct job_list jobs = job_take_all(&s->stepping);
    for (struct job *job; (job = job_pop(&jobs));) {
        if (job->seq->is_evicted)
            refuse_evicted(s, job);
        else
            job_push(&s->stepping, job);
    }
}

static int admit_step(struct scheduler *s, struct job *job, struct err *err) {
    const struct work_step *step = &job->request.step;
    struct sequence_limits limits = {s->runner->ctx_size, s->runner->n_vocab};
    uint32_t n_slots;
    job->seq = find_idle(s, job, step->sequence, err);
    if (job->seq && job->seq->is_evicted) return refuse_evicted(s, job);
    if (!job->seq ||
        sequence_check_step(job->seq, step, job->nodes, job->rows, &limits, &n_slots, err) < 0)
        return refuse(s, job, err);

    if (step->commit != WORK_NO_COMMIT &&
        pass_commit(s->runner->actors[WORK_TARGET].pass, job->seq, step->commit, err) < 0)
        return break_down(s, job, err);
    if (cache_resize(s->cache, job->seq, n_slots, err) < 0) return refuse(s, job, err);
    drop_evicted(s);
    if (step->n_nodes == 0) return answer(s, job, err);
    sequence_add(job->seq, job->nodes, step->n_nodes);
    job_push(&s->stepping, job);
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
        seq->is_background = request->open.is_background;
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

/* The steps of one pass. */
struct company {
    uint32_t count;
    bool is_background;
    struct job *jobs[CACHE_MAX_SEQUENCES];
    struct batch_part parts[CACHE_MAX_SEQUENCES];
};

/* The background runs only when nothing else would. */
static void gather(const struct scheduler *s, struct company *c) {
    c->count = 0;
    c->is_background = true;
    for (struct job *job = s->stepping.first; job; job = job->next) {
        if (c->is_background && !job->seq->is_background) c->is_background = false, c->count = 0;
        if (job->seq->is_background == c->is_background) c->jobs[c->count++] = job;
    }
}

/* The sequences of the last pass get a sixteenth of its time to come back. Without that they would
 * settle into two groups that take turns, at half the throughput. */
uint64_t scheduler_due_ns(const struct scheduler *s) {
    struct company c;
    gather(s, &c);
    if (c.count == 0) return UINT64_MAX;
    return max_u64(c.count < s->n_last_parts ? s->gather_until_ns : 0,
                   c.is_background ? s->foreground_until_ns : 0);
}

/* Every step gets one node, so a prompt never starves a decode; the rest go in order of arrival.
 * There is room for that, since each step's sequence holds a page of the cache. */
static uint32_t share_out(struct company *c, uint32_t n_tokens) {
    uint32_t n_spare = n_tokens - c->count;
    for (uint32_t i = 0; i < c->count; i++) {
        const struct job *job = c->jobs[i];
        uint32_t n_more = (uint32_t)min_u64(n_unevaluated(job) - 1, n_spare);
        n_spare -= n_more;
        c->parts[i] =
            (struct batch_part){job->seq, 1 + n_more,
                                job->seq->n_pending - job->request.step.n_keep, &job->request.step};
    }
    return n_tokens - n_spare;
}

static bool is_pass_wanted(void *context, uint64_t done, uint64_t total) {
    const struct company *c = context;
    bool is_wanted = false;
    for (uint32_t i = 0; i < c->count; i++) {
        struct job *job = c->jobs[i];
        uint32_t n_nodes = job->request.step.n_nodes;
        uint64_t n_done = n_nodes - n_unevaluated(job) + c->parts[i].n_nodes * done / total;
        atomic_store_explicit(&job->total, n_nodes, memory_order_relaxed);
        atomic_store_explicit(&job->done, n_done, memory_order_relaxed);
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
    job_push(&s->stepping, job);
    return 0;
}

int scheduler_run_pass(struct scheduler *s, struct err *err) {
    struct company c;
    gather(s, &c);
    uint32_t n_nodes = share_out(&c, s->runner->actors[WORK_TARGET].ws.n_tokens);
    uint64_t start_ns = now_ns();
    struct progress progress = {is_pass_wanted, &c};
    if (pass_eval(s->runner->actors[WORK_TARGET].pass, c.parts, c.count, &progress, err) == 0) {
        s->n_passes++;
        s->n_nodes += n_nodes;
    } else if (err->code != ECANCELED) {
        return -1;
    }

    int result = 0;
    struct job_list jobs = job_take_all(&s->stepping);
    for (struct job *job; (job = job_pop(&jobs));)
        result = result < 0 ? break_down(s, job, err) : move_on(s, job, err);

    uint64_t end_ns = now_ns();
    s->pass_ns += end_ns - start_ns;
    s->n_last_parts = c.count;
    s->gather_until_ns = end_ns + (end_ns - start_ns) / 16;
    if (!c.is_background) s->foreground_until_ns = end_ns + FOREGROUND_GRACE_NS;
    return result;
}

void scheduler_fail_all(struct scheduler *s, const struct err *err) {
    for (struct job *job; (job = job_pop(&s->stepping));) refuse(s, job, err);
}
