#include "gpuworker/state/cursor.h"

#include <stdlib.h>
#include <string.h>

#include "shared/util.h"

/* A recurrent state is as large as the keys and values of thousands of tokens, while so many more
 * tokens hardly lengthen the next prompt's pass. */
enum { LEAST_RECURRENT_GAIN = 16 };

static uint32_t least_gain(const struct state_layout *layout) {
    return state_is_recurrent(layout) ? LEAST_RECURRENT_GAIN : 1;
}

static float *copy_hidden(const struct prefix_cursor *c, const float *hidden) {
    size_t count = c->pool->layout.n_hidden;
    return count ? memcpy(xcalloc(count, sizeof *hidden), hidden, count * sizeof *hidden) : NULL;
}

/* Taking from the tree */

/* Makes the pages of `last` and its ancestors the sequence's, from its first that is not whole. */
static void follow(struct prefix_cursor *c, struct prefix_node *last) {
    struct page **pages = c->seq->tables[STATE_PAGED].pages;
    for (const struct prefix_node *node = last; node != c->whole; node = node->parent) {
        page_use(c->pool->pages[STATE_PAGED], node->page);
        if (pages[node->index]) page_leave(c->pool->pages[STATE_PAGED], pages[node->index]);
        pages[node->index] = node->page;
    }
}

/* For a sequence that has no pages of that kind. */
static void borrow(struct prefix_cursor *c, enum state_kind kind,
                   const struct checkpoint *checkpoint) {
    const struct page_table *kept = &checkpoint->tables[kind];
    free(c->seq->tables[kind].pages);
    c->seq->tables[kind] = page_table_slice(kept, kept->first, kept->end);
    for (uint32_t i = kept->first; i < kept->end; i++)
        page_use(c->pool->pages[kind], page_at(kept, i));
    c->seq->is_borrowed[kind] = kept->end > kept->first &&
                                (kind == STATE_RECURRENT || checkpoint->position % KERN_PAGE_SLOTS);
}

static void resume(struct prefix_cursor *c, const int32_t *tokens, struct prefix_match match) {
    struct sequence *seq = c->seq;
    bool is_in_page = match.n_tokens % KERN_PAGE_SLOTS;
    seq->n_committed = c->n_resumed = match.n_tokens;
    seq->tokens = xcalloc(match.n_tokens, sizeof *tokens);
    memcpy(seq->tokens, tokens, match.n_tokens * sizeof *tokens);
    seq->tables[STATE_PAGED] = (struct page_table){
        0, match.node->index + 1, xcalloc(match.node->index + 1, sizeof(struct page *))};
    follow(c, match.node);
    c->whole = is_in_page ? match.node->parent : match.node;
    seq->is_borrowed[STATE_PAGED] = is_in_page;
    if (!match.checkpoint) return;

    prefix_renew(c->pool->tree, match.checkpoint);
    c->last_checkpoint = match.n_tokens;
    seq->hidden = copy_hidden(c, match.checkpoint->hidden);
    borrow(c, STATE_WINDOWED, match.checkpoint);
    borrow(c, STATE_RECURRENT, match.checkpoint);
}

void cursor_open(struct prefix_cursor *c, struct state_pool *pool, struct sequence *seq,
                 struct prefix_scope scope, struct cache_prompt prompt) {
    *c = (struct prefix_cursor){pool, seq, scope, .n_prompt = prompt.n_tokens};
    /* The last token is evaluated again, for its logits. */
    struct prefix_query query = {scope, prompt.tokens,
                                 .n_tokens = (uint32_t)sub_or_zero(prompt.n_tokens, 1)};
    prefix_tree_prune(pool->tree);
    struct prefix_match match = prefix_match(pool->tree, &query);
    if (state_needs_checkpoints(&pool->layout)) {
        uint32_t n_matched = match.n_tokens;
        match = prefix_match_checkpoint(pool->tree, &query);
        c->marks = marks_choose(&(struct marks_prompt){prompt.n_tokens, match.n_tokens, n_matched,
                                                       prompt.n_marks, prompt.marks,
                                                       least_gain(&pool->layout)});
    }
    if (match.node) resume(c, prompt.tokens, match);
}

/* Swaps the sequence's own pages for the whole ones of the match. */
static void skip_whole_pages(struct prefix_cursor *c, struct prefix_match match) {
    uint32_t n_pages = match.n_tokens / KERN_PAGE_SLOTS;
    if (n_pages <= prefix_n_pages(c->whole)) return;
    struct prefix_node *last = match.node->index < n_pages ? match.node : match.node->parent;
    if (c->tail) prefix_finish(c->pool->tree, c->tail);
    follow(c, last);
    c->whole = last;
    c->tail = NULL;
    c->seq->n_evaluated = n_pages * KERN_PAGE_SLOTS - c->seq->n_committed;
}

/* Into the pages that the sequence is going to write in. */
static int copy_checkpoint(struct prefix_cursor *c, struct prefix_match match, struct err *err) {
    struct pages *const *pages = c->pool->pages;
    const struct page_table *own = c->seq->tables;
    if (match.n_tokens % KERN_PAGE_SLOTS &&
        page_copy(pages[STATE_PAGED], page_at(&own[STATE_PAGED], match.node->index),
                  match.node->page, err) < 0)
        return -1;
    if (!pages[STATE_RECURRENT]) return 0;
    return page_copy(pages[STATE_RECURRENT], own[STATE_RECURRENT].pages[0],
                     match.checkpoint->tables[STATE_RECURRENT].pages[0], err);
}

/* It takes no frame, but gives up its window's, and from then on gets those pass by pass. */
static int skip_to_checkpoint(struct prefix_cursor *c, struct prefix_match match, struct err *err) {
    struct sequence *seq = c->seq;
    if (match.n_tokens <= sequence_n_stored(seq)) return 0;
    const struct page_table *window = &match.checkpoint->tables[STATE_WINDOWED];
    for (uint32_t i = window->first; i < window->end; i++)
        if (!page_is_placed(page_at(window, i))) return 0;
    if (copy_checkpoint(c, match, err) < 0) {
        seq->is_torn = true;
        return -1;
    }
    prefix_renew(c->pool->tree, match.checkpoint);
    pages_leave_end(c->pool->pages[STATE_WINDOWED], &seq->tables[STATE_WINDOWED], 0);
    borrow(c, STATE_WINDOWED, match.checkpoint);
    seq->nodes[match.n_tokens - seq->n_committed - 1].hidden =
        copy_hidden(c, match.checkpoint->hidden);
    skip_whole_pages(c, match);
    seq->n_evaluated = match.n_tokens - seq->n_committed;
    c->last_checkpoint = match.n_tokens;
    return 0;
}

int cursor_catch_up(struct prefix_cursor *c, uint32_t n_last, struct err *err) {
    const struct sequence *seq = c->seq;
    struct prefix_tree *tree = c->pool->tree;
    if (!c->n_prompt || c->is_private) return 0;
    uint32_t n_wanted =
        seq->n_committed + (uint32_t)min_u64(seq->n_certain, seq->n_pending - n_last);
    struct prefix_query query = {c->scope, seq->tokens, n_wanted, true, c->whole};
    if (!state_needs_checkpoints(&c->pool->layout)) {
        skip_whole_pages(c, prefix_match(tree, &query));
        return 0;
    }
    prefix_tree_prune(tree);
    return skip_to_checkpoint(c, prefix_match_checkpoint(tree, &query), err);
}

/* Giving to the tree */

/* Another sequence may have computed the same page meanwhile. */
static void finish_page(struct prefix_cursor *c) {
    struct prefix_node *node = prefix_finish(c->pool->tree, c->tail);
    bool is_own = node->page == page_at(&c->seq->tables[STATE_PAGED], node->index);
    c->tail = NULL;
    c->is_private = !is_own && !(c->n_prompt && page_is_placed(node->page));
    if (c->is_private) return;
    if (!is_own) follow(c, node);
    c->whole = node;
}

void cursor_publish(struct prefix_cursor *c) {
    const struct sequence *seq = c->seq;
    uint32_t n_stored = sequence_n_stored(seq);
    /* So few get no checkpoint, without which their page would only be spilled for nothing. */
    if (n_stored < least_gain(&c->pool->layout)) return;
    while (n_stored > c->n_resumed && !c->is_private &&
           n_stored > prefix_n_pages(c->whole) * KERN_PAGE_SLOTS) {
        uint32_t index = prefix_n_pages(c->whole), first = index * KERN_PAGE_SLOTS;
        if (!c->tail)
            c->tail = prefix_begin(c->pool->tree, c->scope, c->whole,
                                   page_at(&seq->tables[STATE_PAGED], index));
        prefix_grow(c->tail, seq->tokens + first,
                    (uint32_t)min_u64(n_stored - first, KERN_PAGE_SLOTS));
        if (c->tail->n_tokens < KERN_PAGE_SLOTS) break;
        finish_page(c);
    }
}

/* `state` is NULL unless the model is recurrent. */
static void take_checkpoint(struct prefix_cursor *c, uint32_t position, struct page *state,
                            const float *hidden) {
    if (c->is_private) return;
    struct checkpoint checkpoint = {position, .hidden = copy_hidden(c, hidden)};
    if (c->pool->pages[STATE_WINDOWED])
        checkpoint.tables[STATE_WINDOWED] = page_table_slice(
            &c->seq->tables[STATE_WINDOWED], state_window_start(&c->pool->layout, position),
            state_pages_for(position));
    if (state)
        checkpoint.tables[STATE_RECURRENT] =
            page_table_slice(&(struct page_table){0, 1, &state}, 0, 1);
    prefix_add_checkpoint(c->pool->tree, c->tail ? c->tail : c->whole, checkpoint);
    c->last_checkpoint = position;
}

/* Going without one only costs time later. */
static void make_due(struct prefix_cursor *c, const struct cache_limits *limits,
                     uint32_t position) {
    struct pages *states = c->pool->pages[STATE_RECURRENT];
    struct page *state = states ? page_new() : NULL;
    struct err ignored;
    if (state && pages_place(states, &limits->kinds[STATE_RECURRENT], &state, 1, &ignored) < 0)
        page_leave(states, state);
    else
        c->seq->due[c->seq->n_due++] = (struct due_checkpoint){position, state};
}

void cursor_begin_pass(struct prefix_cursor *c, const struct cache_limits *limits,
                       uint32_t n_nodes) {
    const struct sequence *seq = c->seq;
    uint32_t last =
        seq->n_committed + (uint32_t)min_u64(seq->n_evaluated + n_nodes, seq->n_certain);
    for (uint32_t i = 0; i < c->marks.count && seq->n_due < SEQUENCE_MAX_DUE; i++) {
        uint32_t position = c->marks.positions[i];
        if (position > sequence_n_stored(seq) && position <= last && !c->is_private)
            make_due(c, limits, position);
    }
}

void cursor_end_pass(struct prefix_cursor *c) {
    struct sequence *seq = c->seq;
    cursor_publish(c);
    for (const struct due_checkpoint *due = seq->due; due < seq->due + seq->n_due; due++) {
        if (due->position <= sequence_n_stored(seq))
            take_checkpoint(c, due->position, due->state,
                            seq->nodes[due->position - 1 - seq->n_committed].hidden);
        if (due->state) page_leave(c->pool->pages[STATE_RECURRENT], due->state);
    }
    seq->n_due = 0;
}

void cursor_close(struct prefix_cursor *c) {
    const struct state_layout *layout = &c->pool->layout;
    struct sequence *seq = c->seq;
    const struct page_table *states = &seq->tables[STATE_RECURRENT];
    sequence_settle(seq, !state_is_recurrent(layout) && !layout->n_hidden);
    cursor_publish(c);
    if (state_needs_checkpoints(layout) && !seq->is_torn &&
        seq->n_committed >= c->last_checkpoint + least_gain(layout))
        take_checkpoint(c, seq->n_committed, states->end ? states->pages[0] : NULL, seq->hidden);
    if (c->tail) prefix_finish(c->pool->tree, c->tail);
    if (seq->n_committed) pages_renew(c->pool->pages[STATE_PAGED], &seq->tables[STATE_PAGED]);
    free(c->marks.positions);
}
