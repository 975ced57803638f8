#include "gpuworker/kv/cache.h"

#include <assert.h>
#include <errno.h>
#include <stdlib.h>

#include "kernels/kernels.h"
#include "shared/util.h"

struct entry {
    struct sequence seq;
    struct cache_owner owner; /* peer 0 once it is closed */
    uint64_t changed_at;      /* opened or closed, by the cache's clock; 0 if it was never used */
};

struct cache {
    struct entry entries[CACHE_MAX_SEQUENCES];
    uint64_t clock;
    uint32_t n_pages, n_free;
    uint32_t free_pages[];
};

#define FOR_EACH_ENTRY(entry, cache)                                                               \
    for (struct entry * (entry) = (cache)->entries;                                                \
         (entry) < (cache)->entries + CACHE_MAX_SEQUENCES; (entry)++)

static bool is_open(const struct entry *entry) {
    return entry->owner.peer != 0;
}

struct cache *cache_new(uint32_t n_pages) {
    struct cache *cache = xcalloc(1, sizeof *cache + n_pages * sizeof *cache->free_pages);
    cache->n_pages = n_pages;
    while (n_pages > 0) cache->free_pages[cache->n_free++] = --n_pages;
    return cache;
}

void cache_free(struct cache *cache) {
    if (!cache) return;
    FOR_EACH_ENTRY(entry, cache) sequence_fini(&entry->seq);
    free(cache);
}

static void shrink(struct cache *cache, struct sequence *seq, uint32_t n_pages) {
    while (seq->n_pages > n_pages) cache->free_pages[cache->n_free++] = seq->pages[--seq->n_pages];
}

/* For a sequence with nothing pending. */
static void cut(struct cache *cache, struct sequence *seq, uint32_t n_tokens) {
    seq->n_committed = n_tokens;
    shrink(cache, seq, (uint32_t)div_up(n_tokens, KERN_PAGE_SLOTS));
}

static struct entry *longest_closed(struct cache *cache, uint32_t least_pages) {
    struct entry *oldest = NULL;
    FOR_EACH_ENTRY(entry, cache) {
        if (is_open(entry) || entry->seq.n_pages < least_pages) continue;
        if (!oldest || entry->changed_at < oldest->changed_at) oldest = entry;
    }
    return oldest;
}

static uint32_t common_prefix(const struct sequence *seq, const int32_t *tokens,
                              uint32_t n_tokens) {
    uint32_t count = 0;
    while (count < n_tokens && count < seq->n_committed && seq->tokens[count] == tokens[count])
        count++;
    return count;
}

struct sequence *cache_open(struct cache *cache, struct cache_owner owner, const int32_t *tokens,
                            uint32_t n_tokens, uint32_t *id, struct err *err) {
    struct entry *best = longest_closed(cache, 0);
    if (!best) {
        err_format(err, EMFILE, "%d sequences are open, which is the limit", CACHE_MAX_SEQUENCES);
        return NULL;
    }
    /* The last token is evaluated again, for its logits. Another user's prefix is never used: how
     * much of a prompt is cached would tell what they wrote. */
    uint32_t n_cached = 0, n_usable = (uint32_t)sub_or_zero(n_tokens, 1);
    FOR_EACH_ENTRY(entry, cache) {
        if (is_open(entry) || entry->owner.user != owner.user) continue;
        uint32_t count = common_prefix(&entry->seq, tokens, n_usable);
        /* Starting alike, as with a BOS token, is not worth the loss of another's long prefix. */
        if (count < KERN_PAGE_SLOTS && count < n_usable / 2 && entry->seq.n_pages > 1) continue;
        if (count > n_cached) n_cached = count, best = entry;
    }
    cut(cache, &best->seq, n_cached);
    best->owner = owner;
    best->changed_at = ++cache->clock;
    best->seq.is_background = best->seq.is_evicted = false;
    *id = (uint32_t)(best - cache->entries);
    return &best->seq;
}

struct sequence *cache_find(struct cache *cache, struct cache_owner owner, uint32_t id,
                            struct err *err) {
    if (id < CACHE_MAX_SEQUENCES && cache->entries[id].owner.peer == owner.peer)
        return &cache->entries[id].seq;
    err_format(err, EBADF, "sequence %u is not open", id);
    return NULL;
}

void cache_close(struct cache *cache, struct sequence *seq) {
    struct entry *entry = CONTAINER_OF(seq, struct entry, seq);
    sequence_settle(seq);
    cut(cache, seq, seq->n_committed);
    entry->owner.peer = 0;
    entry->changed_at = ++cache->clock;
}

void cache_close_all(struct cache *cache, struct cache_owner owner) {
    FOR_EACH_ENTRY(entry, cache) {
        if (entry->owner.peer == owner.peer) cache_close(cache, &entry->seq);
    }
}

static bool yields_to(const struct entry *entry, const struct sequence *seq) {
    return !is_open(entry) || (entry->seq.is_background && !seq->is_background);
}

static void take_pages_back(struct cache *cache) {
    struct entry *victim = longest_closed(cache, 1);
    if (victim) { /* a prefix is of use from its start, so it loses its end */
        cut(cache, &victim->seq, (victim->seq.n_pages - 1) * KERN_PAGE_SLOTS);
        return;
    }
    FOR_EACH_ENTRY(entry, cache) {
        if (!entry->seq.is_background || entry->seq.n_pages == 0) continue;
        if (!victim || entry->changed_at > victim->changed_at) victim = entry;
    }
    assert(victim);
    sequence_settle(&victim->seq);
    cut(cache, &victim->seq, 0);
    victim->seq.is_evicted = true;
}

int cache_resize(struct cache *cache, struct sequence *seq, uint32_t n_slots, struct err *err) {
    uint32_t n_pages = (uint32_t)div_up(n_slots, KERN_PAGE_SLOTS), n_others = 0;
    shrink(cache, seq, n_pages);
    if (seq->n_pages == n_pages) return 0;

    FOR_EACH_ENTRY(entry, cache) {
        if (!yields_to(entry, seq) && &entry->seq != seq) n_others += entry->seq.n_pages;
    }
    if (n_others + n_pages > cache->n_pages)
        return err_set(err, ENOSPC,
                       "the KV cache is full: this sequence needs %u of its %u tokens, and others "
                       "hold %u; try again later, or raise --ctx-size",
                       n_slots, cache->n_pages * KERN_PAGE_SLOTS, n_others * KERN_PAGE_SLOTS);

    seq->pages = xrealloc(seq->pages, n_pages, sizeof *seq->pages);
    while (seq->n_pages < n_pages) {
        if (cache->n_free == 0) take_pages_back(cache);
        seq->pages[seq->n_pages++] = cache->free_pages[--cache->n_free];
    }
    return 0;
}

uint32_t cache_n_open(const struct cache *cache) {
    uint32_t count = 0;
    for (int i = 0; i < CACHE_MAX_SEQUENCES; i++) count += is_open(&cache->entries[i]);
    return count;
}
