#include "gpuworker/serve/scheduler.h"

#include <errno.h>
#include <string.h>

#include "shared/trace/trace.h"
#include "shared/util.h"

#define DECODING_NS UINT64_C(1000000000) /* a sequence answered this lately counts as decoding */

/* A frontend tries again within a second, and each of its requests for that may wait for a pass. */
#define CLAIM_NS UINT64_C(2000000000)
enum { CLAIM_PASSES = 4 };

#define FOR_EACH_LANE(lane, s)                                                                     \
    for (__typeof__(*(s)->lanes) *(lane) = (s)->lanes; (lane) < (s)->lanes + WORK_N_ROLES; (lane)++)

#define FOR_EACH_BUDGET(kv, s)                                                                     \
    for (__typeof__(*(s)->budgets) *(kv) = (s)->budgets; (kv) < (s)->budgets + WORK_N_ROLES; (kv)++)

static void cap_spill(void *context, uint64_t host_bytes) {
    struct scheduler *s = context;
    FOR_EACH_BUDGET(kv, s) kv_budget_cap_spill(kv, host_bytes);
}

void scheduler_init(struct scheduler *s, struct runner *runner, const struct work_model *model) {
    *s = (struct scheduler){.runner = runner, .model = model};
    runner->spill = (struct runner_spill){cap_spill, s};
    for (int role = 0; role < WORK_N_ROLES; role++) {
        kv_budget_init(&s->budgets[role], runner, role);
        s->lanes[role] = (struct lane){role, .kv = &s->budgets[role % runner_n_caches(runner)]};
    }
}

void scheduler_fini(struct scheduler *s) {
    FOR_EACH_BUDGET(kv, s) kv_budget_close(kv);
}

static struct pass *pass_of(const struct lane *lane) {
    return lane->kv->runner->passes[lane->kv->role];
}

static const struct state_layout *layout_of(const struct lane *lane) {
    return &lane->kv->runner->programs[lane->kv->role].state;
}

/* Replies */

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

static int refuse_evicted(struct scheduler *s, struct job *job) {
    struct err err;
    if (job->reply.kind == WORK_FAILED) return finish(s, job);
    err_format(&err, ENOSPC, "this sequence has lost its part of the KV cache; open it again");
    return refuse(s, job, &err);
}

/* For a step whose nodes are all evaluated. */
static int answer(struct scheduler *s, struct lane *lane, struct job *job, struct err *err) {
    const struct work_step *step = &job->request.step;
    size_t row_bytes = job_row_bytes(step, s->runner->n_vocab);
    for (uint32_t first = 0; first < step->n_rows; first += WORKSPACE_LOGIT_ROWS) {
        uint32_t count = (uint32_t)min_u64(step->n_rows - first, WORKSPACE_LOGIT_ROWS);
        struct pass_rows wanted = {job->seq, job->rows + first, count, step->n_top,
                                   step->want_log_sum};
        const uint8_t *rows = pass_logits(pass_of(lane), &wanted, err);
        if (!rows) return break_down(s, job, err);
        for (uint32_t i = 0; step->n_top && i < count; i++) {
            if (((const struct work_top *)(rows + i * row_bytes))->best[0].token >= 0) continue;
            err_format(err, EDOM, "the model's logits are not numbers; its file may be damaged");
            return refuse(s, job, err);
        }
        memcpy(job->logits + first * row_bytes, rows, count * row_bytes);
    }
    job->seq->answered_ns = now_ns();
    return finish(s, job);
}

/* Requests */

static struct sequence *find_idle(struct scheduler *s, const struct job *job, uint32_t id,
                                  struct lane **lane, struct err *err) {
    uint32_t role = id / CACHE_MAX_SEQUENCES;
    struct cache *cache = role < WORK_N_ROLES ? s->budgets[role].cache : NULL;
    struct sequence *seq =
        cache ? cache_find(cache, job->owner.peer, id % CACHE_MAX_SEQUENCES) : NULL;
    if (!seq || sequence_n_unevaluated(seq)) {
        err_format(err, seq ? EBUSY : EBADF, "sequence %u %s", id,
                   seq ? "has a step under way" : "is not open");
        return NULL;
    }
    *lane = &s->lanes[role];
    return seq;
}

static void drop_evicted(struct scheduler *s) {
    FOR_EACH_LANE(lane, s) {
        struct job_list jobs = job_take_all(&lane->stepping);
        for (struct job *job; (job = job_pop(&jobs));) {
            if (job->seq->is_evicted)
                refuse_evicted(s, job);
            else
                job_push(&lane->stepping, job);
        }
    }
}

/* ENOSPC says to wait. After the budgets were cut, there may be nobody to wait for. */
static int note_outcome(struct kv_budget *kv, int result, struct err *err) {
    kv_budget_note_use(kv);
    if (result < 0 && err->code == ENOSPC && cache_n_open(kv->cache) == 1) err->code = ENOMEM;
    return result;
}

static int fit(struct kv_budget *kv, struct sequence *seq, struct err *err) {
    struct cache_limits limits = kv_budget_limits(kv);
    return note_outcome(kv, cache_fit(kv->cache, &limits, seq, err), err);
}

static void close_sequence(struct kv_budget *kv, struct sequence *seq) {
    struct cache_limits limits = kv_budget_limits(kv);
    kv_budget_note_use(kv);
    cache_close(kv->cache, &limits, seq);
}

static int find_room(struct scheduler *s, struct lane *lane, const struct job *job,
                     struct err *err) {
    struct sequence *seq = job->seq;
    struct claim *claim = &s->claim;
    if (lane->kv->role != WORK_TARGET || seq->answered_ns) return fit(lane->kv, seq, err);

    /* If no passes run, the room is held by somebody who has stalled, and waiting is of no use. */
    const struct pace_lane *last = &s->pace.lanes[WORK_TARGET];
    bool is_own = claim->peer == job->owner.peer && claim->is_background == seq->is_background;
    if (!is_own && now_ns() < min_u64(claim->until_ns, last->ended_ns + CLAIM_NS) &&
        (seq->is_background || !claim->is_background))
        return err_set(err, ENOSPC, "the KV cache is full, and an earlier request waits for room");
    int result = fit(lane->kv, seq, err);
    uint64_t lasts_ns = CLAIM_NS + CLAIM_PASSES * last->pass_ns;
    if (result < 0 && err->code == ENOSPC)
        *claim = (struct claim){job->owner.peer, now_ns() + lasts_ns, seq->is_background};
    else if (is_own)
        *claim = (struct claim){0};
    return result;
}

static int admit_step(struct scheduler *s, struct job *job, struct err *err) {
    const struct work_step *step = &job->request.step;
    struct lane *lane;
    struct sequence *seq = job->seq = find_idle(s, job, step->sequence, &lane, err);
    if (!seq) return refuse(s, job, err);
    if (seq->is_evicted) return refuse_evicted(s, job);
    struct sequence_limits limits = {s->runner->ctx_size, s->runner->n_vocab,
                                     layout_of(lane)->n_delta_layers ? KERN_DELTA_MAX_GUESSES
                                                                     : UINT32_MAX,
                                     s->runner->draft == WORK_DRAFT_MTP};
    if (sequence_check_step(seq, step, job->nodes, job->rows, &limits, err) < 0)
        return refuse(s, job, err);

    if (step->commit != WORK_NO_COMMIT && pass_commit(pass_of(lane), seq, step->commit, err) < 0)
        return break_down(s, job, err);
    sequence_add(seq, job->nodes, step->n_nodes, step->n_guesses);
    if (step->is_for_mtp && step->n_nodes) {
        seq->is_drafted = true;
        lane = &s->lanes[WORK_DRAFT];
    }
    int result = find_room(s, lane, job, err);
    drop_evicted(s);
    if (result < 0) {
        sequence_drop_unevaluated(seq);
        return s->runner->is_broken ? break_down(s, job, err) : refuse(s, job, err);
    }
    if (step->n_nodes > 0) {
        pace_note_step(&s->pace, lane->role, seq->is_background, job->arrived_ns);
        job_push(&lane->stepping, job);
    } else {
        result = answer(s, lane, job, err);
    }
    pace_note_life(&s->pace, lane->role, now_ns());
    return result;
}

static int admit_open(struct scheduler *s, struct job *job, struct err *err) {
    const struct work_request *request = &job->request;
    struct lane *lane = &s->lanes[request->open.model];
    uint32_t index;
    if (kv_budget_open(lane->kv, err) < 0) return refuse(s, job, err);
    job->owner.scope.salt = request->open.salt;
    struct cache_prompt prompt = {request->open.n_tokens, request->open.n_marks, job->tokens,
                                  job->marks};
    struct sequence *seq = cache_open(lane->kv->cache, job->owner, prompt, &index, err);
    if (!seq) return refuse(s, job, err);
    seq->is_background = request->open.is_background;
    job->reply.opened.sequence = request->open.model * CACHE_MAX_SEQUENCES + index;
    job->reply.opened.n_cached = seq->n_committed;
    pace_note_life(&s->pace, lane->role, now_ns());
    return finish(s, job);
}

static void close_all(struct kv_budget *kv, uint64_t peer) {
    for (uint32_t i = 0; kv->cache && i < CACHE_MAX_SEQUENCES; i++) {
        struct sequence *seq = cache_find(kv->cache, peer, i);
        if (seq) close_sequence(kv, seq);
    }
}

int scheduler_admit(struct scheduler *s, struct job *job, struct err *err) {
    if (job->request.kind == WORK_STEP) return admit_step(s, job, err);
    if (job->request.kind == WORK_OPEN) return admit_open(s, job, err);
    if (job->request.kind == WORK_CLOSE) {
        struct lane *lane;
        struct sequence *seq = find_idle(s, job, job->request.close.sequence, &lane, err);
        if (!seq) return refuse(s, job, err);
        close_sequence(lane->kv, seq);
    } else {
        FOR_EACH_BUDGET(kv, s) close_all(kv, job->owner.peer);
        if (s->claim.peer == job->owner.peer) s->claim = (struct claim){0};
    }
    return finish(s, job);
}

/* Passes */

static struct step_count count_steps(const struct lane *lane) {
    struct step_count count = {0};
    for (const struct job *job = lane->stepping.first; job; job = job->next)
        ++*(job->seq->is_background ? &count.n_background : &count.n_foreground);
    return count;
}

static uint64_t due_ns(const struct scheduler *s, enum work_role role) {
    struct step_count waiting[] = {count_steps(&s->lanes[WORK_TARGET]),
                                   count_steps(&s->lanes[WORK_DRAFT])};
    return pace_due_ns(&s->pace, role, waiting);
}

uint64_t scheduler_due_ns(const struct scheduler *s) {
    return min_u64(due_ns(s, WORK_TARGET), due_ns(s, WORK_DRAFT));
}

/* Whether a long pass would keep somebody waiting who is not in the middle of a prompt. */
static bool is_any_decoding(const struct lane *lane) {
    for (const struct job *job = lane->stepping.first; job; job = job->next)
        if (!job->seq->is_background && !batching_is_prompt(job)) return true;
    uint64_t now = now_ns();
    for (uint32_t i = 0; i < CACHE_MAX_SEQUENCES; i++) {
        const struct sequence *seq = cache_find(lane->kv->cache, 0, i);
        if (seq && !seq->is_background && !sequence_n_unevaluated(seq) &&
            now < seq->answered_ns + DECODING_NS)
            return true;
    }
    return false;
}

static struct pass_load load_of(const struct scheduler *s, enum work_role role) {
    if (role == WORK_TARGET) return s->runner->plan->load;
    return cost_resident_load(s->model->draft_bytes, s->model->n_draft_layers);
}

static bool takes_background(struct lane *lane, const struct pass_load *load) {
    uint32_t n_foreground = 0, n_background = 0;
    for (const struct job *job = lane->stepping.first; job; job = job->next)
        *(job->seq->is_background ? &n_background : &n_foreground) +=
            sequence_n_unevaluated(job->seq);
    if (n_foreground && n_background &&
        ++lane->n_sat_out < batching_background_turn(load, &lane->kv->runner->machine.rates,
                                                     n_foreground, n_background))
        return false;
    lane->n_sat_out = 0;
    return true;
}

static void form_batch(struct lane *lane, const struct pass_load *load, struct step_batch *c) {
    for (struct job *job = lane->stepping.first; job; job = job->next)
        if (batching_is_prompt(job))
            cache_catch_up(lane->kv->cache, job->seq,
                           (uint32_t)max_u64(job->request.step.n_keep, 1));
    uint32_t n_nodes = lane->kv->runner->workspaces[lane->kv->role].n_tokens;
    uint32_t n_prompt_nodes = is_any_decoding(lane) ? batching_chunk(load, n_nodes) : n_nodes;
    bool mixes = takes_background(lane, load);
    batching_form(c, &lane->stepping, (struct batching_rules){n_nodes, n_prompt_nodes, mixes});
}

static bool is_pass_wanted(void *context, uint64_t done, uint64_t total) {
    const struct step_batch *c = context;
    bool is_wanted = false;
    for (uint32_t i = 0; i < c->count; i++) {
        struct job *job = c->jobs[i];
        uint32_t n_nodes = job->request.step.n_nodes;
        uint64_t n_done =
            n_nodes - sequence_n_unevaluated(job->seq) + c->parts[i].n_nodes * done / total;
        atomic_store_explicit(&job->total, n_nodes, memory_order_relaxed);
        atomic_store_explicit(&job->done, n_done, memory_order_relaxed);
        is_wanted |= !atomic_load_explicit(&job->is_cancelled, memory_order_relaxed);
    }
    return is_wanted;
}

static int move_on(struct scheduler *s, struct lane *lane, struct job *job, struct err *err) {
    if (atomic_load_explicit(&job->is_cancelled, memory_order_relaxed)) {
        sequence_drop_unevaluated(job->seq);
        err_format(err, ECANCELED, "cancelled");
        return refuse(s, job, err);
    }
    if (sequence_n_unevaluated(job->seq) == 0) return answer(s, lane, job, err);
    job_push(&lane->stepping, job);
    return 0;
}

/* A prompt whose window finds no pages is evicted, and leaves the batch. */
static int begin_pass(struct scheduler *s, struct kv_budget *kv, struct step_batch *c,
                      struct err *err) {
    uint32_t n_offered = c->count;
    c->count = 0;
    for (uint32_t i = 0; i < n_offered; i++) {
        struct cache_limits limits = kv_budget_limits(kv);
        struct batch_part part = c->parts[c->count] = c->parts[i];
        struct job *job = c->jobs[c->count++] = c->jobs[i];
        int result = cache_begin_pass(kv->cache, &limits, part.seq, part.n_nodes, err);
        if (s->runner->is_broken) return -1;
        if (note_outcome(kv, result, err) == 0) continue;
        cache_evict(kv->cache, &limits, part.seq, false);
        job_fail(job, err);
        c->count--;
    }
    drop_evicted(s);
    return 0;
}

static void end_pass(const struct lane *lane, const struct step_batch *c, bool is_complete) {
    struct cache_limits limits = kv_budget_limits(lane->kv);
    for (const struct batch_part *part = c->parts; part < c->parts + c->count; part++) {
        struct sequence *seq = part->seq;
        cache_end_pass(lane->kv->cache, &limits, seq);
        if (!is_complete && layout_of(lane)->n_delta_layers && seq->n_evaluated < seq->n_certain)
            cache_evict(lane->kv->cache, &limits, seq, true);
    }
}

static int run_batch(struct scheduler *s, struct lane *lane, struct step_batch *c,
                     struct err *err) {
    struct progress progress = {is_pass_wanted, c};
    bool is_complete = pass_eval(pass_of(lane), c->parts, c->count, &progress, err) == 0;
    end_pass(lane, c, is_complete);
    if (is_complete) {
        lane->n_passes++;
        lane->n_nodes += c->n_nodes;
    } else if (err->code != ECANCELED) {
        return -1;
    }

    int result = 0;
    struct job_list jobs = job_take_all(&lane->stepping);
    for (struct job *job; (job = job_pop(&jobs));)
        result = result < 0 ? break_down(s, job, err) : move_on(s, lane, job, err);
    return result;
}

int scheduler_run_pass(struct scheduler *s, struct err *err) {
    enum work_role role = due_ns(s, WORK_TARGET) <= now_ns() ? WORK_TARGET : WORK_DRAFT;
    struct lane *lane = &s->lanes[role];
    if (lane->kv->role == WORK_TARGET && runner_rebalance(s->runner, err) < 0) return -1;
    struct step_batch c;
    struct pass_load load = load_of(s, role);
    form_batch(lane, &load, &c);
    if (begin_pass(s, lane->kv, &c, err) < 0) return -1;
    if (c.count == 0) return 0;
    enum trace_kind kind = role == WORK_TARGET ? TRACE_PASS : TRACE_DRAFT_PASS;
    uint64_t traced_ns = trace_begin(kind), start_ns = now_ns();
    int result = run_batch(s, lane, &c, err);
    uint64_t pass_ns = now_ns() - start_ns;
    trace_end(kind, traced_ns, c.n_nodes);

    for (uint32_t i = 0; i < c.count; i++) {
        struct work_reply *reply = &c.jobs[i]->reply;
        if (reply->kind != WORK_DONE) continue;
        reply->stepped.pass_ns = pass_ns;
        reply->stepped.n_pass_nodes = c.n_nodes;
        reply->stepped.n_pass_steps = c.count;
        reply->stepped.is_streamed = plan_is_streamed(s->runner->plan);
    }
    lane->pass_ns += pass_ns;
    struct pace_pass pass = {{c.n_foreground, c.count - c.n_foreground},
                             start_ns,
                             start_ns + pass_ns,
                             batching_saving(&load, &s->runner->machine.rates, &c)};
    pace_note_pass(&s->pace, role, pass, count_steps(&s->lanes[WORK_TARGET]));
    return result;
}

void scheduler_fail_all(struct scheduler *s, const struct err *err) {
    FOR_EACH_LANE(lane, s) {
        for (struct job *job; (job = job_pop(&lane->stepping));) refuse(s, job, err);
    }
}

/* Memory */

uint64_t scheduler_tidy_ns(const struct scheduler *s) {
    return min_u64(min_u64(s->budgets[WORK_TARGET].tidy_ns, s->budgets[WORK_DRAFT].tidy_ns),
                   s->runner->probe_ns);
}

/* Memory that the weights could not get back harms no request. */
static int survive(const struct scheduler *s, int result, const struct err *err) {
    if (result < 0 && s->runner->is_broken) return -1;
    if (result < 0) log_note("cannot give memory back to the weights: %s", err->text);
    return 0;
}

int scheduler_tidy(struct scheduler *s, struct err *err) {
    FOR_EACH_BUDGET(kv, s) {
        if (now_ns() >= kv->tidy_ns && survive(s, kv_budget_tidy(kv, err), err) < 0) return -1;
    }
    return now_ns() < s->runner->probe_ns ? 0 : survive(s, runner_probe(s->runner, err), err);
}

int scheduler_shed(struct scheduler *s, struct err *err) {
    FOR_EACH_BUDGET(kv, s) {
        if (survive(s, kv_budget_shed(kv, err), err) < 0) return -1;
    }
    return 0;
}

uint32_t scheduler_n_open(const struct scheduler *s, enum work_role role) {
    return s->budgets[role].cache ? cache_n_open(s->budgets[role].cache) : 0;
}

static uint32_t n_all_open(const struct scheduler *s) {
    return scheduler_n_open(s, WORK_TARGET) + scheduler_n_open(s, WORK_DRAFT);
}

int scheduler_forget(struct scheduler *s, enum work_role role, struct err *err) {
    struct kv_budget *kv = &s->budgets[role];
    kv_budget_close(kv);
    return survive(s, runner_resize_kv(s->runner, role, 0, err), err);
}

int scheduler_clear(struct scheduler *s, struct err *err) {
    if (n_all_open(s)) return err_set(err, EBUSY, "%u sequences are open", n_all_open(s));
    scheduler_fini(s);
    return 0;
}

void scheduler_stats(const struct scheduler *s, struct work_stats *stats) {
    const struct lane *target = &s->lanes[WORK_TARGET], *draft = &s->lanes[WORK_DRAFT];
    stats->n_sequences = n_all_open(s);
    stats->passes = target->n_passes;
    stats->pass_ns = target->pass_ns;
    stats->nodes = target->n_nodes;
    stats->experts = s->runner->expert_stats;
    stats->draft_passes = draft->n_passes;
    stats->draft_pass_ns = draft->pass_ns;
    stats->draft_nodes = draft->n_nodes;
    stats->kv_bytes = stats->cache_ram_bytes = stats->kv_used_tokens = stats->kv_idle_tokens = 0;
    stats->checkpoint_bytes = 0;
    FOR_EACH_BUDGET(kv, s) kv_budget_add_stats(kv, stats);
}
