/* Threads for work that would block the loop. libuv has one pool of four for everything; with two
 * of our own, reads never queue behind reservations. */
#ifndef NTX_IOSERVER_POOL_H
#define NTX_IOSERVER_POOL_H

#include <uv.h>

#include "ioserver/queue.h"
#include "shared/err.h"

enum { POOL_MAX_THREADS = 16 };

struct pool_job {
    void (*run)(struct pool_job *job);     /* on a thread of the pool */
    void (*on_done)(struct pool_job *job); /* afterwards, on the loop */
    struct queue_link link;
};

struct pool;

/* `name` shows in top and perf, and must stay valid. Only the loop's thread may call these
 * functions. */
struct pool *pool_open(uv_loop_t *loop, const char *name, int n_threads, struct err *err);

/* No job may be unfinished. The loop must run once more to free the pool. */
void pool_close(struct pool *pool);

/* Jobs start in the order submitted, and keep the loop alive until they are done. */
void pool_submit(struct pool *pool, struct pool_job *job);

#endif
