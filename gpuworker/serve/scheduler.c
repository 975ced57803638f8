#include "gpuworker/serve/scheduler.h"

#include <errno.h>
#include <string.h>

#include "gpuworker/serve/eviction.h"
#include "gpuworker/serve/placement.h"
#include "shared/trace/trace.h"
#include "shared/util.h"

#define DECODING_NS UINT64_C(1000000000) /* a sequence answered this lately counts as decoding */

/* A close wakes those who wait at once. This is for what has no event: a sequence that stalls or
 * shrinks, a cancellation, and VRAM that another program frees. */
#define RETRY_NS UINT64_C(50000000)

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

static int refuse_cancelled(struct scheduler *s, struct job *job) {
    struct err err;
    if (job->seq) sequence_drop_unevaluated(job->seq);
    err_format(&err, ECANCELED, "cancelled");
    return refuse(s, job, &err);
}

static int refuse_evicted(struct scheduler *s, struct job *job) {
    struct err err;
    err_format(&err, ESTALE, "this sequence has given its room to another; open it again");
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
    job->seq->answered_ns = job->seq->active_ns = now_ns();
    return disk_tier_hold(s->disk, job) ? 0 : finish(s, job);
}

/* Sequences */

static uint32_t sequence_id(const struct scheduler *s, enum work_role role, uint32_t index) {
    return (s->n_evictions[role][index] * WORK_N_ROLES + role) * CACHE_MAX_SEQUENCES + index;
}

static enum work_role role_of(uint32_t id) {
    return id / CACHE_MAX_SEQUENCES % WORK_N_ROLES;
}

static bool is_evicted(const struct scheduler *s, uint32_t id) {
    uint32_t index = id % CACHE_MAX_SEQUENCES;
    return s->n_evictions[role_of(id)][index] && id != sequence_id(s, role_of(id), index);
}

static struct sequence *find_idle(struct scheduler *s, const struct job *job, uint32_t id,
                                  struct err *err) {
    uint32_t index = id % CACHE_MAX_SEQUENCES;
    struct cache *cache = s->budgets[role_of(id)].cache;
    struct sequence *seq = cache && id == sequence_id(s, role_of(id), index)
                               ? cache_find(cache, job->owner.peer, index)
                               : NULL;
    if (seq && !sequence_n_unevaluated(seq)) return seq;
    err_format(err, seq ? EBUSY : EBADF, "sequence %u %s", id,
               seq ? "has a step under way" : "is not open");
    return NULL;
}

static void close_sequence(struct scheduler *s, struct kv_budget *kv, struct sequence *seq) {
    struct cache_limits limits = kv_budget_limits(kv);
    kv_budget_note_use(kv);
    disk_tier_offer(s->disk, seq, true);
    cache_close(kv->cache, &limits, seq);
    s->retry_ns = 0;
}

/* A step of its that waits for room is refused at the next retry. */
static void evict(struct scheduler *s, struct kv_budget *kv, uint32_t index) {
    struct sequence *seq = cache_find(kv->cache, 0, index);
    FOR_EACH_LANE(lane, s) {
        struct job *job = lane->stepping.first;
        while (job && job->seq != seq) job = job->next;
        if (!job) continue;
        job_remove(&lane->stepping, job);
        (job->is_cancelled ? refuse_cancelled : refuse_evicted)(s, job);
    }
    close_sequence(s, kv, seq);
    s->n_evictions[kv->role][index]++;
}

/* Room */

static struct lane *lane_of(struct scheduler *s, const struct job *job) {
    const struct work_request *request = &job->request;
    if (request->kind == WORK_OPEN) return &s->lanes[request->open.model];
    return &s->lanes[job->seq->is_drafted && request->step.n_nodes
                         ? WORK_DRAFT
                         : role_of(request->step.sequence)];
}

static bool is_optional(const struct lane *lane, const struct job *job) {
    return lane->role == WORK_DRAFT || (job->seq && job->request.step.n_guesses);
}

static bool lacks_room(const struct scheduler *s, const struct err *why) {
    return !s->runner->is_broken && (why->code == ENOSPC || why->code == EMFILE);
}

int scheduler_dismiss_draft(struct scheduler *s, struct err *err) {
    struct kv_budget *kv = &s->budgets[WORK_DRAFT];
    for (uint32_t i = 0; kv->cache && i < CACHE_MAX_SEQUENCES; i++)
        if (cache_find(kv->cache, 0, i)) evict(s, kv, i);
    if (scheduler_forget(s, WORK_DRAFT, err) < 0) return -1;
    return runner_place_draft(s->runner, false, err);
}

/* Any one sequence must fit alone, and the context was chosen as if there were no optional draft.
 */
static bool evict_draft_for(struct scheduler *s, const struct lane *lane, const struct job *job) {
    struct err ignored; /* the job then fails for lack of room */
    return runner_has_optional_draft(s->runner) && job->seq && !is_optional(lane, job) &&
           !eviction_do_others_hold_pages(lane->kv->cache, job->seq) &&
           scheduler_dismiss_draft(s, &ignored) == 0;
}

/* After a failure. Returns whether somebody has made way. */
static bool evict_for(struct scheduler *s, struct lane *lane, const struct job *job,
                      const struct err *why) {
    struct eviction_need need = {job->seq, job->rank, is_optional(lane, job), s->heard_ns};
    if (!lacks_room(s, why)) return false;
    if (!need.is_optional && disk_tier_let_go(s->disk)) return true;
    int victim = eviction_choose(s->budgets, lane->kv->role, &need);
    if (victim >= 0) evict(s, lane->kv, (uint32_t)victim);
    return victim >= 0 || evict_draft_for(s, lane, job);
}

static int enqueue(struct scheduler *s, struct job *job) {
    struct job **link = &s->waiting.first;
    job->is_waiting = true;
    if (!*link || !rank_is_above(job->rank, s->waiting.last->rank)) {
        job_push(&s->waiting, job);
        return 0;
    }
    while (!rank_is_above(job->rank, (*link)->rank)) link = &(*link)->next;
    job->next = *link;
    *link = job;
    return 0;
}

static int wait_or_refuse(struct scheduler *s, struct lane *lane, struct job *job,
                          struct err *err) {
    if (lacks_room(s, err) && job->seq && !eviction_do_others_hold_pages(lane->kv->cache, job->seq))
        err->code = ENOMEM; /* a budget was cut, and waiting would not help */
    if (lacks_room(s, err) && !is_optional(lane, job)) return enqueue(s, job);
    if (job->seq) sequence_drop_unevaluated(job->seq);
    return s->runner->is_broken ? break_down(s, job, err) : refuse(s, job, err);
}

static int open_sequence(struct scheduler *s, struct kv_budget *kv, struct job *job,
                         struct err *err) {
    struct cache_prompt prompt = {job->request.open.n_tokens, job->request.open.n_marks,
                                  job->tokens, job->marks};
    uint32_t index;
    struct sequence *seq = cache_open(kv->cache, job->owner, prompt, &index, err);
    if (!seq) return -1;
    seq->rank = job->rank;
    seq->opened_ns = seq->active_ns = now_ns();
    job->reply.opened.sequence = sequence_id(s, kv->role, index);
    job->reply.opened.n_cached = seq->n_committed;
    job->reply.opened.ticket = job->rank.ticket;
    return 0;
}

static int fit(struct kv_budget *kv, struct sequence *seq, struct err *err) {
    struct cache_limits limits = kv_budget_limits(kv);
    int result = cache_fit(kv->cache, &limits, seq, err);
    kv_budget_note_use(kv);
    return result;
}

/* Nobody starts while one of a higher rank waits: it would only be evicted again. */
static bool is_behind_another(const struct scheduler *s, const struct job *job) {
    if (!s->waiting.first || !rank_is_above(s->waiting.first->rank, job->rank)) return false;
    return !job->seq || (!job->seq->answered_ns && job->request.step.n_nodes);
}

/* For an open, or a step whose nodes have been added. */
static int start(struct scheduler *s, struct job *job, struct err *err) {
    struct lane *lane = lane_of(s, job);
    if (is_behind_another(s, job) && !is_optional(lane, job)) return enqueue(s, job);
    while ((job->seq ? fit(lane->kv, job->seq, err) : open_sequence(s, lane->kv, job, err)) < 0)
        if (!evict_for(s, lane, job, err)) return wait_or_refuse(s, lane, job, err);

    int result = 0;
    atomic_store_explicit(&job->is_waiting, false, memory_order_relaxed);
    if (!job->seq) {
        finish(s, job);
    } else if (job->request.step.n_nodes == 0) {
        result = answer(s, lane, job, err);
    } else {
        pace_note_step(&s->pace, lane->role, job->rank.is_background, job->arrived_ns);
        job_push(&lane->stepping, job);
    }
    pace_note_life(&s->pace, lane->role, now_ns());
    return result;
}

uint64_t scheduler_retry_ns(const struct scheduler *s) {
    return s->waiting.first ? s->retry_ns : UINT64_MAX;
}

int scheduler_retry(struct scheduler *s, uint64_t heard_ns, struct err *err) {
    s->heard_ns = heard_ns;
    if (heard_ns < scheduler_retry_ns(s)) return 0;
    int result = 0;
    struct job_list jobs = job_take_all(&s->waiting);
    for (struct job *job; (job = job_pop(&jobs));) {
        if (job->seq) job->reply.stepped.wait_ns = sub_or_zero(heard_ns, job->arrived_ns);
        if (result < 0)
            refuse(s, job, err);
        else if (job->seq && is_evicted(s, job->request.step.sequence))
            refuse_evicted(s, job);
        else if (job->is_cancelled)
            refuse_cancelled(s, job);
        else
            result = start(s, job, err);
    }
    s->retry_ns = now_ns() + RETRY_NS;
    return result;
}

/* Requests */

static int admit_step(struct scheduler *s, struct job *job, struct err *err) {
    const struct work_step *step = &job->request.step;
    if (is_evicted(s, step->sequence)) return refuse_evicted(s, job);
    struct sequence *seq = job->seq = find_idle(s, job, step->sequence, err);
    if (!seq) return refuse(s, job, err);
    const struct lane *lane = &s->lanes[role_of(step->sequence)];
    struct sequence_limits limits = {s->runner->ctx_size, s->runner->n_vocab,
                                     state_is_recurrent(layout_of(lane)) ? KERN_DELTA_MAX_GUESSES
                                                                         : UINT32_MAX,
                                     s->runner->draft == WORK_DRAFT_MTP};
    if (sequence_check_step(seq, step, job->nodes, job->rows, &limits, err) < 0)
        return refuse(s, job, err);

    if (step->commit != WORK_NO_COMMIT && pass_commit(pass_of(lane), seq, step->commit, err) < 0)
        return break_down(s, job, err);
    sequence_add(seq, job->nodes, step->n_nodes, step->n_guesses);
    seq->is_drafted |= step->is_for_mtp && step->n_nodes;
    job->rank = seq->rank;
    return start(s, job, err);
}

static int admit_open(struct scheduler *s, struct job *job, struct err *err) {
    const struct work_request *request = &job->request;
    if (kv_budget_open(lane_of(s, job)->kv, err) < 0) return refuse(s, job, err);
    job->owner.scope.salt = request->open.salt;
    job->rank = (struct rank){request->open.is_background,
                              request->open.ticket ? request->open.ticket : ++s->n_tickets};
    return disk_tier_take(s->disk, job) ? 0 : start(s, job, err);
}

int scheduler_restore(struct scheduler *s, struct err *err) {
    for (struct job *job; (job = disk_tier_restore(s->disk));) {
        int result = job->is_cancelled ? refuse_cancelled(s, job) : start(s, job, err);
        disk_tier_let_go(s->disk);
        if (result < 0) return -1;
    }
    return s->runner->is_broken ? err_set(err, EIO, "the weights could not be put back in place")
                                : 0;
}

static int admit_close(struct scheduler *s, struct job *job, struct err *err) {
    uint32_t id = job->request.close.sequence;
    if (is_evicted(s, id)) return finish(s, job);
    struct sequence *seq = find_idle(s, job, id, err);
    if (!seq) return refuse(s, job, err);
    close_sequence(s, &s->budgets[role_of(id)], seq);
    return finish(s, job);
}

static void close_all(struct scheduler *s, struct kv_budget *kv, uint64_t peer) {
    for (uint32_t i = 0; kv->cache && i < CACHE_MAX_SEQUENCES; i++) {
        struct sequence *seq = cache_find(kv->cache, peer, i);
        if (seq) close_sequence(s, kv, seq);
    }
}

void scheduler_close_all(struct scheduler *s) {
    FOR_EACH_BUDGET(kv, s) close_all(s, kv, 0);
}

int scheduler_admit(struct scheduler *s, struct job *job, struct err *err) {
    s->heard_ns = job->arrived_ns;
    if (job->request.kind == WORK_STEP) return admit_step(s, job, err);
    if (job->request.kind == WORK_OPEN) return admit_open(s, job, err);
    if (job->request.kind == WORK_CLOSE) return admit_close(s, job, err);
    FOR_EACH_BUDGET(kv, s) close_all(s, kv, job->owner.peer);
    return finish(s, job);
}

/* Passes */

static struct step_count count_steps(const struct lane *lane) {
    struct step_count count = {0};
    for (const struct job *job = lane->stepping.first; job; job = job->next)
        ++*(job->rank.is_background ? &count.n_background : &count.n_foreground);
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
        if (!job->rank.is_background && !batching_is_prompt(job)) return true;
    uint64_t now = now_ns();
    for (uint32_t i = 0; i < CACHE_MAX_SEQUENCES; i++) {
        const struct sequence *seq = cache_find(lane->kv->cache, 0, i);
        if (seq && !seq->rank.is_background && !sequence_n_unevaluated(seq) &&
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
        *(job->rank.is_background ? &n_background : &n_foreground) +=
            sequence_n_unevaluated(job->seq);
    if (n_foreground && n_background &&
        ++lane->n_sat_out < batching_background_turn(load, &lane->kv->runner->machine.rates,
                                                     n_foreground, n_background))
        return false;
    lane->n_sat_out = 0;
    return true;
}

static int catch_up(struct lane *lane, struct err *err) {
    for (struct job *job = lane->stepping.first; job; job = job->next) {
        uint32_t n_last = (uint32_t)max_u64(job->request.step.n_keep, 1);
        if (batching_is_prompt(job) && cache_catch_up(job->seq, n_last, err) < 0) return -1;
    }
    return 0;
}

static const struct workspaces *workspaces_of(const struct lane *lane) {
    return &lane->kv->runner->workspaces[lane->kv->role];
}

static void form_batch(struct lane *lane, const struct pass_load *load, struct step_batch *c) {
    struct batching_queue queue = batching_survey(&lane->stepping);
    uint32_t n_usual =
        lane->n_most_nodes ? lane->n_most_nodes : workspaces_of(lane)->usual.n_tokens;
    bool is_decoding = is_any_decoding(lane);
    uint32_t n_chunk = is_decoding ? batching_chunk(load, n_usual) : n_usual;

    struct batching_rules rules = {n_usual, n_chunk, takes_background(lane, load)};
    queue.prompts.must_yield |= is_decoding;
    if (lane->role == WORK_TARGET && !lane->n_most_nodes && n_chunk == n_usual &&
        queue.n_other_nodes <= n_usual)
        rules.n_nodes = rules.n_prompt_nodes =
            placement_pass_tokens(lane->kv->runner, queue.prompts);
    if (queue.n_steps == 1 && queue.prompts.n_tokens)
        rules.n_nodes = batch_cut(queue.prompts.n_tokens, rules.n_nodes, n_usual);
    batching_form(c, &lane->stepping, rules);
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
    if (job->is_cancelled) return refuse_cancelled(s, job);
    if (sequence_n_unevaluated(job->seq) == 0) return answer(s, lane, job, err);
    job_push(&lane->stepping, job);
    return 0;
}

static void end_pass(struct scheduler *s, const struct lane *lane, const struct step_batch *c,
                     bool is_torn) {
    struct cache_limits limits = kv_budget_limits(lane->kv);
    for (uint32_t i = 0; i < c->count; i++) {
        struct sequence *seq = c->parts[i].seq;
        cache_end_pass(lane->kv->cache, &limits, seq);
        disk_tier_offer(s->disk, seq, false);
        seq->is_torn = is_torn && seq->n_evaluated < seq->n_certain;
        if (seq->is_torn)
            evict(s, lane->kv, c->jobs[i]->request.step.sequence % CACHE_MAX_SEQUENCES);
    }
}

/* Empties a batch of which the first `n_begun` steps have begun their pass. */
static void call_off(struct scheduler *s, const struct lane *lane, struct step_batch *c,
                     uint32_t n_begun) {
    c->count = n_begun;
    end_pass(s, lane, c, false);
    c->count = 0;
}

/* A long prompt gets its window's pages and its workspace only now. If memory is short, the batch
 * is emptied. The next one is smaller, or is formed once somebody has made way or the prompt waits.
 */
static int begin_pass(struct scheduler *s, struct lane *lane, struct step_batch *c,
                      struct err *err) {
    const struct workspaces *sizes = workspaces_of(lane);
    bool is_large = c->n_nodes > sizes->usual.n_tokens;
    for (uint32_t i = 0; i < c->count; i++) {
        struct cache_limits limits = kv_budget_limits(lane->kv);
        struct job *job = c->jobs[i];
        int result = cache_begin_pass(lane->kv->cache, &limits, job->seq, c->parts[i].n_nodes, err);
        kv_budget_note_use(lane->kv);
        if (s->runner->is_broken) return -1;
        if (result == 0) continue;
        call_off(s, lane, c, i);
        if (is_large) lane->n_most_nodes = sizes->usual.n_tokens;
        if (is_large || evict_for(s, lane, job, err)) return 0;
        job_remove(&lane->stepping, job);
        s->retry_ns = now_ns() + RETRY_NS;
        return wait_or_refuse(s, lane, job, err);
    }

    /* The MTP layer's passes come between those of a prompt, and so give nothing back. */
    if (lane->role == WORK_DRAFT && c->n_nodes <= sizes->least.n_tokens) return 0;
    if (placement_fit_workspace(s->runner, c->n_nodes, err) < 0) return -1;
    if (c->n_nodes <= s->runner->n_workspace_tokens) return 0;
    lane->n_most_nodes = is_large ? sizes->usual.n_tokens : sizes->least.n_tokens;
    call_off(s, lane, c, c->count);
    return 0;
}

static int run_batch(struct scheduler *s, struct lane *lane, struct step_batch *c,
                     struct err *err) {
    struct progress progress = {is_pass_wanted, c};
    bool is_complete = pass_eval(pass_of(lane), c->parts, c->count, &progress, err) == 0;
    bool is_cancelled = !is_complete && err->code == ECANCELED;
    end_pass(s, lane, c, is_cancelled && state_is_recurrent(layout_of(lane)));
    if (!is_complete && !is_cancelled) return -1;
    if (is_complete) {
        lane->n_passes++;
        lane->n_nodes += c->n_nodes;
    }

    int result = 0;
    struct job_list jobs = job_take_all(&lane->stepping);
    for (struct job *job; (job = job_pop(&jobs));)
        result = result < 0 ? break_down(s, job, err) : move_on(s, lane, job, err);
    if (!lane->stepping.first) lane->n_most_nodes = 0;
    return result;
}

int scheduler_run_pass(struct scheduler *s, struct err *err) {
    enum work_role role = due_ns(s, WORK_TARGET) <= now_ns() ? WORK_TARGET : WORK_DRAFT;
    struct lane *lane = &s->lanes[role];
    if (lane->kv->role == WORK_TARGET && placement_rebalance(s->runner, err) < 0) return -1;
    if (catch_up(lane, err) < 0) return -1;
    struct step_batch c;
    struct pass_load load = load_of(s, role);
    form_batch(lane, &load, &c);
    if (begin_pass(s, lane, &c, err) < 0) return -1;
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
    disk_tier_note_pass(s->disk, pass_ns);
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
    for (struct job *job; (job = job_pop(&s->waiting));) refuse(s, job, err);
    struct job_list jobs = disk_tier_abandon(s->disk);
    for (struct job *job; (job = job_pop(&jobs));) refuse(s, job, err);
}

/* Memory */

static bool is_workspace_idle(const struct scheduler *s) {
    return s->runner->n_borrowing_tokens && !s->lanes[WORK_TARGET].stepping.first;
}

uint64_t scheduler_tidy_ns(const struct scheduler *s) {
    if (is_workspace_idle(s)) return 0;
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
    if (is_workspace_idle(s) && placement_fit_workspace(s->runner, 0, err) < 0) return -1;
    FOR_EACH_BUDGET(kv, s) {
        if (now_ns() >= kv->tidy_ns && survive(s, kv_budget_tidy(kv, err), err) < 0) return -1;
    }
    return now_ns() < s->runner->probe_ns ? 0 : survive(s, placement_probe(s->runner, err), err);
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
    return survive(s, placement_resize_kv(s->runner, role, 0, err), err);
}

int scheduler_unload(struct scheduler *s, struct err *err) {
    if (n_all_open(s) || s->waiting.first || disk_tier_has_jobs(s->disk))
        return err_set(err, EBUSY, "%u sequences are open", n_all_open(s));
    runner_unload(s->runner); /* first, so that prefixes which stay in RAM can have the weights' */
    disk_tier_flush(s->disk);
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
    disk_tier_stats(s->disk, stats);
}
