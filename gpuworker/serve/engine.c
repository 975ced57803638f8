#include "gpuworker/serve/engine.h"

#include <errno.h>
#include <stdlib.h>
#include <uv.h>

#include "gpuworker/serve/scheduler.h"
#include "shared/util.h"

struct engine {
    const struct settings *settings;
    struct io_client *io;
    const struct model *model;
    void (*notify)(void *context);
    void *context;
    uv_thread_t thread;

    uv_mutex_t lock; /* guards the rest; the thread reads what only it writes without */
    uv_cond_t changed;
    struct runner *runner;
    struct job_list inbox, outbox;
    bool is_stopping, is_broken;
    struct err failure;
    struct engine_state state;
};

/* The engine's thread. */

static void set_broken(struct engine *e, const struct err *err) {
    uv_mutex_lock(&e->lock);
    e->is_broken = true;
    e->failure = *err;
    uv_cond_signal(&e->changed);
    uv_mutex_unlock(&e->lock);
}

static bool is_load_wanted(void *context, uint64_t done, uint64_t total) {
    struct engine *e = context;
    uv_mutex_lock(&e->lock);
    e->state.loaded_bytes = done;
    e->state.load_bytes = total;
    bool is_wanted = !e->is_stopping;
    uv_mutex_unlock(&e->lock);
    return is_wanted;
}

static int replan(struct engine *e, struct job *job, bool *is_broken, struct err *err) {
    struct budgets budgets = {job->request.replan.vram_bytes, job->request.replan.ram_bytes};
    if (runner_replan(e->runner, budgets, &(struct progress){is_load_wanted, e}, is_broken, err) <
        0)
        return -1;
    uv_mutex_lock(&e->lock);
    runner_describe(e->runner, &e->state.model);
    uv_mutex_unlock(&e->lock);
    return 0;
}

static void handle(struct engine *e, struct scheduler *s, struct job *job) {
    struct err err;
    bool is_broken = false;
    uint32_t kind = job->request.kind;
    int result = 0;
    if (e->is_broken) {
        result = err_adopt(&err, &e->failure);
    } else if (e->settings->plan_only) {
        result = err_set(&err, ENOTSUP, "this worker was started with --plan-only");
    } else if (kind == WORK_REPLAN) {
        result = replan(e, job, &is_broken, &err);
    } else if (kind == WORK_MEASURE) {
        result = weights_measure(e->runner->weights, &job->reply.ceilings, &err);
    } else if (kind != WORK_AWAIT) {
        if (scheduler_admit(s, job, &err) < 0) set_broken(e, &err);
        return;
    }
    if (is_broken) set_broken(e, &err);
    if (result < 0) job_fail(job, &err);
    job_push(&s->finished, job);
}

static void publish(struct engine *e, struct scheduler *s) {
    bool has_news = s->finished.first || e->is_broken;
    if (e->is_broken) scheduler_fail_all(s, &e->failure);
    uv_mutex_lock(&e->lock);
    for (struct job *job; (job = job_pop(&s->finished));) job_push(&e->outbox, job);
    e->state.stats.n_sequences = cache_n_open(s->cache);
    e->state.stats.passes = s->n_passes;
    e->state.stats.pass_ns = s->pass_ns;
    e->state.stats.nodes = s->n_nodes;
    uv_mutex_unlock(&e->lock);
    if (has_news) e->notify(e->context);
}

/* Returns false when it is time to stop. With steps under way it waits only until `until_ns`. */
static bool take_inbox(struct engine *e, const struct scheduler *s, uint64_t until_ns,
                       struct job_list *jobs) {
    uv_mutex_lock(&e->lock);
    while (!e->inbox.first && !e->is_stopping) {
        if (s->n_stepping == 0)
            uv_cond_wait(&e->changed, &e->lock);
        else if (until_ns == 0 ||
                 uv_cond_timedwait(&e->changed, &e->lock, sub_or_zero(until_ns, now_ns())) < 0)
            break;
    }
    *jobs = job_take_all(&e->inbox);
    bool goes_on = !e->is_stopping || jobs->first || s->n_stepping > 0;
    uv_mutex_unlock(&e->lock);
    return goes_on;
}

static void serve(struct engine *e, struct scheduler *s) {
    /* The sequences of the last pass get a sixteenth of its time to come back. Without that they
     * would settle into two groups that take turns, at half the throughput. */
    uint64_t patience_ns = 0;
    struct job_list jobs;
    while (take_inbox(e, s, s->n_stepping < s->n_last_parts ? patience_ns : 0, &jobs)) {
        for (struct job *job; (job = job_pop(&jobs));) handle(e, s, job);
        publish(e, s);
        if (s->n_stepping == 0 || (s->n_stepping < s->n_last_parts && now_ns() < patience_ns))
            continue;
        struct err err;
        if (scheduler_run_pass(s, &err) < 0) set_broken(e, &err);
        patience_ns = now_ns() + s->last_pass_ns / 16;
        publish(e, s);
    }
}

static void load(struct engine *e) {
    struct err err;
    if (runner_load(e->runner, &(struct progress){is_load_wanted, e}, &err) < 0)
        set_broken(e, &err);
    uv_mutex_lock(&e->lock);
    e->state.stats.is_loaded = !e->is_broken;
    uv_mutex_unlock(&e->lock);
}

static void engine_main(void *context) {
    struct engine *e = context;
    struct err err;
    struct runner *runner = runner_open(e->settings, e->io, e->model, &err);
    if (!runner) {
        set_broken(e, &err);
        return;
    }
    uv_mutex_lock(&e->lock);
    e->runner = runner;
    runner_describe(runner, &e->state.model);
    uv_cond_signal(&e->changed);
    uv_mutex_unlock(&e->lock);

    struct scheduler scheduler;
    scheduler_init(&scheduler, runner);
    if (!e->settings->plan_only) load(e);
    publish(e, &scheduler);
    serve(e, &scheduler);
    scheduler_fini(&scheduler);
    runner_close(runner);
}

/* The loop's thread. */

static void destroy(struct engine *e) {
    uv_cond_destroy(&e->changed);
    uv_mutex_destroy(&e->lock);
    free(e);
}

struct engine *engine_start(const struct settings *settings, struct io_client *io,
                            const struct model *model, void (*notify)(void *context), void *context,
                            struct err *err) {
    struct engine *e = xcalloc(1, sizeof *e);
    *e = (struct engine){settings, io, model, notify, context, .runner = NULL};
    uv_mutex_init(&e->lock);
    uv_cond_init(&e->changed);
    int status = uv_thread_create(&e->thread, engine_main, e);
    if (status < 0) {
        err_format(err, -status, "cannot start a thread: %s", uv_strerror(status));
        destroy(e);
        return NULL;
    }

    uv_mutex_lock(&e->lock);
    while (!e->runner && !e->is_broken) uv_cond_wait(&e->changed, &e->lock);
    bool has_started = e->runner != NULL;
    uv_mutex_unlock(&e->lock);
    if (has_started) return e;
    *err = e->failure;
    engine_free(e);
    return NULL;
}

void engine_stop(struct engine *e) {
    uv_mutex_lock(&e->lock);
    e->is_stopping = true;
    uv_cond_signal(&e->changed);
    uv_mutex_unlock(&e->lock);
}

void engine_free(struct engine *e) {
    if (!e) return;
    engine_stop(e);
    uv_thread_join(&e->thread);
    for (struct job *job; (job = job_pop(&e->outbox));) job_free(job);
    destroy(e);
}

void engine_submit(struct engine *e, struct job *job) {
    uv_mutex_lock(&e->lock);
    job_push(&e->inbox, job);
    uv_cond_signal(&e->changed);
    uv_mutex_unlock(&e->lock);
}

void engine_cancel(struct engine *e, struct job *job) {
    struct err cancelled;
    err_format(&cancelled, ECANCELED, "cancelled");
    atomic_store_explicit(&job->is_cancelled, true, memory_order_relaxed);

    /* One that has not been started need not wait for the load or the pass to end. */
    uv_mutex_lock(&e->lock);
    struct job_list waiting = job_take_all(&e->inbox);
    for (struct job *each; (each = job_pop(&waiting));) {
        if (each == job) job_fail(job, &cancelled);
        job_push(each == job ? &e->outbox : &e->inbox, each);
    }
    uv_mutex_unlock(&e->lock);
    e->notify(e->context);
}

struct job_list engine_collect(struct engine *e) {
    uv_mutex_lock(&e->lock);
    struct job_list jobs = job_take_all(&e->outbox);
    uv_mutex_unlock(&e->lock);
    return jobs;
}

void engine_state(struct engine *e, struct engine_state *state) {
    uv_mutex_lock(&e->lock);
    *state = e->state;
    state->stats.h2d_bytes =
        atomic_load_explicit(&e->runner->link.copied_bytes, memory_order_relaxed);
    uv_mutex_unlock(&e->lock);
}

bool engine_failure(struct engine *e, struct err *err) {
    uv_mutex_lock(&e->lock);
    bool is_broken = e->is_broken;
    if (is_broken) *err = e->failure;
    uv_mutex_unlock(&e->lock);
    return is_broken;
}
