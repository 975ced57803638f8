#include "gpuworker/state/cache.h"

#include <assert.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "gpuworker/state/prefix_tree.h"
#include "shared/util.h"

struct entry {
    struct sequence seq;
    struct page **pages;      /* whose frames seq.pages lists */
    struct cache_owner owner; /* peer 0 unless it is open */
    uint64_t opened_at;       /* by the count of opens */
    bool takes_from_others;
};

struct cache {
    struct store *store;
    struct pages *pages;
    struct entry entries[CACHE_MAX_SEQUENCES];
    uint32_t n_open;
    uint64_t n_opens;
    struct prefix_list shelf;
};

#define FOR_EACH_ENTRY(entry, cache)                                                               \
    for (struct entry * (entry) = (cache)->entries;                                                \
         (entry) < (cache)->entries + CACHE_MAX_SEQUENCES; (entry)++)

static struct entry *entry_of(struct sequence *seq) {
    return CONTAINER_OF(seq, struct entry, seq);
}

static void shorten(struct cache *cache, struct entry *entry, uint32_t n_pages) {
    while (entry->seq.n_pages > n_pages)
        page_leave(cache->pages, entry->pages[--entry->seq.n_pages]);
}

static void make_space(struct entry *entry, uint32_t n_pages) {
    entry->pages = xrealloc(entry->pages, n_pages, sizeof(struct page *));
    entry->seq.pages = xrealloc(entry->seq.pages, n_pages, sizeof *entry->seq.pages);
}

static void list_frames(struct entry *entry) {
    for (uint32_t i = 0; i < entry->seq.n_pages; i++) entry->seq.pages[i] = entry->pages[i]->frame;
}

struct cache *cache_new(struct store *store) {
    struct cache *cache = xcalloc(1, sizeof *cache);
    cache->store = store;
    cache->pages = pages_new(store);
    return cache;
}

void cache_free(struct cache *cache) {
    if (!cache) return;
    FOR_EACH_ENTRY(entry, cache) {
        if (entry->owner.peer) cache_close(cache, &entry->seq);
    }
    shelf_clear(&cache->shelf, cache->pages);
    pages_free(cache->pages);
    free(cache);
}

/* Sharing */

/* What is stored of it for good. The commit of a tree moves keys and values about, so no pending
 * node of one counts. */
static struct prefix stored_part(const struct entry *entry) {
    const struct sequence *seq = &entry->seq;
    uint32_t n_tokens = seq->n_committed + (sequence_is_chain(seq) ? seq->n_evaluated : 0);
    return (struct prefix){entry->owner.scope, n_tokens, seq->tokens, entry->pages};
}

static void search_all(struct cache *cache, struct search *search) {
    FOR_EACH_ENTRY(entry, cache) {
        struct prefix prefix = stored_part(entry);
        search_in(search, &prefix);
    }
    for (uint32_t i = cache->shelf.count; i-- > 0;) search_in(search, &cache->shelf.prefixes[i]);
}

struct sequence *cache_open(struct cache *cache, struct cache_owner owner, const int32_t *tokens,
                            uint32_t n_tokens, uint32_t *index, struct err *err) {
    if (cache->n_open == CACHE_MAX_SEQUENCES) {
        err_format(err, EMFILE, "%d sequences are open, which is the limit", CACHE_MAX_SEQUENCES);
        return NULL;
    }
    /* The last token is evaluated again, for its logits. */
    struct search search = {owner.scope, (uint32_t)sub_or_zero(n_tokens, 1), .tokens = tokens};
    search_all(cache, &search);

    for (*index = 0; cache->entries[*index].owner.peer;) ++*index;
    struct entry *entry = &cache->entries[*index];
    *entry = (struct entry){
        .owner = owner, .opened_at = cache->n_opens++, .takes_from_others = n_tokens > 0};
    cache->n_open++;
    struct sequence *seq = &entry->seq;
    if (search.n_found == 0) return seq;

    seq->n_committed = search.n_found;
    seq->tokens = xcalloc(search.n_found, sizeof *tokens);
    memcpy(seq->tokens, tokens, search.n_found * sizeof *tokens);
    seq->n_pages = pages_for(search.n_found);
    make_space(entry, seq->n_pages);
    for (uint32_t i = 0; i < seq->n_pages; i++)
        page_use(cache->pages, entry->pages[i] = search.pages[i]);
    return seq;
}

void cache_catch_up(struct cache *cache, struct sequence *seq, uint32_t n_last) {
    struct entry *entry = entry_of(seq);
    uint32_t n_stored = seq->n_committed + seq->n_evaluated;
    uint32_t n_to_beat = (uint32_t)round_up(n_stored + 1, KERN_PAGE_SLOTS) - 1;
    struct search search = {entry->owner.scope, seq->n_committed + seq->n_pending - n_last,
                            seq->tokens, .needs_frames = true, .n_found = n_to_beat};
    if (!entry->takes_from_others || !sequence_is_chain(seq) || search.n_tokens <= n_to_beat)
        return;
    search_all(cache, &search);
    if (!search.pages) return;

    uint32_t n_pages = search.n_found / KERN_PAGE_SLOTS;
    for (uint32_t i = 0; i < n_pages; i++) {
        page_use(cache->pages, search.pages[i]);
        page_leave(cache->pages, entry->pages[i]);
        entry->pages[i] = search.pages[i];
    }
    list_frames(entry);
    seq->n_evaluated = n_pages * KERN_PAGE_SLOTS - seq->n_committed;
}

/* Closing */

/* Leaves the sequence empty. */
static void shelve(struct cache *cache, struct entry *entry) {
    struct sequence *seq = &entry->seq;
    sequence_settle(seq);
    shorten(cache, entry, pages_for(seq->n_committed));
    if (seq->n_committed == 0) return;
    shelf_add(&cache->shelf, cache->pages, stored_part(entry));
    seq->n_committed = seq->n_pages = 0;
    seq->tokens = NULL;
    entry->pages = NULL;
}

void cache_close(struct cache *cache, struct sequence *seq) {
    struct entry *entry = entry_of(seq);
    shelve(cache, entry);
    sequence_fini(seq);
    free(entry->pages);
    *entry = (struct entry){0};
    cache->n_open--;
}

struct sequence *cache_find(struct cache *cache, uint64_t peer, uint32_t index) {
    struct entry *entry = &cache->entries[index];
    return entry->owner.peer && (!peer || entry->owner.peer == peer) ? &entry->seq : NULL;
}

/* Making room */

/* The first of the pages that the sequence will write in. A tree's commit may write in any that has
 * a pending node. */
static uint32_t first_written(const struct entry *entry) {
    return stored_part(entry).n_tokens / KERN_PAGE_SLOTS;
}

/* The frames that the entry needs beyond those that its pages have. `n_users` says by frame how
 * many sequences will go on using it, or is NULL if all of them will. */
static uint32_t n_lacking(const struct entry *entry, const uint32_t *n_users) {
    uint32_t count = 0, n_read = first_written(entry);
    for (uint32_t i = 0; i < entry->seq.n_pages; i++) {
        const struct page *page = entry->pages[i];
        bool is_placed = page_is_placed(page);
        count += !is_placed;
        count += i >= n_read && (is_placed && n_users ? n_users[page->frame] : page->n_users) > 1;
    }
    return count;
}

/* The frames that would be in use if `needy` had its way, and the background had none. */
static uint32_t n_foreground_frames(struct cache *cache, const struct entry *needy) {
    uint32_t *n_users = xcalloc(store_n_frames(cache->store) + 1, sizeof *n_users), count = 0;
    FOR_EACH_ENTRY(entry, cache) {
        for (uint32_t i = 0; !entry->seq.is_background && i < entry->seq.n_pages; i++)
            if (page_is_placed(entry->pages[i])) count += n_users[entry->pages[i]->frame]++ == 0;
    }
    count += n_lacking(needy, n_users);
    free(n_users);
    return count;
}

static void evict_youngest(struct cache *cache) {
    struct entry *victim = NULL;
    FOR_EACH_ENTRY(entry, cache) {
        if (!entry->seq.is_background || entry->seq.n_pages == 0) continue;
        if (!victim || entry->opened_at > victim->opened_at) victim = entry;
    }
    assert(victim);
    shelve(cache, victim);
    victim->seq.is_evicted = true;
}

static int make_room(struct cache *cache, uint32_t n_frames, const struct entry *needy,
                     struct err *err) {
    while (cache_count(cache).n_used + n_lacking(needy, NULL) > n_frames) {
        if (needy->seq.is_background || n_foreground_frames(cache, needy) > n_frames)
            return err_set(err, ENOSPC,
                           "the KV cache is full: it holds %u tokens, %u are in use, and this "
                           "sequence needs %u more; try again when others have ended",
                           n_frames * KERN_PAGE_SLOTS, cache_count(cache).n_used * KERN_PAGE_SLOTS,
                           n_lacking(needy, NULL) * KERN_PAGE_SLOTS);
        evict_youngest(cache);
    }
    return 0;
}

/* The first `n_old` pages hold something. */
static int place_and_unshare(struct cache *cache, const struct page_limits *limits,
                             struct entry *entry, uint32_t n_old, struct err *err) {
    if (make_room(cache, limits->n_frames, entry, err) < 0 ||
        pages_place(cache->pages, limits, entry->pages, n_old, err) < 0)
        return -1;
    for (uint32_t i = first_written(entry); i < n_old; i++) {
        struct page **page = &entry->pages[i];
        bool is_shared = (*page)->n_users + (*page)->n_keepers > 1;
        if (is_shared && page_unshare(cache->pages, limits, page, err) < 0) return -1;
    }
    return pages_place(cache->pages, limits, entry->pages + n_old, entry->seq.n_pages - n_old, err);
}

int cache_fit(struct cache *cache, const struct page_limits *limits, struct sequence *seq,
              struct err *err) {
    struct entry *entry = entry_of(seq);
    uint32_t n_old = pages_for(seq->n_committed + seq->n_evaluated);
    uint32_t n_pages = pages_for(seq->n_committed + seq->n_pending);
    shorten(cache, entry, n_old);
    if (seq->n_evaluated == seq->n_pending) return 0;

    if (n_pages > n_old) make_space(entry, n_pages);
    while (seq->n_pages < n_pages) entry->pages[seq->n_pages++] = page_new();
    int result = place_and_unshare(cache, limits, entry, n_old, err);
    if (result < 0) shorten(cache, entry, n_old);
    list_frames(entry);
    return result;
}

int cache_trim(struct cache *cache, const struct page_limits *limits, uint32_t n_least,
               uint64_t until_ns, struct err *err) {
    int result = pages_trim(cache->pages, limits, n_least, until_ns, err);
    FOR_EACH_ENTRY(entry, cache) list_frames(entry);
    return result;
}

void cache_cap_spill(struct cache *cache, uint32_t n_most) {
    pages_cap_spill(cache->pages, n_most);
}

uint32_t cache_n_open(const struct cache *cache) {
    return cache->n_open;
}

struct page_counts cache_count(const struct cache *cache) {
    return pages_count(cache->pages);
}
