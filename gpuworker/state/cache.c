#include "gpuworker/state/cache.h"

#include <assert.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "shared/util.h"

struct cache_entry {
    struct sequence seq;
    struct cache_owner owner; /* peer 0 unless it is open */
    bool takes_from_others;

    uint32_t n_resumed;               /* the tokens that it was opened with */
    bool is_borrowed[STATE_N_KINDS];  /* its last page is another's, who may write on in it */
    struct prefix_node *whole, *tail; /* its last whole page in the tree, and the one after */
    bool is_private;                  /* it adds no more to the tree */
    struct marks marks;
};

struct cache {
    struct state_layout layout;
    struct pages *pages[STATE_N_KINDS];
    struct prefix_tree *tree;
    struct cache_entry entries[CACHE_MAX_SEQUENCES];
    uint32_t n_open;
};

static struct cache_entry *entry_of(struct sequence *seq) {
    return CONTAINER_OF(seq, struct cache_entry, seq);
}

static uint32_t pages_for(uint32_t n_tokens) {
    return (uint32_t)div_up(n_tokens, KERN_PAGE_SLOTS);
}

static uint32_t n_whole(const struct cache_entry *entry) {
    return entry->whole ? entry->whole->index + 1 : 0;
}

/* The first page that the token at `position` sees. */
static uint32_t window_start(const struct cache *cache, uint32_t position) {
    return (uint32_t)sub_or_zero(position + 1, cache->layout.window_size) / KERN_PAGE_SLOTS;
}

static float *copy_hidden(const struct cache *cache, const float *hidden) {
    size_t count = cache->layout.n_hidden;
    return count ? memcpy(xcalloc(count, sizeof *hidden), hidden, count * sizeof *hidden) : NULL;
}

struct cache *cache_new(const struct state_layout *layout, struct store *const *stores) {
    struct cache *cache = xcalloc(1, sizeof *cache);
    cache->layout = *layout;
    for (int kind = 0; kind < STATE_N_KINDS; kind++)
        if (stores[kind]) cache->pages[kind] = pages_new(stores[kind]);
    cache->tree = prefix_tree_new(cache->pages);
    return cache;
}

void cache_free(struct cache *cache) {
    if (!cache) return;
    for (struct cache_entry *entry = cache->entries; cache->n_open; entry++)
        if (entry->owner.peer) cache_close(cache, &(struct cache_limits){0}, &entry->seq);
    prefix_tree_free(cache->tree);
    for (int kind = 0; kind < STATE_N_KINDS; kind++) pages_free(cache->pages[kind]);
    free(cache);
}

struct sequence *cache_find(struct cache *cache, uint64_t peer, uint32_t index) {
    struct cache_entry *entry = &cache->entries[index];
    return entry->owner.peer && (!peer || entry->owner.peer == peer) ? &entry->seq : NULL;
}

struct pages *cache_pages(const struct cache *cache, enum state_kind kind) {
    return cache->pages[kind];
}

uint32_t cache_n_open(const struct cache *cache) {
    return cache->n_open;
}

/* Taking from the tree */

/* Makes the pages of `last` and its ancestors the sequence's, from its first that is not whole. */
static void follow(struct cache *cache, struct cache_entry *entry, struct prefix_node *last) {
    struct page **pages = entry->seq.tables[STATE_PAGED].pages;
    for (const struct prefix_node *node = last; node != entry->whole; node = node->parent) {
        page_use(cache->pages[STATE_PAGED], node->page);
        if (pages[node->index]) page_leave(cache->pages[STATE_PAGED], pages[node->index]);
        pages[node->index] = node->page;
    }
}

/* For a sequence that has no pages of that kind. */
static void borrow(struct cache *cache, struct cache_entry *entry, enum state_kind kind,
                   const struct checkpoint *checkpoint) {
    const struct page_table *kept = &checkpoint->tables[kind];
    free(entry->seq.tables[kind].pages);
    entry->seq.tables[kind] = page_table_slice(kept, kept->first, kept->end);
    for (uint32_t i = kept->first; i < kept->end; i++)
        page_use(cache->pages[kind], page_at(kept, i));
    entry->is_borrowed[kind] = kept->end > kept->first &&
                               (kind == STATE_RECURRENT || checkpoint->position % KERN_PAGE_SLOTS);
}

static void resume(struct cache *cache, struct cache_entry *entry, const int32_t *tokens,
                   struct prefix_match match) {
    struct sequence *seq = &entry->seq;
    bool is_in_page = match.n_tokens % KERN_PAGE_SLOTS;
    seq->n_committed = entry->n_resumed = match.n_tokens;
    seq->tokens = xcalloc(match.n_tokens, sizeof *tokens);
    memcpy(seq->tokens, tokens, match.n_tokens * sizeof *tokens);
    seq->tables[STATE_PAGED] = (struct page_table){
        0, match.node->index + 1, xcalloc(match.node->index + 1, sizeof(struct page *))};
    follow(cache, entry, match.node);
    entry->whole = is_in_page ? match.node->parent : match.node;
    entry->is_borrowed[STATE_PAGED] = is_in_page;
    if (!match.checkpoint) return;

    seq->hidden = copy_hidden(cache, match.checkpoint->hidden);
    borrow(cache, entry, STATE_WINDOWED, match.checkpoint);
    borrow(cache, entry, STATE_RECURRENT, match.checkpoint);
}

struct sequence *cache_open(struct cache *cache, struct cache_owner owner,
                            struct cache_prompt prompt, uint32_t *index, struct err *err) {
    if (cache->n_open == CACHE_MAX_SEQUENCES) {
        err_format(err, EMFILE, "%d sequences are open, which is the limit", CACHE_MAX_SEQUENCES);
        return NULL;
    }
    for (*index = 0; cache->entries[*index].owner.peer;) ++*index;
    struct cache_entry *entry = &cache->entries[*index];
    *entry = (struct cache_entry){.owner = owner, .takes_from_others = prompt.n_tokens > 0};
    cache->n_open++;

    /* The last token is evaluated again, for its logits. */
    struct prefix_query query = {owner.scope, prompt.tokens,
                                 (uint32_t)sub_or_zero(prompt.n_tokens, 1), false};
    prefix_tree_prune(cache->tree);
    struct prefix_match match = prefix_match(cache->tree, &query);
    if (state_needs_checkpoints(&cache->layout)) {
        uint32_t n_matched = match.n_tokens;
        match = prefix_match_checkpoint(cache->tree, &query);
        entry->marks = marks_choose(&(struct marks_prompt){
            prompt.n_tokens, match.n_tokens, n_matched, prompt.n_marks, prompt.marks});
    }
    if (match.node) resume(cache, entry, prompt.tokens, match);
    return &entry->seq;
}

/* Swaps the sequence's own pages for the whole ones of the match. */
static void skip_whole_pages(struct cache *cache, struct cache_entry *entry,
                             struct prefix_match match) {
    uint32_t n_pages = match.n_tokens / KERN_PAGE_SLOTS;
    if (n_pages <= n_whole(entry)) return;
    struct prefix_node *last = match.node->index < n_pages ? match.node : match.node->parent;
    if (entry->tail) prefix_finish(cache->tree, entry->tail);
    follow(cache, entry, last);
    entry->whole = last;
    entry->tail = NULL;
    entry->seq.n_evaluated = n_pages * KERN_PAGE_SLOTS - entry->seq.n_committed;
}

/* It needs no frame beyond those that the sequence has or gives up, so it cannot come to lack room.
 * A copy fails only with the device, which the next pass reports. */
static void skip_to_checkpoint(struct cache *cache, struct cache_entry *entry,
                               struct prefix_match match) {
    struct sequence *seq = &entry->seq;
    struct err ignored;
    if (match.n_tokens <= sequence_n_stored(seq)) return;
    const struct page_table *window = &match.checkpoint->tables[STATE_WINDOWED];
    for (uint32_t i = window->first; i < window->end; i++)
        if (!page_is_placed(page_at(window, i))) return;
    if (match.n_tokens % KERN_PAGE_SLOTS)
        page_copy(cache->pages[STATE_PAGED], page_at(&seq->tables[STATE_PAGED], match.node->index),
                  match.node->page, &ignored);
    if (cache->pages[STATE_RECURRENT])
        page_copy(cache->pages[STATE_RECURRENT], seq->tables[STATE_RECURRENT].pages[0],
                  match.checkpoint->tables[STATE_RECURRENT].pages[0], &ignored);
    pages_leave_end(cache->pages[STATE_WINDOWED], &seq->tables[STATE_WINDOWED], 0);
    borrow(cache, entry, STATE_WINDOWED, match.checkpoint);
    skip_whole_pages(cache, entry, match);
    seq->n_evaluated = match.n_tokens - seq->n_committed;
    seq->nodes[seq->n_evaluated - 1].hidden = copy_hidden(cache, match.checkpoint->hidden);
}

void cache_catch_up(struct cache *cache, struct sequence *seq, uint32_t n_last) {
    struct cache_entry *entry = entry_of(seq);
    if (!entry->takes_from_others || entry->is_private) return;
    uint32_t n_wanted =
        seq->n_committed + (uint32_t)min_u64(seq->n_certain, seq->n_pending - n_last);
    struct prefix_query query = {entry->owner.scope, seq->tokens, n_wanted, true};
    if (state_needs_checkpoints(&cache->layout)) {
        prefix_tree_prune(cache->tree);
        skip_to_checkpoint(cache, entry, prefix_match_checkpoint(cache->tree, &query));
    } else {
        skip_whole_pages(cache, entry, prefix_match(cache->tree, &query));
    }
}

/* Giving to the tree */

/* Another sequence may have computed the same page meanwhile. */
static void finish_page(struct cache *cache, struct cache_entry *entry) {
    struct prefix_node *node = prefix_finish(cache->tree, entry->tail);
    bool is_own = node->page == page_at(&entry->seq.tables[STATE_PAGED], node->index);
    entry->tail = NULL;
    entry->is_private = !is_own && !(entry->takes_from_others && page_is_placed(node->page));
    if (entry->is_private) return;
    if (!is_own) follow(cache, entry, node);
    entry->whole = node;
}

static void publish(struct cache *cache, struct cache_entry *entry) {
    struct sequence *seq = &entry->seq;
    uint32_t n_stored = sequence_n_stored(seq);
    while (n_stored > entry->n_resumed && !entry->is_private &&
           n_stored > n_whole(entry) * KERN_PAGE_SLOTS) {
        uint32_t index = n_whole(entry), first = index * KERN_PAGE_SLOTS;
        if (!entry->tail)
            entry->tail = prefix_begin(cache->tree, entry->owner.scope, entry->whole,
                                       page_at(&seq->tables[STATE_PAGED], index));
        prefix_grow(entry->tail, seq->tokens + first,
                    (uint32_t)min_u64(n_stored - first, KERN_PAGE_SLOTS));
        if (entry->tail->n_tokens < KERN_PAGE_SLOTS) break;
        finish_page(cache, entry);
    }
}

/* `state` is NULL unless the model is recurrent. */
static void take_checkpoint(struct cache *cache, struct cache_entry *entry, uint32_t position,
                            struct page *state, const float *hidden) {
    if (entry->is_private) return;
    struct checkpoint checkpoint = {position, .hidden = copy_hidden(cache, hidden)};
    if (cache->pages[STATE_WINDOWED])
        checkpoint.tables[STATE_WINDOWED] = page_table_slice(
            &entry->seq.tables[STATE_WINDOWED], window_start(cache, position), pages_for(position));
    if (state)
        checkpoint.tables[STATE_RECURRENT] =
            page_table_slice(&(struct page_table){0, 1, &state}, 0, 1);
    prefix_add_checkpoint(cache->tree, entry->tail ? entry->tail : entry->whole, checkpoint);
}

/* Where nothing spills, checkpoints keep to their limit at all times. */
static void limit_checkpoints(struct cache *cache, const struct cache_limits *limits) {
    for (int kind = STATE_WINDOWED; kind <= STATE_RECURRENT; kind++)
        if (cache->pages[kind] && limits->kinds[kind].n_saved == 0)
            pages_limit_idle(cache->pages[kind], &limits->kinds[kind]);
}

static void leave_window(struct cache *cache, struct sequence *seq) {
    if (cache->pages[STATE_WINDOWED])
        pages_leave_start(cache->pages[STATE_WINDOWED], &seq->tables[STATE_WINDOWED],
                          window_start(cache, sequence_n_stored(seq)));
}

void cache_end_pass(struct cache *cache, const struct cache_limits *limits, struct sequence *seq) {
    struct cache_entry *entry = entry_of(seq);
    publish(cache, entry);
    for (const struct due_checkpoint *due = seq->due; due < seq->due + seq->n_due; due++) {
        if (due->position <= sequence_n_stored(seq))
            take_checkpoint(cache, entry, due->position, due->state,
                            seq->nodes[due->position - 1 - seq->n_committed].hidden);
        if (due->state) page_leave(cache->pages[STATE_RECURRENT], due->state);
    }
    seq->n_due = 0;
    leave_window(cache, seq);
    limit_checkpoints(cache, limits);
}

void cache_close(struct cache *cache, const struct cache_limits *limits, struct sequence *seq) {
    struct cache_entry *entry = entry_of(seq);
    const struct page_table *states = &seq->tables[STATE_RECURRENT];
    sequence_settle(seq, !cache->layout.n_delta_layers && !cache->layout.n_hidden);
    publish(cache, entry);
    if (state_needs_checkpoints(&cache->layout) && seq->n_committed > entry->n_resumed &&
        !seq->is_torn)
        take_checkpoint(cache, entry, seq->n_committed, states->end ? states->pages[0] : NULL,
                        seq->hidden);
    if (entry->tail) prefix_finish(cache->tree, entry->tail);

    /* A prefix is of use from its start, so its end goes idle first, and is lost first. */
    if (seq->n_committed) pages_renew(cache->pages[STATE_PAGED], &seq->tables[STATE_PAGED]);
    for (int kind = 0; kind < STATE_N_KINDS; kind++)
        pages_leave_end(cache->pages[kind], &seq->tables[kind], 0);
    limit_checkpoints(cache, limits);
    free(entry->marks.positions);
    sequence_fini(seq);
    *entry = (struct cache_entry){0};
    cache->n_open--;
}

/* Making room */

/* The frames of keys and values that the entry needs beyond those that its pages have. */
static uint32_t n_lacking(const struct cache_entry *entry) {
    const struct page_table *table = &entry->seq.tables[STATE_PAGED];
    uint32_t count = pages_for(entry->seq.n_committed + entry->seq.n_pending) - table->end;
    for (uint32_t i = 0; i < table->end; i++) count += !page_is_placed(table->pages[i]);
    return count + (entry->is_borrowed[STATE_PAGED] && table->pages[table->end - 1]->n_users > 1);
}

static bool has_own_state(const struct cache_entry *entry) {
    return entry->seq.tables[STATE_RECURRENT].end && !entry->is_borrowed[STATE_RECURRENT];
}

static int check_room(const struct cache *cache, const struct cache_limits *limits,
                      const struct cache_entry *needy, struct err *err) {
    uint32_t n_frames = limits->kinds[STATE_PAGED].n_frames;
    uint32_t n_used = pages_count(cache->pages[STATE_PAGED]).n_used, n_more = n_lacking(needy);
    if (n_used + n_more > n_frames)
        return err_set(err, ENOSPC,
                       "the KV cache is full: it holds %u tokens, %u are in use, and this sequence "
                       "needs %u more",
                       n_frames * KERN_PAGE_SLOTS, n_used * KERN_PAGE_SLOTS,
                       n_more * KERN_PAGE_SLOTS);
    if (!cache->pages[STATE_RECURRENT] || has_own_state(needy)) return 0;
    uint32_t n_states = 0;
    for (uint32_t i = 0; i < CACHE_MAX_SEQUENCES; i++)
        n_states += has_own_state(&cache->entries[i]);
    if (n_states < limits->n_states) return 0;
    return err_set(err, ENOSPC, "memory holds the recurrent states of only %u sequences", n_states);
}

/* The pages of that kind which the sequence has with its first `n_nodes` pending nodes. */
static uint32_t n_pages_with(const struct sequence *seq, enum state_kind kind, uint32_t n_nodes) {
    if (kind < STATE_N_KV_KINDS) return pages_for(seq->n_committed + n_nodes);
    if (kind == STATE_RECURRENT) return seq->n_committed + n_nodes > 0;
    if (seq->is_drafted) return 0;
    return (uint32_t)div_up(sub_or_zero(n_nodes, seq->n_certain), KERN_DELTA_PAGE_GUESSES);
}

static int grow(struct cache *cache, const struct cache_limits *all, struct cache_entry *entry,
                enum state_kind kind, uint32_t n_nodes, struct err *err) {
    struct pages *pages = cache->pages[kind];
    const struct page_limits *limits = &all->kinds[kind];
    struct page_table *table = &entry->seq.tables[kind];
    if (!pages) return 0;
    uint32_t n_whole_pages = table->end - table->first - entry->is_borrowed[kind];
    if (pages_place(pages, limits, table->pages, n_whole_pages, err) < 0 ||
        (entry->is_borrowed[kind] &&
         page_unshare(pages, limits, &table->pages[n_whole_pages], err) < 0))
        return -1;
    entry->is_borrowed[kind] = false;
    return pages_extend(pages, limits, table, n_pages_with(&entry->seq, kind, n_nodes), err);
}

/* The kinds share one memory, which is sure to hold a whole context but no more. So before a step
 * fails, idle checkpoints and the frames of past guesses leave the device. */
static int vacate_others(struct cache *cache, const struct cache_limits *all, enum state_kind needy,
                         struct err *err) {
    for (enum state_kind kind = STATE_WINDOWED; kind < STATE_N_KINDS; kind++) {
        struct page_limits none_idle = {.n_saved = all->kinds[kind].n_saved};
        if (kind != needy && cache->pages[kind] &&
            pages_trim(cache->pages[kind], &none_idle, 0, UINT64_MAX, err) < 0)
            return -1;
    }
    return 0;
}

/* Guesses are not worth a checkpoint: the step can be tried again without them. */
static int grow_or_vacate(struct cache *cache, const struct cache_limits *limits,
                          struct cache_entry *entry, enum state_kind kind, uint32_t n_nodes,
                          struct err *err) {
    if (grow(cache, limits, entry, kind, n_nodes, err) == 0) return 0;
    if (err->code != ENOSPC || kind == STATE_GUESSES || vacate_others(cache, limits, kind, err) < 0)
        return -1;
    return grow(cache, limits, entry, kind, n_nodes, err);
}

static void shorten(struct cache *cache, struct sequence *seq) {
    for (int kind = 0; kind < STATE_N_KINDS; kind++)
        pages_leave_end(cache->pages[kind], &seq->tables[kind],
                        n_pages_with(seq, kind, seq->n_evaluated));
}

int cache_fit(struct cache *cache, const struct cache_limits *limits, struct sequence *seq,
              struct err *err) {
    struct cache_entry *entry = entry_of(seq);
    publish(cache, entry);
    shorten(cache, seq);
    leave_window(cache, seq);
    if (seq->n_evaluated == seq->n_pending) return 0;
    if (check_room(cache, limits, entry, err) < 0) return -1;

    bool is_long = sequence_n_unevaluated(seq) > WORK_MAX_TREE_NODES;
    for (int kind = 0; kind < STATE_N_KINDS; kind++) {
        uint32_t n_nodes = kind == STATE_WINDOWED && is_long ? seq->n_evaluated : seq->n_pending;
        if (grow_or_vacate(cache, limits, entry, kind, n_nodes, err) == 0) continue;
        shorten(cache, seq);
        return -1;
    }
    return 0;
}

/* Going without one only costs time later. */
static void make_due(struct cache *cache, const struct cache_limits *limits, struct sequence *seq,
                     uint32_t position) {
    struct pages *states = cache->pages[STATE_RECURRENT];
    struct page *state = states ? page_new() : NULL;
    struct err ignored;
    if (state && pages_place(states, &limits->kinds[STATE_RECURRENT], &state, 1, &ignored) < 0)
        page_leave(states, state);
    else
        seq->due[seq->n_due++] = (struct due_checkpoint){position, state};
}

int cache_begin_pass(struct cache *cache, const struct cache_limits *limits, struct sequence *seq,
                     uint32_t n_nodes, struct err *err) {
    struct cache_entry *entry = entry_of(seq);
    uint32_t end = seq->n_evaluated + n_nodes;
    if (grow(cache, limits, entry, STATE_WINDOWED, end, err) < 0) return -1;

    uint32_t last = seq->n_committed + (uint32_t)min_u64(end, seq->n_certain);
    for (uint32_t i = 0; i < entry->marks.count && seq->n_due < SEQUENCE_MAX_DUE; i++) {
        uint32_t position = entry->marks.positions[i];
        if (position > sequence_n_stored(seq) && position <= last && !entry->is_private)
            make_due(cache, limits, seq, position);
    }
    return 0;
}
