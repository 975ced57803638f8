#include "gpuworker/state/room.h"

#include <errno.h>

#include "shared/util.h"

/* The frames of keys and values that the sequence needs beyond those that its pages have. */
static uint32_t n_lacking(const struct sequence *seq) {
    const struct page_table *table = &seq->tables[STATE_PAGED];
    uint32_t count = state_pages_for(seq->n_committed + seq->n_pending) - table->end;
    for (uint32_t i = 0; i < table->end; i++) count += !page_is_placed(table->pages[i]);
    return count + (seq->is_borrowed[STATE_PAGED] && table->pages[table->end - 1]->n_users > 1);
}

static int check_frames(const struct state_pool *pool, const struct cache_limits *limits,
                        const struct sequence *needy, struct err *err) {
    uint32_t n_frames = limits->kinds[STATE_PAGED].n_frames;
    uint32_t n_used = pages_count(pool->pages[STATE_PAGED]).n_used, n_more = n_lacking(needy);
    if (n_used + n_more <= n_frames) return 0;
    return err_set(err, ENOSPC,
                   "the KV cache is full: it holds %u tokens, %u are in use, and this sequence "
                   "needs %u more",
                   n_frames * KERN_PAGE_SLOTS, n_used * KERN_PAGE_SLOTS, n_more * KERN_PAGE_SLOTS);
}

/* The pages of that kind which the sequence has with its first `n_nodes` pending nodes. */
static uint32_t n_pages_with(const struct sequence *seq, enum state_kind kind, uint32_t n_nodes) {
    if (kind < STATE_N_KV_KINDS) return state_pages_for(seq->n_committed + n_nodes);
    if (kind == STATE_RECURRENT) return seq->n_committed + n_nodes > 0;
    if (seq->is_drafted) return 0;
    return (uint32_t)div_up(sub_or_zero(n_nodes, seq->n_certain), KERN_DELTA_PAGE_GUESSES);
}

static int grow(struct state_pool *pool, const struct cache_limits *all, struct sequence *seq,
                enum state_kind kind, uint32_t n_nodes, struct err *err) {
    struct pages *pages = pool->pages[kind];
    const struct page_limits *limits = &all->kinds[kind];
    struct page_table *table = &seq->tables[kind];
    if (!pages) return 0;
    uint32_t n_whole_pages = table->end - table->first - seq->is_borrowed[kind];
    if (pages_place(pages, limits, table->pages, n_whole_pages, err) < 0 ||
        (seq->is_borrowed[kind] &&
         page_unshare(pages, limits, &table->pages[n_whole_pages], err) < 0))
        return -1;
    seq->is_borrowed[kind] = false;
    return pages_extend(pages, limits, table, n_pages_with(seq, kind, n_nodes), err);
}

/* The kinds share one memory, which is sure to hold a whole context but no more. So before a step
 * fails, idle checkpoints and the frames of past guesses leave the device. */
static int vacate_others(struct state_pool *pool, const struct cache_limits *all,
                         enum state_kind needy, struct err *err) {
    for (enum state_kind kind = STATE_WINDOWED; kind < STATE_N_KINDS; kind++) {
        struct page_limits none_idle = {.n_saved = all->kinds[kind].n_saved};
        if (kind != needy && pool->pages[kind] &&
            pages_trim(pool->pages[kind], &none_idle, 0, UINT64_MAX, err) < 0)
            return -1;
    }
    return 0;
}

/* Guesses are not worth a checkpoint: the step can be tried again without them. */
static int grow_or_vacate(struct state_pool *pool, const struct cache_limits *limits,
                          struct sequence *seq, enum state_kind kind, uint32_t n_nodes,
                          struct err *err) {
    if (grow(pool, limits, seq, kind, n_nodes, err) == 0) return 0;
    if (err->code != ENOSPC || kind == STATE_GUESSES || vacate_others(pool, limits, kind, err) < 0)
        return -1;
    return grow(pool, limits, seq, kind, n_nodes, err);
}

static void shorten(struct state_pool *pool, struct sequence *seq) {
    for (int kind = 0; kind < STATE_N_KINDS; kind++)
        pages_leave_end(pool->pages[kind], &seq->tables[kind],
                        n_pages_with(seq, kind, seq->n_evaluated));
}

static void leave_window(struct state_pool *pool, struct sequence *seq) {
    if (pool->pages[STATE_WINDOWED])
        pages_leave_start(pool->pages[STATE_WINDOWED], &seq->tables[STATE_WINDOWED],
                          state_window_start(&pool->layout, sequence_n_stored(seq)));
}

void room_shrink(struct state_pool *pool, struct sequence *seq) {
    shorten(pool, seq);
    leave_window(pool, seq);
}

int room_fit(struct state_pool *pool, const struct cache_limits *limits, struct sequence *seq,
             struct err *err) {
    if (check_frames(pool, limits, seq, err) < 0) return -1;
    bool is_long = seq->n_certain > seq->n_evaluated + WORK_ASSURED_NODES;
    for (int kind = 0; kind < STATE_N_KINDS; kind++) {
        uint32_t n_nodes = kind == STATE_WINDOWED && is_long ? seq->n_evaluated : seq->n_pending;
        if (grow_or_vacate(pool, limits, seq, kind, n_nodes, err) == 0) continue;
        shorten(pool, seq);
        return -1;
    }
    return 0;
}

int room_begin_pass(struct state_pool *pool, const struct cache_limits *limits,
                    struct sequence *seq, uint32_t n_nodes, struct err *err) {
    return grow(pool, limits, seq, STATE_WINDOWED, seq->n_evaluated + n_nodes, err);
}

/* Where nothing spills, checkpoints keep to their limit at all times. */
static void limit_checkpoints(struct state_pool *pool, const struct cache_limits *limits) {
    for (int kind = STATE_WINDOWED; kind <= STATE_RECURRENT; kind++)
        if (pool->pages[kind] && limits->kinds[kind].n_saved == 0)
            pages_limit_idle(pool->pages[kind], &limits->kinds[kind]);
}

void room_end_pass(struct state_pool *pool, const struct cache_limits *limits,
                   struct sequence *seq) {
    leave_window(pool, seq);
    limit_checkpoints(pool, limits);
}

void room_leave(struct state_pool *pool, const struct cache_limits *limits,
                struct page_table tables[STATE_N_KINDS]) {
    /* A prefix is of use from its start, so its end goes idle first, and is lost first. */
    for (int kind = 0; kind < STATE_N_KINDS; kind++)
        pages_leave_end(pool->pages[kind], &tables[kind], 0);
    limit_checkpoints(pool, limits);
}
