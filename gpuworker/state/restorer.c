#include "gpuworker/state/restorer.h"

#include <stdlib.h>
#include <string.h>

#include "gpuworker/archive/task_queue.h"
#include "gpuworker/state/room.h"
#include "shared/log.h"
#include "shared/util.h"

/* A damaged record is removed, and another search may then find an earlier checkpoint. */
enum { MOST_SEARCHES = 4 };

struct record_search {
    struct queued_task task;
    struct archive *archive;
    struct record_run run;
    bool needs_checkpoint;
    uint32_t n_pages, n_cached; /* the tree's whole pages, and the tokens that it would spare */
    uint32_t n_found;           /* the result: more tokens than that, or 0 */
};

struct record_read {
    struct queued_task task;
    struct archive *archive;
    struct archive_key key;
    size_t size_bytes;
    uint8_t *data;
    bool is_whole;
};

struct restorer {
    struct archive *archive;
    struct task_queue *tasks;

    struct state_pool *pool;
    struct record_search *search; /* once it has run */
    uint32_t n_searches;
    bool is_done;
    uint32_t n_cached, n_reached; /* tokens: at the beginning, and now */

    /* Records are numbered as their pages, and the checkpoint comes last. */
    uint32_t n_asked, n_records;
    uint64_t in_flight_bytes;
    struct page_table tables[STATE_N_KINDS];
    struct prefix_node *last; /* the last whole page that is in the tree */
};

/* The other thread */

static void search(struct queued_task *task) {
    struct record_search *s = CONTAINER_OF(task, struct record_search, task);
    record_run_hash(&s->run);
    uint32_t n_pages = s->n_pages;
    while (n_pages < s->run.n_tokens / KERN_PAGE_SLOTS &&
           archive_has(s->archive, record_page_key(&s->run, n_pages)))
        n_pages++;
    uint32_t end = n_pages * KERN_PAGE_SLOTS;
    if (s->needs_checkpoint) {
        end = (uint32_t)min_u64(end + KERN_PAGE_SLOTS - 1, s->run.n_tokens);
        while (end > s->n_cached && !archive_has(s->archive, record_checkpoint_key(&s->run, end)))
            end--;
    }
    s->n_found = end > s->n_cached ? end : 0;
}

static void free_search(struct queued_task *task) {
    struct record_search *s = CONTAINER_OF(task, struct record_search, task);
    record_run_fini(&s->run);
    free(s);
}

static void read_record(struct queued_task *task) {
    struct record_read *r = CONTAINER_OF(task, struct record_read, task);
    r->data = store_host_alloc(r->size_bytes, &(struct err){0});
    r->is_whole = r->data && archive_get(r->archive, r->key, r->data, r->size_bytes);
}

static void free_read(struct queued_task *task) {
    struct record_read *r = CONTAINER_OF(task, struct record_read, task);
    store_host_free(r->data, r->size_bytes);
    free(r);
}

/* The caller's thread */

struct restorer *restorer_new(struct archive *archive, struct err *err) {
    struct task_queue *tasks = task_queue_new(err);
    if (!tasks) return NULL;
    struct restorer *r = xcalloc(1, sizeof *r);
    *r = (struct restorer){archive, .tasks = tasks};
    return r;
}

void restorer_free(struct restorer *r) {
    if (!r) return;
    task_queue_free(r->tasks);
    free(r);
}

static void submit_search(struct restorer *r, struct record_search *s) {
    s->n_pages = prefix_n_pages(r->last);
    s->n_cached = r->n_reached;
    r->search = NULL;
    r->n_searches++;
    task_submit(r->tasks, &s->task);
}

void restorer_begin(struct restorer *r, struct state_pool *pool, struct archive_key identity,
                    const struct prefix_query *query) {
    *r = (struct restorer){r->archive, r->tasks, .pool = pool};
    prefix_tree_prune(pool->tree);
    struct prefix_match match = prefix_match(pool->tree, query);
    r->last = match.n_tokens % KERN_PAGE_SLOTS ? match.node->parent : match.node;
    struct page_table *table = &r->tables[STATE_PAGED];
    table->end = prefix_n_pages(r->last);
    table->pages = xcalloc(table->end, sizeof(struct page *));
    for (const struct prefix_node *node = r->last; node; node = node->parent)
        page_use(pool->pages[STATE_PAGED], table->pages[node->index] = node->page);

    struct record_search *s = xcalloc(1, sizeof *s);
    *s = (struct record_search){.task = {.run = search, .destroy = free_search},
                                .archive = r->archive,
                                .run = record_run_new(identity, query),
                                .needs_checkpoint = state_needs_checkpoints(&pool->layout)};
    if (s->needs_checkpoint) match = prefix_match_checkpoint(pool->tree, query);
    r->n_cached = r->n_reached = match.n_tokens;
    submit_search(r, s);
}

/* Takes frames for all that was found at once, so that weights move only once. */
static int make_room(struct restorer *r, const struct cache_limits *limits, struct err *err) {
    uint32_t n_found = r->search->n_found, n_pages = n_found / KERN_PAGE_SLOTS;
    while (prefix_n_pages(r->last) > n_pages) r->last = r->last->parent;
    r->n_asked = prefix_n_pages(r->last);
    r->n_records = n_pages + r->search->needs_checkpoint;
    r->in_flight_bytes = 0;
    for (int kind = 0; kind < STATE_N_KINDS; kind++) {
        struct pages *pages = r->pool->pages[kind];
        struct page_table span = record_checkpoint_pages(&r->pool->layout, n_found, kind);
        pages_leave_end(pages, &r->tables[kind], kind == STATE_PAGED ? r->n_asked : 0);
        if (kind != STATE_PAGED) r->tables[kind].first = r->tables[kind].end = span.first;
        if (pages_extend(pages, &limits->kinds[kind], &r->tables[kind], span.end, err) < 0)
            return -1;
    }
    return 0;
}

static void ask_for_more(struct restorer *r) {
    const struct record_search *s = r->search;
    for (; r->n_asked < r->n_records && r->in_flight_bytes < RECORDS_IN_FLIGHT_BYTES;
         r->n_asked++) {
        bool is_page = r->n_asked < s->n_found / KERN_PAGE_SLOTS;
        struct record_read *read = xcalloc(1, sizeof *read);
        *read = (struct record_read){
            .task = {.run = read_record, .destroy = free_read},
            .archive = r->archive,
            .key = is_page ? record_page_key(&s->run, r->n_asked)
                           : record_checkpoint_key(&s->run, s->n_found),
            .size_bytes = is_page ? state_page_bytes(&r->pool->layout, STATE_PAGED)
                                  : record_checkpoint_bytes(&r->pool->layout, s->n_found)};
        r->in_flight_bytes += read->size_bytes;
        task_submit(r->tasks, &read->task);
    }
}

/* A node for the page after the last whole one. */
static struct prefix_node *begin_node(struct restorer *r, uint32_t n_tokens) {
    const struct record_run *run = &r->search->run;
    uint32_t index = prefix_n_pages(r->last);
    struct prefix_node *node =
        prefix_begin(r->pool->tree, run->scope, r->last, page_at(&r->tables[STATE_PAGED], index));
    prefix_grow(node, run->tokens + (size_t)index * KERN_PAGE_SLOTS, n_tokens);
    return node;
}

static int enter_page(struct restorer *r, const uint8_t *data, struct err *err) {
    struct pages *pages = r->pool->pages[STATE_PAGED];
    struct page **own = &r->tables[STATE_PAGED].pages[prefix_n_pages(r->last)];
    if (page_write(pages, *own, data, err) < 0) return -1;
    r->last = prefix_finish(r->pool->tree, begin_node(r, KERN_PAGE_SLOTS));
    page_use(pages, r->last->page); /* a sequence's, if one has computed the same meanwhile */
    page_leave(pages, *own);
    *own = r->last->page;
    if (!r->search->needs_checkpoint) r->n_reached = prefix_n_pages(r->last) * KERN_PAGE_SLOTS;
    return 0;
}

static int enter_checkpoint(struct restorer *r, const uint8_t *data, struct err *err) {
    const struct state_layout *layout = &r->pool->layout;
    struct checkpoint checkpoint = {.position = r->search->n_found};
    for (int kind = 0; kind < STATE_N_KINDS; kind++) {
        struct page_table span = record_checkpoint_pages(layout, checkpoint.position, kind);
        for (uint32_t i = span.first; i < span.end; i++, data += state_page_bytes(layout, kind))
            if (page_write(r->pool->pages[kind], page_at(&r->tables[kind], i), data, err) < 0)
                return -1;
    }
    for (int kind = STATE_WINDOWED; kind <= STATE_RECURRENT; kind++)
        checkpoint.tables[kind] =
            page_table_slice(&r->tables[kind], r->tables[kind].first, r->tables[kind].end);
    if (layout->n_hidden)
        checkpoint.hidden = memcpy(xcalloc(layout->n_hidden, sizeof(float)), data,
                                   layout->n_hidden * sizeof(float));

    uint32_t n_in_tail = checkpoint.position % KERN_PAGE_SLOTS;
    struct prefix_node *tail = n_in_tail ? begin_node(r, n_in_tail) : NULL;
    prefix_add_checkpoint(r->pool->tree, tail ? tail : r->last, checkpoint);
    if (tail) prefix_finish(r->pool->tree, tail);
    r->n_reached = checkpoint.position;
    return 0;
}

static int take_read(struct restorer *r, const struct record_read *read, struct err *err) {
    r->in_flight_bytes -= read->size_bytes;
    if (!read->is_whole) {
        log_debug("a saved prefix has a damaged or missing part");
        task_abandon_all(r->tasks);
        r->is_done = r->n_searches == MOST_SEARCHES;
        if (!r->is_done) submit_search(r, r->search);
        return 0;
    }
    bool is_page = prefix_n_pages(r->last) < r->search->n_found / KERN_PAGE_SLOTS;
    int result = (is_page ? enter_page : enter_checkpoint)(r, read->data, err);
    r->is_done = r->n_reached == r->search->n_found;
    return result;
}

static int take(struct restorer *r, struct queued_task *task, const struct cache_limits *limits,
                struct err *err) {
    if (task->run == search) {
        r->search = CONTAINER_OF(task, struct record_search, task);
        r->is_done = r->search->n_found == 0;
        return r->is_done ? 0 : make_room(r, limits, err);
    }
    int result = take_read(r, CONTAINER_OF(task, struct record_read, task), err);
    free_read(task);
    return result;
}

bool restorer_step(struct restorer *r, const struct cache_limits *limits, uint64_t until_ns) {
    struct queued_task *task = task_take(r->tasks, until_ns);
    struct err err;
    if (task && take(r, task, limits, &err) < 0) {
        log_debug("cannot restore a prefix: %s", err.text);
        r->is_done = true;
    }
    if (!r->is_done && r->search) ask_for_more(r);
    return r->is_done;
}

uint32_t restorer_end(struct restorer *r, const struct cache_limits *limits) {
    task_abandon_all(r->tasks);
    if (r->search) free_search(&r->search->task);
    room_leave(r->pool, limits, r->tables);
    for (int kind = 0; kind < STATE_N_KINDS; kind++) free(r->tables[kind].pages);
    return r->n_reached - r->n_cached;
}
