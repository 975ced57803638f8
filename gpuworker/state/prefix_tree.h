/* Runs of tokens whose keys and values are stored, and the shelf on which closed sequences leave
 * theirs for the same user's next prompt. */
#ifndef NTX_GPUWORKER_STATE_PREFIX_TREE_H
#define NTX_GPUWORKER_STATE_PREFIX_TREE_H

#include <sys/types.h>

#include "gpuworker/state/pages.h"

enum { SHELF_MAX_PREFIXES = 256 };

struct prefix_scope {
    uint64_t user, salt;
};

struct prefix {
    struct prefix_scope scope;
    uint32_t n_tokens;
    int32_t *tokens;
    struct page **pages; /* as many as the tokens take */
};

static inline uint32_t pages_for(uint32_t n_tokens) {
    return (n_tokens + KERN_PAGE_SLOTS - 1) / KERN_PAGE_SLOTS;
}

/* The search for the longest stored start of some tokens. */
struct search {
    struct prefix_scope scope;
    uint32_t n_tokens;
    const int32_t *tokens;
    bool needs_frames; /* pages that have spilled do not count */

    uint32_t n_found; /* at first, the length to beat */
    struct page **pages;
};

/* Another user's prefix is never found: how much of a prompt is cached would tell what they wrote.
 */
void search_in(struct search *search, const struct prefix *prefix);

struct prefix_list {
    uint32_t count;
    struct prefix prefixes[SHELF_MAX_PREFIXES]; /* the oldest first */
};

/* Takes over the prefix's arrays, and keeps the pages that were used. Those that it makes needless
 * go, and if the shelf is still full, the oldest. */
void shelf_add(struct prefix_list *shelf, struct pages *pages, struct prefix prefix);
void shelf_clear(struct prefix_list *shelf, struct pages *pages);

#endif
