/* Threads that share out a loop. The caller works too, and waits only for items that another thread
 * has begun, so a thread that gets no core holds nothing up. An idle pool uses no CPU time. */
#ifndef NTX_KERNELS_CPU_POOL_H
#define NTX_KERNELS_CPU_POOL_H

#include <stdint.h>

#include "shared/err.h"

enum { POOL_MAX_THREADS = 1024, CACHE_LINE = 64 };

struct pool;

/* n_threads counts the caller. */
struct pool *pool_new(unsigned n_threads, struct err *err);
void pool_free(struct pool *pool);
unsigned pool_n_threads(const struct pool *pool);

/* Calls `work` on ranges that together cover 0 to n_items, and returns when all are done. One
 * thread at a time may call it. */
void pool_run(struct pool *pool, uint32_t n_items,
              void (*work)(const void *job, uint32_t begin, uint32_t end), const void *job);

/* Has another of the pool's threads call `work` on item 0, and returns at once. Before the pool
 * gets any more to do, pool_finish must have waited for that. */
void pool_start(struct pool *pool, void (*work)(const void *job, uint32_t begin, uint32_t end),
                const void *job);
void pool_finish(struct pool *pool);

#endif
