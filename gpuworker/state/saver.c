#include "gpuworker/state/saver.h"

#include <stdlib.h>
#include <string.h>

#include "gpuworker/archive/task_queue.h"
#include "shared/util.h"

enum {
    /* Of the offers that wait. Beyond either, the oldest have long left the tree. */
    MOST_OFFERS = 1024,
    MOST_OFFERED_TOKENS = 4 << 20,

    /* A conversation leaves two checkpoints a turn, and the next turn needs one of the last two. Of
     * the others only the first in each stretch is saved, which is the same from turn to turn. */
    N_LAST_CHECKPOINTS = 2,
    CHECKPOINT_STRETCH = 4096,
};

/* A run's records, by falling worth: its pages from the first on, then its checkpoints from the
 * last. Each counts as used a nanosecond before the one ahead of it, so a run leaves the archive
 * from its end. As a task, it finds out which of them are there already. */
struct offer {
    struct queued_task task;
    struct archive *archive;
    struct record_run run;
    uint64_t used_ns;
    uint32_t n_pages, n_records;
    uint32_t *positions; /* of the checkpoints */
    bool *is_missing;
    TAILQ_ENTRY(offer) link;
};

struct record_write {
    struct queued_task task;
    struct archive *archive;
    struct archive_key key;
    uint64_t used_ns;
    uint8_t *data;
    size_t size_bytes;
    uint64_t n_offer; /* which it is of */
    int result;
    struct err err;
};

struct saver {
    struct archive *archive;
    struct task_queue *tasks;
    TAILQ_HEAD(offer_list, offer) offers; /* the oldest first */
    uint32_t n_offers, n_offered_tokens;

    uint64_t n_begun;
    bool is_surveying;     /* the latest that was begun is with the other thread */
    struct offer *current; /* after that */
    uint32_t next_record;
    uint64_t in_flight_bytes;
    enum log_level level;
    bool has_complained;
};

static struct archive_key key_of(const struct offer *o, uint32_t record) {
    return record < o->n_pages ? record_page_key(&o->run, record)
                               : record_checkpoint_key(&o->run, o->positions[record - o->n_pages]);
}

/* The other thread */

static void survey(struct queued_task *task) {
    struct offer *o = CONTAINER_OF(task, struct offer, task);
    record_run_hash(&o->run);
    o->is_missing = xcalloc(o->n_records, sizeof *o->is_missing);
    for (uint32_t i = 0; i < o->n_records; i++)
        o->is_missing[i] = !archive_renew(o->archive, key_of(o, i), o->used_ns - i);
}

static void free_offer(struct queued_task *task) {
    struct offer *o = CONTAINER_OF(task, struct offer, task);
    record_run_fini(&o->run);
    free(o->positions);
    free(o->is_missing);
    free(o);
}

static void write_record(struct queued_task *task) {
    struct record_write *w = CONTAINER_OF(task, struct record_write, task);
    w->result = archive_put(w->archive, w->key, w->used_ns, w->data, w->size_bytes, &w->err);
    store_host_free(w->data, w->size_bytes); /* here, since that too takes time */
    w->data = NULL;
}

static void free_write(struct queued_task *task) {
    struct record_write *w = CONTAINER_OF(task, struct record_write, task);
    store_host_free(w->data, w->size_bytes);
    free(w);
}

/* Offers */

struct saver *saver_new(struct archive *archive, enum log_level level, struct err *err) {
    struct task_queue *tasks = task_queue_new(err);
    if (!tasks) return NULL;
    struct saver *s = xcalloc(1, sizeof *s);
    *s = (struct saver){archive, .tasks = tasks, .level = level};
    TAILQ_INIT(&s->offers);
    return s;
}

static struct offer *withdraw(struct saver *s, struct offer *o) {
    TAILQ_REMOVE(&s->offers, o, link);
    s->n_offers--;
    s->n_offered_tokens -= o->run.n_tokens;
    return o;
}

static void end_current(struct saver *s) {
    if (s->current) free_offer(&s->current->task);
    s->current = NULL;
}

void saver_free(struct saver *s) {
    if (!s) return;
    task_queue_free(s->tasks);
    end_current(s);
    for (struct offer *o = TAILQ_FIRST(&s->offers), *next; o; o = next) {
        next = TAILQ_NEXT(o, link);
        free_offer(&o->task);
    }
    free(s);
}

static bool is_start_of(const struct record_run *start, const struct record_run *run) {
    return start->scope.user == run->scope.user && start->scope.salt == run->scope.salt &&
           start->n_tokens <= run->n_tokens &&
           memcmp(start->tokens, run->tokens, start->n_tokens * sizeof *run->tokens) == 0;
}

void saver_offer(struct saver *s, struct archive_key identity, const struct prefix_query *query) {
    struct offer *added = xcalloc(1, sizeof *added);
    *added = (struct offer){.task = {.run = survey, .destroy = free_offer},
                            .archive = s->archive,
                            .run = record_run_new(identity, query),
                            .used_ns = archive_now_ns()};
    s->n_offers++;
    s->n_offered_tokens += query->n_tokens;
    for (struct offer *o = TAILQ_FIRST(&s->offers), *next; o; o = next) {
        next = TAILQ_NEXT(o, link);
        if (s->n_offers > MOST_OFFERS || s->n_offered_tokens > MOST_OFFERED_TOKENS ||
            is_start_of(&o->run, &added->run))
            free_offer(&withdraw(s, o)->task);
    }
    TAILQ_INSERT_TAIL(&s->offers, added, link);
}

bool saver_has_work(const struct saver *s) {
    return s->n_offers || s->is_surveying || s->current || s->in_flight_bytes;
}

/* Saving */

/* The position of the run's last checkpoint among its first `n_tokens`, or 0. */
static uint32_t last_checkpoint(const struct state_pool *pool, const struct record_run *run,
                                uint32_t n_tokens) {
    struct prefix_query query = record_run_query(run, n_tokens);
    return prefix_match_checkpoint(pool->tree, &query).n_tokens;
}

static void choose_records(const struct state_pool *pool, struct offer *o) {
    struct prefix_query query = record_run_query(&o->run, o->run.n_tokens);
    o->n_pages = o->n_records = prefix_match(pool->tree, &query).n_tokens / KERN_PAGE_SLOTS;
    uint32_t position = last_checkpoint(pool, &o->run, o->run.n_tokens);
    for (uint32_t count = 0, earlier; position; position = earlier) {
        earlier = last_checkpoint(pool, &o->run, position - 1);
        if (count >= N_LAST_CHECKPOINTS && earlier &&
            earlier / CHECKPOINT_STRETCH == position / CHECKPOINT_STRETCH)
            continue;
        o->positions = xrealloc(o->positions, count + 1, sizeof *o->positions);
        o->positions[count++] = position;
        o->n_records++;
    }
}

static void begin_latest(struct saver *s, const struct state_pool *pool) {
    struct offer *o = withdraw(s, TAILQ_LAST(&s->offers, offer_list));
    choose_records(pool, o);
    s->n_begun++;
    s->is_surveying = true;
    task_submit(s->tasks, &o->task);
}

static void complain(struct saver *s, const struct err *err) {
    if (!s->has_complained) log_line(s->level, "some prefixes are not saved: %s", err->text);
    s->has_complained = true;
}

/* Returns whether a task had finished by `until_ns`. */
static bool collect(struct saver *s, uint64_t until_ns) {
    struct queued_task *task = task_take(s->tasks, until_ns);
    if (!task) return false;
    if (task->run == survey) {
        s->current = CONTAINER_OF(task, struct offer, task);
        s->next_record = 0;
        s->is_surveying = false;
        return true;
    }
    struct record_write *w = CONTAINER_OF(task, struct record_write, task);
    s->in_flight_bytes -= w->size_bytes;
    if (w->result > 0)
        err_format(&w->err, 0, "--cache-disk is too small for a prompt, or the disk is full");
    if (w->result != 0) complain(s, &w->err);
    if (w->result != 0 && w->n_offer == s->n_begun) end_current(s);
    free_write(task);
    return true;
}

static int read_checkpoint(const struct state_pool *pool, struct prefix_match match, uint8_t *to,
                           struct err *err) {
    for (int kind = 0; kind < STATE_N_KINDS; kind++) {
        struct page_table span = record_checkpoint_pages(&pool->layout, match.n_tokens, kind);
        for (uint32_t i = span.first; i < span.end; i++) {
            const struct page *page = kind == STATE_PAGED
                                          ? match.node->page
                                          : page_at(&match.checkpoint->tables[kind], i);
            if (page_read(pool->pages[kind], page, to, err) < 0) return -1;
            to += state_page_bytes(&pool->layout, kind);
        }
    }
    if (pool->layout.n_hidden)
        memcpy(to, match.checkpoint->hidden, pool->layout.n_hidden * sizeof(float));
    return 0;
}

/* Passes over a record that the tree no longer has. */
static int copy_record(struct saver *s, const struct state_pool *pool, uint32_t record,
                       struct err *err) {
    const struct offer *o = s->current;
    bool is_page = record < o->n_pages;
    uint32_t end = is_page ? (record + 1) * KERN_PAGE_SLOTS : o->positions[record - o->n_pages];
    struct prefix_query query = record_run_query(&o->run, end);
    struct prefix_match match =
        (is_page ? prefix_match : prefix_match_checkpoint)(pool->tree, &query);
    if (match.n_tokens < end) return 0;

    size_t size_bytes = is_page ? state_page_bytes(&pool->layout, STATE_PAGED)
                                : record_checkpoint_bytes(&pool->layout, end);
    uint8_t *data = store_host_alloc(size_bytes, err);
    if (!data || (is_page ? page_read(pool->pages[STATE_PAGED], match.node->page, data, err)
                          : read_checkpoint(pool, match, data, err)) < 0) {
        store_host_free(data, size_bytes);
        return -1;
    }
    struct record_write *w = xcalloc(1, sizeof *w);
    *w = (struct record_write){.task = {.run = write_record, .destroy = free_write},
                               .archive = s->archive,
                               .key = key_of(o, record),
                               .used_ns = o->used_ns - record,
                               .data = data,
                               .size_bytes = size_bytes,
                               .n_offer = s->n_begun};
    s->in_flight_bytes += size_bytes;
    task_submit(s->tasks, &w->task);
    return 0;
}

static void copy_next(struct saver *s, const struct state_pool *pool) {
    const struct offer *o = s->current;
    struct err err;
    while (s->next_record < o->n_records && !o->is_missing[s->next_record]) s->next_record++;
    if (s->next_record == o->n_records) {
        end_current(s);
    } else if (copy_record(s, pool, s->next_record++, &err) < 0) {
        complain(s, &err);
        end_current(s);
    }
}

bool saver_work(struct saver *s, struct state_pool *pool, uint64_t until_ns, bool may_wait) {
    prefix_tree_prune(pool->tree);
    while (saver_has_work(s) && now_ns() < until_ns) {
        if (collect(s, 0)) continue;
        if (s->current && s->in_flight_bytes < RECORDS_IN_FLIGHT_BYTES)
            copy_next(s, pool);
        else if (!s->current && !s->is_surveying && s->n_offers)
            begin_latest(s, pool);
        else if (!may_wait || !collect(s, until_ns))
            return false;
    }
    return true;
}
