/* One model's open sequences, and the pages that each holds. Sequences of one user share the pages
 * of a common prefix, whether open or closed; one that is about to write in such a page copies it.
 */
#ifndef NTX_GPUWORKER_STATE_CACHE_H
#define NTX_GPUWORKER_STATE_CACHE_H

#include <stdint.h>
#include <sys/types.h>

#include "gpuworker/state/prefix_tree.h"
#include "gpuworker/state/sequence.h"

enum { CACHE_MAX_SEQUENCES = 256 };

struct cache_owner {
    uint64_t peer; /* not 0 */
    struct prefix_scope scope;
};

struct cache;

struct cache *cache_new(struct store *store);
void cache_free(struct cache *cache);

/* Opens a sequence, which starts with as many of the first n_tokens - 1 tokens as were cached. Its
 * `*index` is below CACHE_MAX_SEQUENCES. */
struct sequence *cache_open(struct cache *cache, struct cache_owner owner, const int32_t *tokens,
                            uint32_t n_tokens, uint32_t *index, struct err *err);
void cache_close(struct cache *cache, struct sequence *seq);

/* NULL unless that sequence is open, and is the peer's. A peer of 0 stands for any. */
struct sequence *cache_find(struct cache *cache, uint64_t peer, uint32_t index);

/* Gives `seq` pages for exactly its slots, all on the device and its own where it is going to
 * write. If open sequences hold too many, it evicts the youngest in the background, unless `seq` is
 * one too; if that would not do, it fails with ENOSPC. */
int cache_fit(struct cache *cache, const struct page_limits *limits, struct sequence *seq,
              struct err *err);

/* Spares a chain that fits those whole pages which others have evaluated since it was opened, but
 * none of its last `n_last` nodes. A sequence that was opened without tokens takes nothing. */
void cache_catch_up(struct cache *cache, struct sequence *seq, uint32_t n_last);

/* pages_trim, with the sequences following their pages. */
int cache_trim(struct cache *cache, const struct page_limits *limits, uint32_t n_least,
               uint64_t until_ns, struct err *err);

void cache_cap_spill(struct cache *cache, uint32_t n_most); /* as pages_cap_spill */

uint32_t cache_n_open(const struct cache *cache);
struct page_counts cache_count(const struct cache *cache);

#endif
