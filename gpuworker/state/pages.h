/* Where each page of a KV cache is: in a frame of the store, in host memory, or lost.
 *
 * Open sequences use pages, and closed ones keep them. A page that is only kept is idle. When
 * frames are short the longest idle ones spill to host memory, and when that is short too they are
 * lost. But the pages of the last few sequences to close stay in their frames instead, even at the
 * weights' expense. */
#ifndef NTX_GPUWORKER_STATE_PAGES_H
#define NTX_GPUWORKER_STATE_PAGES_H

#include <sys/queue.h>

#include "gpuworker/state/store.h"

#define PAGE_NO_FRAME UINT32_MAX

enum { PAGES_RECENT_CLOSES = 4 };

struct page { /* others only read it */
    uint32_t n_users, n_keepers;
    uint32_t frame;
    void *saved;        /* if it has spilled */
    uint64_t closed_at; /* by the count of closes, when it was last kept */
    TAILQ_ENTRY(page) link;
};

static inline bool page_is_placed(const struct page *page) {
    return page->frame != PAGE_NO_FRAME;
}

static inline bool page_is_lost(const struct page *page) {
    return !page_is_placed(page) && !page->saved;
}

struct page_limits {
    uint32_t n_frames;
    uint32_t n_spare; /* the frames that cost no weight its place */
    uint32_t n_idle;  /* in frames */
    uint32_t n_saved;
};

struct page_counts {
    uint32_t n_used, n_idle; /* in frames */
    uint32_t n_saved;
};

struct pages;

struct pages *pages_new(struct store *store);
void pages_free(struct pages *pages); /* once no page is left */

struct page_counts pages_count(const struct pages *pages);

/* A page with one user, and no frame yet. */
struct page *page_new(void);

/* A page is freed when the last of its users has left and the last of its keepers has forgotten it.
 * Only a user keeps, and nobody starts to use a page that is lost. */
void page_use(struct pages *pages, struct page *page);
void page_leave(struct pages *pages, struct page *page);
void page_forget(struct pages *pages, struct page *page);

/* For a sequence that closes: it keeps its pages in place of using them. */
void pages_keep(struct pages *pages, struct page **list, uint32_t count);

/* Gives a frame to each that lacks one, with what had spilled. The limit must leave that many
 * beside the used pages. On failure, some may have got one. */
int pages_place(struct pages *pages, const struct page_limits *limits, struct page **list,
                uint32_t count, struct err *err);

/* Swaps a placed page for one with the same contents that nobody else has. If it has other users,
 * the limit must leave a frame. */
int page_unshare(struct pages *pages, const struct page_limits *limits, struct page **page,
                 struct err *err);

/* From now on at most `n_most` are in host memory, whatever the limits say and however lately they
 * were kept. The store's lender may call this. */
void pages_cap_spill(struct pages *pages, uint32_t n_most);

/* Sends away idle pages that are beyond the limits, moves the rest together, and shrinks the store,
 * though not below `n_least` frames. Returns 1 if it stopped early, because `until_ns` had come. */
int pages_trim(struct pages *pages, const struct page_limits *limits, uint32_t n_least,
               uint64_t until_ns, struct err *err);

#endif
