/* Threads for work that would block the loop. libuv has one pool of four for everything; with two
 * of our own, reads never queue behind reservations. */
#ifndef NTX_IOSERVER_THREAD_POOL_H
#define NTX_IOSERVER_THREAD_POOL_H

#include <uv.h>

#include "ioserver/queue.h"
#include "shared/err.h"

enum { THREAD_POOL_MAX_THREADS = 16 };

struct thread_pool_job {
    void (*run)(struct thread_pool_job *job);     /* on a thread of the pool */
    void (*on_done)(struct thread_pool_job *job); /* afterwards, on the loop */
    struct queue_link link;
};

struct thread_pool;

/* `name` shows in top and perf, and must stay valid. Only the loop's thread may call these
 * functions. */
struct thread_pool *thread_pool_open(uv_loop_t *loop, const char *name, int n_threads,
                                     struct err *err);

/* No job may be unfinished. The loop must run once more to free the pool. */
void thread_pool_close(struct thread_pool *pool);

/* Jobs start in the order submitted, and keep the loop alive until they are done. */
void thread_pool_submit(struct thread_pool *pool, struct thread_pool_job *job);

#endif
