/* One program's open sequences, and the pages of each kind of state that they hold.
 *
 * What a sequence has stored for good goes into the prefix tree at once, and others of its scope
 * can start from there. They share its whole pages, and copy the ones that they will write in. */
#ifndef NTX_GPUWORKER_STATE_CACHE_H
#define NTX_GPUWORKER_STATE_CACHE_H

#include "gpuworker/state/cursor.h"

enum { CACHE_MAX_SEQUENCES = WORK_MAX_SEQUENCES };

struct cache_owner {
    uint64_t peer; /* not 0 */
    struct prefix_scope scope;
};

struct cache;

/* There is a store for each kind that the layout has, and NULL for the others. */
struct cache *cache_new(const struct state_layout *layout, struct store *const *stores);
void cache_free(struct cache *cache);

/* Opens a sequence, which starts with as many of the first n_tokens - 1 tokens as were cached. Its
 * `*index` is below CACHE_MAX_SEQUENCES. */
struct sequence *cache_open(struct cache *cache, struct cache_owner owner,
                            struct cache_prompt prompt, uint32_t *index, struct err *err);
void cache_close(struct cache *cache, const struct cache_limits *limits, struct sequence *seq);

/* NULL unless that sequence is open, and is the peer's. A peer of 0 stands for any. */
struct sequence *cache_find(struct cache *cache, uint64_t peer, uint32_t index);

/* Gives `seq` pages for exactly its slots, all on the device and its own where it is going to
 * write. If open sequences hold too many, it fails with ENOSPC, and can be tried again. */
int cache_fit(struct cache *cache, const struct cache_limits *limits, struct sequence *seq,
              struct err *err);

/* Around a pass with `n_nodes` of a sequence that fits. A long prompt gets its window's pages only
 * now, which may fail, and room for the checkpoints that are due, if there is any. */
int cache_begin_pass(struct cache *cache, const struct cache_limits *limits, struct sequence *seq,
                     uint32_t n_nodes, struct err *err);
void cache_end_pass(struct cache *cache, const struct cache_limits *limits, struct sequence *seq);

/* Spares a prompt that fits what others have evaluated since it was opened, up to a whole page or
 * a checkpoint, but none of its last `n_last` nodes. One that was opened without tokens takes
 * nothing. It fails only if the device does, which leaves the sequence torn. */
int cache_catch_up(struct sequence *seq, uint32_t n_last, struct err *err);

struct state_pool *cache_pool(struct cache *cache);
const struct prefix_cursor *cache_cursor(struct sequence *seq);

/* NULL for a kind that the layout lacks. */
struct pages *cache_pages(const struct cache *cache, enum state_kind kind);

uint32_t cache_n_open(const struct cache *cache);

#endif
