#include "gpuworker/serve/disk_tier.h"

#include <errno.h>
#include <stdlib.h>

#include "gpuworker/serve/state_identity.h"
#include "gpuworker/state/restorer.h"
#include "gpuworker/state/saver.h"
#include "shared/util.h"

#define MS UINT64_C(1000000)
#define SLICE_NS (2 * MS)    /* after which the engine looks for requests again */
#define IDLE_NS (10 * MS)    /* with no pass for so long, nobody is decoding */
#define FLUSH_NS (8000 * MS) /* the launcher kills a worker that takes 10 s to exit */

/* A reply is held until its prompt is on disk, but no longer than a part of the prompt's own time,
 * within these bounds. The second is well below the time in which a sequence counts as stalled. */
#define LEAST_HOLD_NS (100 * MS)
#define MOST_HOLD_NS (1000 * MS)

enum {
    /* While passes run, saving takes at most this part of their time. A GPU reads a prompt about
     * so many times as slowly as it copies the keys and values out. */
    SAVING_DIVISOR = 16,
    OFFER_TOKENS = 1024, /* a long prompt or answer is saved in such steps */
};

struct disk_tier {
    struct archive *archive;
    struct saver *saver;
    struct restorer *restorer;
    bool saves_at_once, is_abandoned;
    struct kv_budget *kv;
    struct archive_key identity;

    struct job_list opens;
    enum { RESTORE_NONE, RESTORE_RUNNING, RESTORE_ABORTED, RESTORE_DONE } restore;
    uint64_t restore_start_ns, n_restored_tokens;

    struct job_list held;
    uint64_t held_until_ns; /* the earliest of their limits */

    uint64_t pass_ns, pass_end_ns; /* of the latest pass */
    int64_t credit_ns;             /* for saving; negative after a large copy */
    uint64_t blocked_until_ns;     /* the drive was behind */
};

static char *default_folder(void) {
    static const struct {
        const char *variable, *below;
    } roots[] = {{"NTX_CACHE", ""},
                 {"CACHE_DIRECTORY", ""}, /* systemd's */
                 {"XDG_CACHE_HOME", "/ntx"},
                 {"HOME", "/.cache/ntx"}};
    for (size_t i = 0; i < ARRAY_SIZE(roots); i++) {
        const char *root = getenv(roots[i].variable);
        if (root && *root) return xasprintf("%s%s/prefixes", root, roots[i].below);
    }
    return NULL;
}

static struct archive *open_folder(const struct settings *settings, struct err *err) {
    char *path = settings->cache_dir ? xstrdup(settings->cache_dir) : default_folder();
    struct archive *archive =
        path ? archive_open_folder(path, settings->cache_disk_bytes, err) : NULL;
    if (!path) err_format(err, ENOENT, "HOME is not set");
    if (!archive) err_prefix(err, "--cache-disk needs a folder, which --cache-dir can name");
    free(path);
    return archive;
}

int disk_tier_open(struct disk_tier **tier, const struct settings *settings, struct err *err) {
    bool is_on_disk = settings->cache_disk_bytes > 0;
    *tier = NULL;
    if (settings->plan_only || (!is_on_disk && settings->keep_fd < 0)) return 0;
    struct archive *archive =
        is_on_disk ? open_folder(settings, err)
                   : archive_open_memfd(settings->keep_fd, settings->keep_bytes, err);
    if (!archive && err->code != ENOSPC && err->code != EDQUOT) return -1;
    if (!archive) {
        log_note("going on without saved prefixes: %s", err->text);
        return 0;
    }
    struct disk_tier *t = xcalloc(1, sizeof *t);
    *t = (struct disk_tier){archive, .saves_at_once = is_on_disk};
    t->saver = saver_new(archive, is_on_disk ? LOG_NORMAL : LOG_VERBOSE, err);
    if (t->saver) t->restorer = restorer_new(archive, err);
    if (t->restorer)
        *tier = t;
    else
        disk_tier_close(t);
    return *tier ? 0 : -1;
}

void disk_tier_close(struct disk_tier *t) {
    if (!t) return;
    restorer_free(t->restorer);
    saver_free(t->saver);
    archive_close(t->archive);
    free(t);
}

int disk_tier_attach(struct disk_tier *t, struct kv_budget *target, struct err *err) {
    if (!t) return 0;
    t->kv = target;
    return state_identity(target->runner, &t->identity, err);
}

static bool is_in_use(const struct disk_tier *t) {
    return t && !t->is_abandoned && t->kv && t->kv->cache;
}

static bool is_saving(const struct disk_tier *t) {
    return is_in_use(t) && t->saves_at_once && saver_has_work(t->saver);
}

static uint64_t save_due_ns(const struct disk_tier *t) {
    if (!is_saving(t)) return UINT64_MAX;
    return t->credit_ns > 0 ? 0 : max_u64(t->pass_end_ns + IDLE_NS, t->blocked_until_ns);
}

static uint64_t release_due_ns(const struct disk_tier *t) {
    if (!t->held.first) return UINT64_MAX;
    return is_saving(t) ? t->held_until_ns : 0;
}

uint64_t disk_tier_due_ns(const struct disk_tier *t) {
    if (!t) return UINT64_MAX;
    return t->opens.first ? 0 : min_u64(save_due_ns(t), release_due_ns(t));
}

bool disk_tier_has_jobs(const struct disk_tier *t) {
    return t && (t->opens.first || t->held.first);
}

/* Debts are carried over and savings are not, so no pause is much longer than its pass's share. */
void disk_tier_note_pass(struct disk_tier *t, uint64_t pass_ns) {
    if (!t) return;
    t->pass_ns = pass_ns;
    t->pass_end_ns = now_ns();
    t->credit_ns = (t->credit_ns < 0 ? t->credit_ns : 0) + (int64_t)(pass_ns / SAVING_DIVISOR);
}

void disk_tier_stats(const struct disk_tier *t, struct work_stats *stats) {
    stats->restored_tokens = t ? t->n_restored_tokens : 0;
    stats->is_saving = is_saving(t);
}

/* Restoring */

static bool may_outlast(struct prefix_scope scope) {
    return !(scope.salt & WORK_SALT_TRANSIENT);
}

bool disk_tier_take(struct disk_tier *t, struct job *open) {
    if (!is_in_use(t) || open->request.open.model != WORK_TARGET ||
        open->request.open.n_tokens < 2 || !may_outlast(open->owner.scope))
        return false;
    job_push(&t->opens, open);
    return true;
}

/* Restoring shares the time evenly with passes, as reading the prompt would have. */
struct job *disk_tier_restore(struct disk_tier *t) {
    if (!t || !t->opens.first) return NULL;
    struct job *job = t->opens.first;
    if (t->restore == RESTORE_ABORTED) {
        t->restore = RESTORE_NONE;
        return job_pop(&t->opens);
    }
    if (t->restore == RESTORE_NONE) {
        /* The last token is evaluated again, for its logits. */
        struct prefix_query query = {job->owner.scope, job->tokens,
                                     .n_tokens = job->request.open.n_tokens - 1};
        restorer_begin(t->restorer, cache_pool(t->kv->cache), t->identity, &query);
        t->restore = RESTORE_RUNNING;
        t->restore_start_ns = now_ns();
    }
    struct cache_limits limits = kv_budget_limits(t->kv);
    uint64_t until_ns = max_u64(now_ns() + SLICE_NS, t->pass_end_ns + t->pass_ns);
    bool is_done = job->is_cancelled;
    while (!is_done && now_ns() < until_ns) is_done = restorer_step(t->restorer, &limits, until_ns);
    kv_budget_note_use(t->kv);
    if (!is_done) return NULL;
    t->restore = RESTORE_DONE;
    return job_pop(&t->opens);
}

bool disk_tier_let_go(struct disk_tier *t) {
    if (!t || (t->restore != RESTORE_RUNNING && t->restore != RESTORE_DONE)) return false;
    struct cache_limits limits = kv_budget_limits(t->kv);
    uint32_t n_tokens = restorer_end(t->restorer, &limits);
    if (n_tokens)
        log_debug("restored %u tokens in %.2f s", n_tokens,
                  (double)(now_ns() - t->restore_start_ns) * 1e-9);
    t->n_restored_tokens += n_tokens;
    t->restore = t->restore == RESTORE_RUNNING ? RESTORE_ABORTED : RESTORE_NONE;
    return true;
}

/* Saving */

/* An MTP layer keeps its state in the target's pages. */
static bool has_spoiled_pages(const struct runner *r) {
    return r->draft == WORK_DRAFT_MTP && runner_check_draft(r, &(struct err){0}) < 0;
}

/* Benchmarks and perplexity open their sequences without a prompt, and leave nothing of use. */
void disk_tier_offer(struct disk_tier *t, struct sequence *seq, bool is_closing) {
    const struct prefix_cursor *cursor = cache_cursor(seq);
    if (!is_in_use(t) || cursor->pool != cache_pool(t->kv->cache) || !cursor->n_prompt ||
        !may_outlast(cursor->scope) || has_spoiled_pages(t->kv->runner))
        return;
    uint32_t n_tokens = is_closing
                            ? seq->n_committed + (uint32_t)min_u64(seq->n_chain, seq->n_evaluated)
                            : sequence_n_stored(seq);
    bool ends_prompt = seq->n_offered < cursor->n_prompt && n_tokens >= cursor->n_prompt;
    if (n_tokens == 0 || !(is_closing || ends_prompt || n_tokens >= seq->n_offered + OFFER_TOKENS))
        return;
    seq->n_offered = n_tokens;
    saver_offer(t->saver, t->identity,
                &(struct prefix_query){cursor->scope, seq->tokens, .n_tokens = n_tokens});
}

bool disk_tier_hold(struct disk_tier *t, struct job *step) {
    const struct sequence *seq = step->seq;
    const struct prefix_cursor *cursor = cache_cursor(step->seq);
    bool ends_prompt =
        step->request.step.n_nodes && !seq->is_drafted && seq->n_offered >= cursor->n_prompt &&
        seq->n_committed + seq->n_pending - step->request.step.n_nodes < cursor->n_prompt;
    if (!is_saving(t) || !ends_prompt || cursor->n_prompt < cursor->n_resumed + OFFER_TOKENS)
        return false;
    uint64_t now = now_ns(), hold_ns = (now - seq->opened_ns) / SAVING_DIVISOR;
    uint64_t until_ns = now + min_u64(max_u64(hold_ns, LEAST_HOLD_NS), MOST_HOLD_NS);
    t->held_until_ns = t->held.first ? min_u64(t->held_until_ns, until_ns) : until_ns;
    job_push(&t->held, step);
    return true;
}

void disk_tier_release(struct disk_tier *t, struct job_list *finished) {
    for (struct job *job; t && (job = job_pop(&t->held));) job_push(finished, job);
}

/* On credit it waits for the drive, since the next chance is a whole pass away. */
static void save(struct disk_tier *t) {
    uint64_t start_ns = now_ns();
    bool is_on_credit = t->credit_ns > 0;
    uint64_t until_ns = start_ns + (is_on_credit ? (uint64_t)t->credit_ns : SLICE_NS);
    if (!saver_work(t->saver, cache_pool(t->kv->cache), until_ns, is_on_credit))
        t->blocked_until_ns = now_ns() + SLICE_NS;
    t->credit_ns = is_on_credit ? t->credit_ns - (int64_t)(now_ns() - start_ns) : 0;
}

bool disk_tier_save(struct disk_tier *t, struct job_list *finished) {
    if (!t) return false;
    bool is_due = now_ns() >= save_due_ns(t);
    if (is_due) save(t);
    if (now_ns() < release_due_ns(t)) return is_due;
    disk_tier_release(t, finished);
    return true;
}

void disk_tier_flush(struct disk_tier *t) {
    if (is_in_use(t)) saver_work(t->saver, cache_pool(t->kv->cache), now_ns() + FLUSH_NS, true);
}

struct job_list disk_tier_abandon(struct disk_tier *t) {
    if (!t) return (struct job_list){0};
    disk_tier_let_go(t);
    t->is_abandoned = true;
    disk_tier_release(t, &t->opens);
    return job_take_all(&t->opens);
}
