#include "gpuworker/serve/engine.h"

#include <errno.h>
#include <stdlib.h>
#include <uv.h>

#include "gpuworker/serve/describe.h"
#include "gpuworker/serve/scheduler.h"
#include "shared/ipc/yield.h"
#include "shared/trace/trace.h"
#include "shared/util.h"

enum { LINGER_NS = 300000 };

/* In each pass the link carries what an idle draft displaces. After about so many, that has taken
 * as long as reading the draft again will. */
enum { DRAFT_IDLE_PASSES = 16 };

struct description {
    struct work_model model;
    uint64_t n_plans; /* the runner's, at that time */
};

struct engine {
    const struct settings *settings;
    struct io_client *io;
    const struct models *models;
    void (*notify)(void *context);
    void *context;
    uv_thread_t thread;
    atomic_bool has_mail; /* only a hint: the lock orders the inbox itself */
    struct yield_backoff backoff;
    uint64_t draft_used_pass; /* the target's last while a draft sequence was open */
    struct description told;  /* the loop's thread's own, and complete */

    uv_mutex_t lock; /* guards the rest; the thread reads what only it writes without */
    uv_cond_t changed;
    struct runner *runner;
    struct job_list inbox, outbox;
    bool is_stopping, is_broken;
    struct err failure;
    struct engine_state state;
    struct description latest;
    struct plan_input *input; /* of the latest, until the loop's thread takes it; or NULL */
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

static int replan(struct engine *e, struct scheduler *s, struct job *job, struct err *err) {
    struct budgets budgets = {job->request.replan.vram_bytes, job->request.replan.ram_bytes};
    /* The new budget need not hold it. If it does, the next answer brings it back. */
    if (runner_has_optional_draft(e->runner) && scheduler_dismiss_draft(s, err) < 0) return -1;
    if (scheduler_shed(s, err) < 0) return -1;
    return runner_replan(e->runner, budgets, &(struct progress){is_load_wanted, e}, err);
}

static void check_draft(struct engine *e) {
    struct err why;
    if (e->runner->has_lost_draft || runner_check_draft(e->runner, &why) == 0) return;
    log_note("going on without the draft: %s", why.text);
    runner_give_up_draft(e->runner);
}

/* For a draft that has no open sequence. */
static int bring_draft_back(struct engine *e, struct scheduler *s, struct err *err) {
    e->draft_used_pass = e->state.stats.passes;
    if (runner_check_draft(e->runner, err) < 0 || scheduler_forget(s, WORK_DRAFT, err) < 0 ||
        runner_place_draft(e->runner, true, err) < 0)
        return -1;
    return runner_check_draft(e->runner, err);
}

static bool should_draft_leave(const struct engine *e) {
    const struct runner *r = e->runner;
    if (e->is_broken) return false;
    if (r->has_lost_draft) return runner_has_optional_draft(r);
    if (!runner_is_draft_in_the_way(r)) return false;
    return e->state.stats.passes >= e->draft_used_pass + DRAFT_IDLE_PASSES ||
           runner_does_draft_cause_streaming(r);
}

/* Returns whether it has tried, which may have ended steps of the draft. */
static bool dismiss_needless_draft(struct engine *e, struct scheduler *s) {
    if (scheduler_n_open(s, WORK_DRAFT)) e->draft_used_pass = e->state.stats.passes;
    check_draft(e);
    if (!should_draft_leave(e)) return false;
    struct err err;
    uint64_t start_ns = trace_begin(TRACE_LOAD);
    e->draft_used_pass = e->state.stats.passes;
    int result = scheduler_dismiss_draft(s, &err);
    if (e->runner->is_broken)
        set_broken(e, &err);
    else if (result < 0)
        log_note("cannot give the draft's memory back: %s", err.text);
    trace_end(TRACE_LOAD, start_ns, 0);
    return true;
}

static void set_loaded(struct engine *e, bool is_loaded) {
    uv_mutex_lock(&e->lock);
    e->state.stats.is_loaded = is_loaded;
    e->state.loaded_bytes = 0;
    uv_mutex_unlock(&e->lock);
}

static int load(struct engine *e, struct scheduler *s, struct err *err) {
    if (e->state.stats.is_loaded) return 0;
    uint64_t start_ns = trace_begin(TRACE_LOAD);
    int result = runner_load(e->runner, &(struct progress){is_load_wanted, e}, err);
    if (result == 0 && (result = disk_tier_attach(s->disk, &s->budgets[WORK_TARGET], err)) < 0)
        runner_unload(e->runner);
    trace_end(TRACE_LOAD, start_ns, 0);
    if (result < 0) return -1;
    check_draft(e);
    set_loaded(e, true);
    return 0;
}

static int unload(struct engine *e, struct scheduler *s, struct err *err) {
    if (scheduler_unload(s, err) < 0) return -1;
    set_loaded(e, false);
    return 0;
}

/* Returns 1 if the job is for the scheduler, and otherwise does it. */
static int attend(struct engine *e, struct scheduler *s, struct job *job, struct err *err) {
    uint32_t kind = job->request.kind, role = job->request.open.model;
    if (e->is_broken) return err_adopt(err, &e->failure);
    if (e->settings->plan_only)
        return err_set(err, ENOTSUP, "this worker was started with --plan-only");
    if (kind == WORK_UNLOAD) return unload(e, s, err);
    if (kind == WORK_REPLAN) return replan(e, s, job, err);
    if (kind == WORK_STEP || kind == WORK_CLOSE || kind == JOB_RELEASE) return 1;

    if (kind == WORK_OPEN && role >= (uint32_t)runner_n_caches(e->runner))
        return err_set(err, ENOTSUP, "this worker has no draft: see --draft-model and --self-spec");
    if (load(e, s, err) < 0) return -1;
    if (kind == WORK_MEASURE) return runner_measure(e->runner, &job->reply.ceilings, err);
    if (kind == WORK_OPEN && role == WORK_DRAFT && !scheduler_n_open(s, role) &&
        !runner_is_draft_ready(e->runner) && bring_draft_back(e, s, err) < 0)
        return err_wrap(err, "cannot bring the draft back");
    return kind == WORK_OPEN;
}

static void handle(struct engine *e, struct scheduler *s, struct job *job) {
    struct err err;
    uint64_t start_ns = trace_begin(TRACE_REQUEST);
    int result = attend(e, s, job, &err);
    if (result < 0) job_fail(job, &err);
    if (result < 0 && e->runner->is_broken) set_broken(e, &err);
    if (result <= 0)
        job_push(&s->finished, job);
    else if (scheduler_admit(s, job, &err) < 0)
        set_broken(e, &err);
    trace_end(TRACE_REQUEST, start_ns, 0);
}

static void describe(struct engine *e, const struct runner *runner) {
    if (e->latest.n_plans == runner->n_plans) return;
    struct description description = {.n_plans = runner->n_plans};
    struct plan_input *input = describe_runner(runner, &description.model);
    uv_mutex_lock(&e->lock);
    e->latest = description;
    free(e->input);
    e->input = input;
    uv_mutex_unlock(&e->lock);
}

static void publish(struct engine *e, struct scheduler *s) {
    bool has_news = s->finished.first || e->is_broken;
    if (e->is_broken) scheduler_fail_all(s, &e->failure);
    describe(e, e->runner);
    uv_mutex_lock(&e->lock);
    for (struct job *job; (job = job_pop(&s->finished));) job_push(&e->outbox, job);
    scheduler_stats(s, &e->state.stats);
    uv_mutex_unlock(&e->lock);
    if (has_news) e->notify(e->context);
}

/* Returns false when it is time to stop. It waits for jobs until the scheduler has work that is
 * due.
 */
static bool take_inbox(struct engine *e, const struct scheduler *s, struct job_list *jobs,
                       uint64_t *taken_ns) {
    uint64_t work_ns = min_u64(scheduler_due_ns(s), scheduler_retry_ns(s));
    uint64_t chores_ns = min_u64(scheduler_tidy_ns(s), disk_tier_due_ns(s->disk));
    uint64_t due_ns = e->is_broken ? work_ns : min_u64(work_ns, chores_ns);
    uv_mutex_lock(&e->lock);
    for (uint64_t now; !e->inbox.first && !e->is_stopping && (now = now_ns()) < due_ns;) {
        if (due_ns == UINT64_MAX)
            uv_cond_wait(&e->changed, &e->lock);
        else
            uv_cond_timedwait(&e->changed, &e->lock, due_ns - now);
    }
    *jobs = job_take_all(&e->inbox);
    *taken_ns = now_ns();
    atomic_store_explicit(&e->has_mail, false, memory_order_relaxed);
    bool goes_on =
        !e->is_stopping || jobs->first || work_ns != UINT64_MAX || disk_tier_has_jobs(s->disk);
    uv_mutex_unlock(&e->lock);
    return goes_on;
}

/* While decoding, the next step is back sooner than a sleeping thread would wake. So is each
 * further one, while a batch gathers until `due_ns`. */
static void linger(struct engine *e, uint64_t due_ns) {
    uint64_t until_ns = min_u64(now_ns() + LINGER_NS, due_ns);
    while (!atomic_load_explicit(&e->has_mail, memory_order_relaxed) && now_ns() < until_ns)
        if (!yield_if_cheap(&e->backoff)) return;
}

static void run_pass(struct engine *e, struct scheduler *s) {
    struct err err;
    disk_tier_release(s->disk, &s->finished);
    if (s->finished.first) publish(e, s);
    if (scheduler_run_pass(s, &err) < 0) set_broken(e, &err);
    publish(e, s);
    if (dismiss_needless_draft(e, s)) publish(e, s);
}

static void serve(struct engine *e, struct scheduler *s) {
    struct job_list jobs;
    for (uint64_t taken_ns; take_inbox(e, s, &jobs, &taken_ns);) {
        for (struct job *job; (job = job_pop(&jobs));) handle(e, s, job);
        struct err err;
        if (!e->is_broken && (scheduler_retry(s, taken_ns, &err) < 0 ||
                              scheduler_restore(s, &err) < 0 || scheduler_tidy(s, &err) < 0))
            set_broken(e, &err);
        publish(e, s);
        bool is_pass_due = now_ns() >= scheduler_due_ns(s);
        if (is_pass_due) run_pass(e, s);
        if (disk_tier_save(s->disk, &s->finished)) publish(e, s); /* while the frontend samples */
        uint64_t due_ns = scheduler_due_ns(s);
        if (is_pass_due || due_ns != UINT64_MAX) linger(e, due_ns);
    }
}

static void engine_main(void *context) {
    struct engine *e = context;
    struct err err;
    struct disk_tier *disk;
    struct runner *runner = disk_tier_open(&disk, e->settings, &err) == 0
                                ? runner_open(e->settings, e->io, e->models, &err)
                                : NULL;
    if (!runner) {
        disk_tier_close(disk);
        set_broken(e, &err);
        return;
    }
    describe(e, runner);
    uv_mutex_lock(&e->lock);
    e->runner = runner;
    uv_cond_signal(&e->changed);
    uv_mutex_unlock(&e->lock);

    struct scheduler scheduler;
    scheduler_init(&scheduler, runner, &e->latest.model);
    scheduler.disk = disk;
    if (!e->settings->plan_only && load(e, &scheduler, &err) < 0) set_broken(e, &err);
    publish(e, &scheduler);
    serve(e, &scheduler);
    scheduler_close_all(&scheduler);
    runner_unload(runner); /* first, as in scheduler_unload */
    disk_tier_flush(disk);
    disk_tier_close(disk);
    scheduler_fini(&scheduler);
    uv_mutex_lock(&e->lock);
    e->runner = NULL;
    uv_mutex_unlock(&e->lock);
    runner_close(runner);
}

/* The loop's thread. */

static void destroy(struct engine *e) {
    uv_cond_destroy(&e->changed);
    uv_mutex_destroy(&e->lock);
    free(e->input);
    free(e);
}

struct engine *engine_start(const struct settings *settings, struct io_client *io,
                            const struct models *models, void (*notify)(void *context),
                            void *context, struct err *err) {
    struct engine *e = xcalloc(1, sizeof *e);
    *e = (struct engine){settings, io, models, notify, context, .runner = NULL};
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
    atomic_store_explicit(&e->has_mail, true, memory_order_relaxed);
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

void engine_describe(struct engine *e, struct work_model *model) {
    uv_mutex_lock(&e->lock);
    if (e->told.n_plans != e->latest.n_plans) e->told = e->latest;
    struct plan_input *input = e->input;
    e->input = NULL;
    uv_mutex_unlock(&e->lock);
    if (input) describe_more_ram(input, &e->told.model);
    free(input);
    *model = e->told.model;
}

void engine_state(struct engine *e, struct engine_state *state) {
    uv_mutex_lock(&e->lock);
    *state = e->state;
    if (e->runner)
        state->stats.h2d_bytes =
            atomic_load_explicit(&e->runner->transfers.copied_bytes, memory_order_relaxed);
    uv_mutex_unlock(&e->lock);
}

bool engine_failure(struct engine *e, struct err *err) {
    uv_mutex_lock(&e->lock);
    bool is_broken = e->is_broken;
    if (is_broken) *err = e->failure;
    uv_mutex_unlock(&e->lock);
    return is_broken;
}
