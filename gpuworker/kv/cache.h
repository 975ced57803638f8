/* Who holds which page of the KV cache. A closed sequence keeps its pages and its tokens until they
 * are needed, so that its user's next prompt can start from it. This touches no device. */
#ifndef NTX_GPUWORKER_KV_CACHE_H
#define NTX_GPUWORKER_KV_CACHE_H

#include <stdint.h>
#include <sys/types.h>

#include "gpuworker/kv/sequence.h"

enum { CACHE_MAX_SEQUENCES = 256 };

struct cache_owner {
    uint64_t peer; /* not 0 */
    uid_t user;
};

struct cache;

struct cache *cache_new(uint32_t n_pages);
void cache_free(struct cache *cache);

/* Opens a sequence, which starts with as many of the first n_tokens - 1 tokens as were cached. */
struct sequence *cache_open(struct cache *cache, struct cache_owner owner, const int32_t *tokens,
                            uint32_t n_tokens, uint32_t *id, struct err *err);
struct sequence *cache_find(struct cache *cache, struct cache_owner owner, uint32_t id,
                            struct err *err);
void cache_close(struct cache *cache, struct sequence *seq);
void cache_close_all(struct cache *cache, struct cache_owner owner);

/* Gives `seq` pages for exactly `n_slots`. If none is free they come from the longest closed
 * sequences, and then, unless `seq` is one too, by evicting the youngest in the background. Fails,
 * changing nothing, if the others hold too many. */
int cache_resize(struct cache *cache, struct sequence *seq, uint32_t n_slots, struct err *err);

uint32_t cache_n_open(const struct cache *cache);

#endif
