#include "gpuworker/state/pages.h"

#include <assert.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "shared/util.h"

TAILQ_HEAD(page_list, page);

struct pages {
    struct store *store;
    struct page **frames; /* the page in each of the store's, or NULL */
    uint32_t first_free;  /* none below it is */
    struct page_counts count;
    struct page_list idle, spilled, lost; /* those without a user, the longest idle first */
    uint64_t n_renewals;
    uint32_t n_most_saved;
};

struct pages *pages_new(struct store *store) {
    struct pages *p = xcalloc(1, sizeof *p);
    p->store = store;
    p->n_most_saved = UINT32_MAX;
    TAILQ_INIT(&p->idle);
    TAILQ_INIT(&p->spilled);
    TAILQ_INIT(&p->lost);
    return p;
}

void pages_free(struct pages *p) {
    if (!p) return;
    assert(p->count.n_used + p->count.n_idle + p->count.n_saved == 0);
    free(p->frames);
    free(p);
}

struct page_counts pages_count(const struct pages *p) {
    return p->count;
}

static uint32_t n_placed(const struct pages *p) {
    return p->count.n_used + p->count.n_idle;
}

static struct page_list *list_of(struct pages *p, const struct page *page) {
    return page->saved ? &p->spilled : page_is_placed(page) ? &p->idle : &p->lost;
}

/* A page is counted and listed by where it is and whether it has a user. So whatever changes either
 * comes between `withdraw` and `enter`. */
static void withdraw(struct pages *p, struct page *page) {
    if (!page->n_users) TAILQ_REMOVE(list_of(p, page), page, link);
    if (page_is_lost(page)) return;
    --*(page->saved ? &p->count.n_saved : page->n_users ? &p->count.n_used : &p->count.n_idle);
}

static void enter(struct pages *p, struct page *page) {
    if (!page->n_users) TAILQ_INSERT_TAIL(list_of(p, page), page, link);
    if (page_is_lost(page)) return;
    ++*(page->saved ? &p->count.n_saved : page->n_users ? &p->count.n_used : &p->count.n_idle);
}

static void set_frame(struct pages *p, struct page *page, uint32_t frame) {
    if (page_is_placed(page)) {
        p->frames[page->frame] = NULL;
        p->first_free = (uint32_t)min_u64(p->first_free, page->frame);
    }
    page->frame = frame;
    if (page_is_placed(page)) p->frames[frame] = page;
}

/* Gives up the page's old place for one of these two, or for neither. */
static void relocate(struct pages *p, struct page *page, uint32_t frame, void *saved) {
    withdraw(p, page);
    if (page->saved) store_discard(p->store, page->saved);
    page->saved = saved;
    set_frame(p, page, frame);
    enter(p, page);
}

static void lose(struct pages *p, struct page *page) {
    relocate(p, page, PAGE_NO_FRAME, NULL);
}

/* Holders */

struct page *page_new(void) {
    struct page *page = xcalloc(1, sizeof *page);
    *page = (struct page){.n_users = 1, .frame = PAGE_NO_FRAME};
    return page;
}

static void free_if_unheld(struct pages *p, struct page *page) {
    if (page->n_users || page->n_keepers) return;
    lose(p, page);
    withdraw(p, page);
    free(page);
}

static void set_users(struct pages *p, struct page *page, uint32_t n_users) {
    withdraw(p, page);
    page->n_users = n_users;
    enter(p, page);
}

void page_use(struct pages *p, struct page *page) {
    assert(!page_is_lost(page));
    set_users(p, page, page->n_users + 1);
}

void page_leave(struct pages *p, struct page *page) {
    set_users(p, page, page->n_users - 1);
    free_if_unheld(p, page);
}

void page_keep(struct page *page) {
    page->n_keepers++;
}

void page_forget(struct pages *p, struct page *page) {
    page->n_keepers--;
    free_if_unheld(p, page);
}

struct page *pages_first_lost(const struct pages *p) {
    return TAILQ_FIRST(&p->lost);
}

/* Tables */

struct page_table page_table_slice(const struct page_table *table, uint32_t first, uint32_t end) {
    struct page_table slice = {first, end, NULL};
    if (end > first) slice.pages = xcalloc(end - first, sizeof(struct page *));
    for (uint32_t i = first; i < end; i++) slice.pages[i - first] = page_at(table, i);
    return slice;
}

void pages_renew(struct pages *p, const struct page_table *table) {
    p->n_renewals++;
    for (uint32_t i = table->first; i < table->end; i++)
        page_at(table, i)->renewed_at = p->n_renewals;
}

void pages_leave_start(struct pages *p, struct page_table *table, uint32_t first) {
    if (first <= table->first) return;
    for (uint32_t i = table->first; i < first; i++) page_leave(p, page_at(table, i));
    memmove(table->pages, table->pages + (first - table->first),
            (table->end - first) * sizeof(struct page *));
    table->first = first;
}

void pages_leave_end(struct pages *p, struct page_table *table, uint32_t end) {
    while (table->end > max_u64(end, table->first)) page_leave(p, page_at(table, --table->end));
}

/* Finding frames */

static bool may_lose(const struct pages *p, const struct page *page, uint32_t n_recent) {
    return p->n_renewals - page->renewed_at >= n_recent;
}

/* Returns whether fewer than `n_saved` are left. */
static bool thin_out_spilled(struct pages *p, uint64_t n_saved, uint32_t n_recent) {
    while (p->count.n_saved >= n_saved) {
        struct page *oldest = TAILQ_FIRST(&p->spilled);
        if (!oldest || !may_lose(p, oldest, n_recent)) return false;
        lose(p, oldest);
    }
    return true;
}

void pages_cap_spill(struct pages *p, uint32_t n_most) {
    p->n_most_saved = n_most;
    thin_out_spilled(p, n_most + UINT64_C(1), 0);
}

/* Frees the frame of the longest idle page. Returns false if there is none, or it has to stay. */
static bool evict(struct pages *p, uint32_t n_saved, uint32_t n_recent) {
    struct page *page = TAILQ_FIRST(&p->idle);
    if (!page) return false;
    struct err ignored; /* what cannot be saved can be computed again */
    void *saved = thin_out_spilled(p, min_u64(n_saved, p->n_most_saved), n_recent)
                      ? store_save(p->store, page->frame, &ignored)
                      : NULL;
    if (!saved && !may_lose(p, page, n_recent)) return false;
    relocate(p, page, PAGE_NO_FRAME, saved);
    return true;
}

static int resize(struct pages *p, uint32_t n_frames, struct err *err) {
    uint32_t n_old = store_n_frames(p->store);
    if (store_resize(p->store, n_frames, err) < 0) return -1;
    uint32_t n_new = p->count.n_frames = store_n_frames(p->store);
    if (n_new <= n_old) return 0;
    p->frames = xrealloc(p->frames, n_new, sizeof(struct page *));
    memset(p->frames + n_old, 0, (n_new - n_old) * sizeof(struct page *));
    return 0;
}

static uint32_t lowest_free_frame(struct pages *p) {
    while (p->frames[p->first_free]) p->first_free++;
    return p->first_free;
}

/* Sees that one frame is free. If the store has to grow, it does so for all `n_wanted`, so that
 * weights move only once. */
static int free_a_frame(struct pages *p, const struct page_limits *limits, uint32_t n_wanted,
                        struct err *err) {
    uint32_t n_frames = store_n_frames(p->store), n_most = limits->n_frames;
    if (n_placed(p) < n_frames) return 0;
    bool has_spare = n_frames < min_u64(limits->n_spare, n_most);
    if ((!has_spare || p->count.n_idle > limits->n_idle) &&
        evict(p, limits->n_saved, n_frames >= n_most ? 0 : limits->n_recent))
        return 0;
    if (n_frames >= n_most) return err_set(err, ENOSPC, "the KV cache is full");
    if (has_spare) n_most = (uint32_t)min_u64(limits->n_spare, n_most);
    if (resize(p, (uint32_t)min_u64(n_frames + n_wanted, n_most), err) == 0) return 0;
    return err->code == ENOSPC && evict(p, limits->n_saved, 0) ? 0 : -1;
}

int pages_place(struct pages *p, const struct page_limits *limits, struct page **list,
                uint32_t count, struct err *err) {
    uint32_t n_wanted = 0;
    for (uint32_t i = 0; i < count; i++) n_wanted += !page_is_placed(list[i]);
    for (; n_wanted > 0; list++) {
        struct page *page = *list;
        if (page_is_placed(page)) continue;
        struct page_limits swapping = *limits; /* another may take its place in host memory */
        swapping.n_saved += page->saved != NULL;
        if (free_a_frame(p, &swapping, n_wanted--, err) < 0) return -1;
        uint32_t frame = lowest_free_frame(p);
        if (page->saved && store_load(p->store, frame, page->saved, err) < 0) return -1;
        relocate(p, page, frame, NULL);
    }
    return 0;
}

int pages_extend(struct pages *p, const struct page_limits *limits, struct page_table *table,
                 uint32_t end, struct err *err) {
    uint32_t old_end = table->end;
    if (end <= old_end) return 0;
    table->pages = xrealloc(table->pages, end - table->first, sizeof(struct page *));
    struct page **added = table->pages + (old_end - table->first);
    for (; table->end < end; table->end++) added[table->end - old_end] = page_new();
    if (pages_place(p, limits, added, end - old_end, err) == 0) return 0;
    pages_leave_end(p, table, old_end);
    return -1;
}

int page_copy(struct pages *p, struct page *to, const struct page *from, struct err *err) {
    return from->saved ? store_load(p->store, to->frame, from->saved, err)
                       : store_copy(p->store, to->frame, from->frame, err);
}

int page_read(struct pages *p, const struct page *page, void *to, struct err *err) {
    if (!page->saved) return store_read(p->store, page->frame, to, err);
    store_read_saved(p->store, page->saved, to);
    return 0;
}

int page_write(struct pages *p, struct page *page, const void *from, struct err *err) {
    return store_load(p->store, page->frame, from, err);
}

int page_unshare(struct pages *p, const struct page_limits *limits, struct page **page,
                 struct err *err) {
    struct page *shared = *page, *own = page_new();
    int result = pages_place(p, limits, &own, 1, err);
    if (result == 0) {
        result = page_copy(p, own, shared, err);
    } else if (err->code == ENOSPC && shared->n_users == 1 && page_is_placed(shared)) {
        uint32_t frame = shared->frame;
        lose(p, shared);
        relocate(p, own, frame, NULL);
        result = 0;
    }
    page_leave(p, result < 0 ? own : shared);
    if (result == 0) *page = own;
    return result;
}

/* Shrinking */

static int compact(struct pages *p, uint32_t n_frames, struct err *err) {
    for (uint32_t from = n_frames; from < store_n_frames(p->store); from++) {
        if (!p->frames[from]) continue;
        uint32_t to = lowest_free_frame(p);
        if (store_copy(p->store, to, from, err) < 0) return -1;
        set_frame(p, p->frames[from], to);
    }
    return 0;
}

void pages_limit_idle(struct pages *p, const struct page_limits *limits) {
    while (p->count.n_idle > limits->n_idle && evict(p, limits->n_saved, limits->n_recent))
        continue;
}

int pages_trim(struct pages *p, const struct page_limits *limits, uint32_t n_least,
               uint64_t until_ns, struct err *err) {
    thin_out_spilled(p, limits->n_saved + UINT64_C(1), limits->n_recent);
    while (n_placed(p) > n_least &&
           (n_placed(p) > limits->n_spare || p->count.n_idle > limits->n_idle) &&
           evict(p, limits->n_saved, limits->n_recent))
        if (now_ns() >= until_ns) return 1;

    uint32_t n_frames = (uint32_t)max_u64(n_placed(p), n_least);
    if (n_frames >= store_n_frames(p->store)) return 0;
    return compact(p, n_frames, err) < 0 ? -1 : resize(p, n_frames, err);
}
