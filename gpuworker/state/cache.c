#include "gpuworker/state/cache.h"

#include <errno.h>
#include <stdlib.h>

#include "gpuworker/state/room.h"
#include "shared/util.h"

struct cache_entry {
    struct sequence seq;
    uint64_t peer; /* 0 unless it is open */
    struct prefix_cursor cursor;
};

struct cache {
    struct state_pool pool;
    struct cache_entry entries[CACHE_MAX_SEQUENCES];
    uint32_t n_open;
};

static struct cache_entry *entry_of(struct sequence *seq) {
    return CONTAINER_OF(seq, struct cache_entry, seq);
}

struct cache *cache_new(const struct state_layout *layout, struct store *const *stores) {
    struct cache *cache = xcalloc(1, sizeof *cache);
    cache->pool.layout = *layout;
    for (int kind = 0; kind < STATE_N_KINDS; kind++)
        if (stores[kind]) cache->pool.pages[kind] = pages_new(stores[kind]);
    cache->pool.tree = prefix_tree_new(cache->pool.pages);
    return cache;
}

void cache_free(struct cache *cache) {
    if (!cache) return;
    for (struct cache_entry *entry = cache->entries; cache->n_open; entry++)
        if (entry->peer) cache_close(cache, &(struct cache_limits){0}, &entry->seq);
    prefix_tree_free(cache->pool.tree);
    for (int kind = 0; kind < STATE_N_KINDS; kind++) pages_free(cache->pool.pages[kind]);
    free(cache);
}

struct sequence *cache_find(struct cache *cache, uint64_t peer, uint32_t index) {
    struct cache_entry *entry = &cache->entries[index];
    return entry->peer && (!peer || entry->peer == peer) ? &entry->seq : NULL;
}

struct state_pool *cache_pool(struct cache *cache) {
    return &cache->pool;
}

const struct prefix_cursor *cache_cursor(struct sequence *seq) {
    return &entry_of(seq)->cursor;
}

struct pages *cache_pages(const struct cache *cache, enum state_kind kind) {
    return cache->pool.pages[kind];
}

uint32_t cache_n_open(const struct cache *cache) {
    return cache->n_open;
}

struct sequence *cache_open(struct cache *cache, struct cache_owner owner,
                            struct cache_prompt prompt, uint32_t *index, struct err *err) {
    if (cache->n_open == CACHE_MAX_SEQUENCES) {
        err_format(err, EMFILE, "%d sequences are open, which is the limit", CACHE_MAX_SEQUENCES);
        return NULL;
    }
    for (*index = 0; cache->entries[*index].peer;) ++*index;
    struct cache_entry *entry = &cache->entries[*index];
    entry->peer = owner.peer;
    cache->n_open++;
    cursor_open(&entry->cursor, &cache->pool, &entry->seq, owner.scope, prompt);
    return &entry->seq;
}

void cache_close(struct cache *cache, const struct cache_limits *limits, struct sequence *seq) {
    struct cache_entry *entry = entry_of(seq);
    cursor_close(&entry->cursor);
    room_leave(&cache->pool, limits, seq->tables);
    sequence_fini(seq);
    *entry = (struct cache_entry){0};
    cache->n_open--;
}

static bool has_own_state(const struct sequence *seq) {
    return seq->tables[STATE_RECURRENT].end && !seq->is_borrowed[STATE_RECURRENT];
}

static int check_states(const struct cache *cache, const struct cache_limits *limits,
                        const struct sequence *needy, struct err *err) {
    if (!cache->pool.pages[STATE_RECURRENT] || has_own_state(needy)) return 0;
    uint32_t n_states = 0;
    for (uint32_t i = 0; i < CACHE_MAX_SEQUENCES; i++)
        n_states += has_own_state(&cache->entries[i].seq);
    if (n_states < limits->n_states) return 0;
    return err_set(err, ENOSPC, "memory holds the recurrent states of only %u sequences", n_states);
}

int cache_fit(struct cache *cache, const struct cache_limits *limits, struct sequence *seq,
              struct err *err) {
    cursor_publish(&entry_of(seq)->cursor);
    room_shrink(&cache->pool, seq);
    if (seq->n_evaluated == seq->n_pending) return 0;
    if (check_states(cache, limits, seq, err) < 0) return -1;
    return room_fit(&cache->pool, limits, seq, err);
}

int cache_begin_pass(struct cache *cache, const struct cache_limits *limits, struct sequence *seq,
                     uint32_t n_nodes, struct err *err) {
    if (room_begin_pass(&cache->pool, limits, seq, n_nodes, err) < 0) return -1;
    cursor_begin_pass(&entry_of(seq)->cursor, limits, n_nodes);
    return 0;
}

void cache_end_pass(struct cache *cache, const struct cache_limits *limits, struct sequence *seq) {
    cursor_end_pass(&entry_of(seq)->cursor);
    room_end_pass(&cache->pool, limits, seq);
}

int cache_catch_up(struct sequence *seq, uint32_t n_last, struct err *err) {
    return cursor_catch_up(&entry_of(seq)->cursor, n_last, err);
}
