/* Where each page of one kind of state is: in a frame of the store, in host memory, or lost.
 *
 * Open sequences use pages, and the prefix tree keeps them. A page that is only kept is idle. When
 * frames are short the longest idle ones spill to host memory, and when that is short too they are
 * lost. But those of the last few prefixes stay in their frames instead, even at the weights'
 * expense. */
#ifndef NTX_GPUWORKER_STATE_PAGES_H
#define NTX_GPUWORKER_STATE_PAGES_H

#include <sys/queue.h>

#include "gpuworker/state/store.h"

#define PAGE_NO_FRAME UINT32_MAX

struct page { /* others only read it */
    uint32_t n_users, n_keepers;
    uint32_t frame;
    void *saved;              /* if it has spilled */
    uint64_t renewed_at;      /* by the count of pages_renew */
    struct prefix_node *node; /* the tree's to set, if one of its nodes keeps it */
    TAILQ_ENTRY(page) link;
};

static inline bool page_is_placed(const struct page *page) {
    return page->frame != PAGE_NO_FRAME;
}

static inline bool page_is_lost(const struct page *page) {
    return !page_is_placed(page) && !page->saved;
}

/* A sequence's pages from number `first` to before `end`. Zeroed, it is empty. */
struct page_table {
    uint32_t first, end;
    struct page **pages;
};

static inline struct page *page_at(const struct page_table *table, uint32_t index) {
    return table->pages[index - table->first];
}

/* A copy of a part of the table, which neither uses nor keeps the pages. */
struct page_table page_table_slice(const struct page_table *table, uint32_t first, uint32_t end);

struct page_limits {
    uint32_t n_frames;
    uint32_t n_spare; /* the frames that cost no weight its place */
    uint32_t n_idle;  /* in frames */
    uint32_t n_saved;
    uint32_t n_recent; /* prefixes that would rather displace weights than be lost */
};

struct page_counts {
    uint32_t n_frames;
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
void page_keep(struct page *page);
void page_forget(struct pages *pages, struct page *page);

/* One that is lost and still kept, or NULL. */
struct page *pages_first_lost(const struct pages *pages);

/* Counts the table's pages as the most recent prefix. */
void pages_renew(struct pages *pages, const struct page_table *table);

/* Leave the pages before `first`, and those from `end` on, the last one first. */
void pages_leave_start(struct pages *pages, struct page_table *table, uint32_t first);
void pages_leave_end(struct pages *pages, struct page_table *table, uint32_t end);

/* Adds new pages up to `end`, with frames. On failure it adds none. */
int pages_extend(struct pages *pages, const struct page_limits *limits, struct page_table *table,
                 uint32_t end, struct err *err);

/* Gives a frame to each that lacks one, with what had spilled. ENOSPC means that the limit or the
 * lender has none left. On failure, some may have got one. */
int pages_place(struct pages *pages, const struct page_limits *limits, struct page **list,
                uint32_t count, struct err *err);

/* To a page that is placed, from one that is not lost. */
int page_copy(struct pages *pages, struct page *to, const struct page *from, struct err *err);

/* Between host memory and a page: from one that is not lost, and to one that is placed. */
int page_read(struct pages *pages, const struct page *page, void *to, struct err *err);
int page_write(struct pages *pages, struct page *page, const void *from, struct err *err);

/* Swaps a page for a placed one with the same contents that nobody else has. If there is no frame
 * for a copy and no other user, its keepers go without. */
int page_unshare(struct pages *pages, const struct page_limits *limits, struct page **page,
                 struct err *err);

/* From now on at most `n_most` are in host memory, whatever the limits say and however lately they
 * were kept. The store's lender may call this. */
void pages_cap_spill(struct pages *pages, uint32_t n_most);

/* Sends away the idle pages that are beyond `n_idle`. */
void pages_limit_idle(struct pages *pages, const struct page_limits *limits);

/* Sends away idle pages that are beyond the limits, moves the rest together, and shrinks the store,
 * though not below `n_least` frames. Returns 1 if it stopped early, because `until_ns` had come. */
int pages_trim(struct pages *pages, const struct page_limits *limits, uint32_t n_least,
               uint64_t until_ns, struct err *err);

#endif
