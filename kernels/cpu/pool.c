#include "kernels/cpu/pool.h"

#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "shared/util.h"

enum {
    SPIN_NS = 200000, /* bridges the gaps between a pass's operations; waking takes some 50 us */
    PAUSES = 32,      /* between two looks at the clock */
    CLOSING = -1,     /* in place of a number of unclaimed items */
};

/* A number that threads wait on. All accesses are sequentially consistent: a sleeper counts itself
 * and then reads the value, a writer does the reverse, so one of them sees the other. */
struct counter {
    atomic_int value, n_sleepers;
    char padding[CACHE_LINE];
};

struct pool {
    /* Written before `unclaimed` is raised, and read only while holding unfinished items. */
    void (*work)(const void *job, uint32_t begin, uint32_t end);
    const void *job;
    uint32_t n_items;
    unsigned n_threads, n_started;
    struct counter unclaimed, unfinished;
    pthread_t threads[];
};

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* Waits for the counter to be zero, or not to be. One who waits for work offers its core to others
 * meanwhile; the caller does not, as it might not get it back for a whole time slice. */
static void await(struct counter *counter, bool until_zero) {
    uint64_t deadline_ns = 0;
    for (unsigned turn = 1;; turn++) {
        int seen = counter->value;
        if ((seen == 0) == until_zero) return;
        relax();
        if (turn % PAUSES) continue;
        if (!deadline_ns) deadline_ns = now_ns() + SPIN_NS;
        if (now_ns() < deadline_ns) {
            if (!until_zero) sched_yield();
            continue;
        }
        counter->n_sleepers++;
        syscall(SYS_futex, &counter->value, FUTEX_WAIT_PRIVATE, seen, NULL, NULL, 0);
        counter->n_sleepers--;
        deadline_ns = 0;
    }
}

static void wake(struct counter *counter, int n_wanted) {
    if (counter->n_sleepers)
        syscall(SYS_futex, &counter->value, FUTEX_WAKE_PRIVATE, n_wanted, NULL, NULL, 0);
}

/* Ranges start long, for the prefetcher, and shrink, so that all threads end together. A claim
 * depends on nothing but the number that it replaces, so it is good for whichever job is current.
 */
static void work_while_unclaimed(struct pool *pool) {
    for (int left = pool->unclaimed.value; left > 0;) {
        int count = (int)div_up((unsigned)left, UINT64_C(2) * pool->n_threads);
        if (!atomic_compare_exchange_weak(&pool->unclaimed.value, &left, left - count)) continue;
        uint32_t begin = pool->n_items - (uint32_t)left;
        pool->work(pool->job, begin, begin + (uint32_t)count);
        if (atomic_fetch_sub(&pool->unfinished.value, count) == count) wake(&pool->unfinished, 1);
        left = pool->unclaimed.value;
    }
}

static void *serve(void *argument) {
    struct pool *pool = argument;
    pthread_setname_np(pthread_self(), "ntx-kernels");
    while (pool->unclaimed.value != CLOSING) {
        work_while_unclaimed(pool);
        await(&pool->unclaimed, false);
    }
    return NULL;
}

void pool_run(struct pool *pool, uint32_t n_items,
              void (*work)(const void *job, uint32_t begin, uint32_t end), const void *job) {
    if (n_items <= 1 || pool->n_threads == 1) {
        work(job, 0, n_items);
        return;
    }
    pool->work = work;
    pool->job = job;
    pool->n_items = n_items;
    pool->unfinished.value = (int)n_items;
    pool->unclaimed.value = (int)n_items;
    wake(&pool->unclaimed, (int)n_items - 1);
    work_while_unclaimed(pool);
    await(&pool->unfinished, true);
}

struct pool *pool_new(unsigned n_threads, struct err *err) {
    if (n_threads < 1 || n_threads > POOL_MAX_THREADS) {
        err_format(err, EINVAL, "cannot use %u threads: the limit is %d", n_threads,
                   POOL_MAX_THREADS);
        return NULL;
    }
    struct pool *pool = xcalloc(1, sizeof *pool + n_threads * sizeof *pool->threads);
    pool->n_threads = n_threads;
    for (; pool->n_started < n_threads - 1; pool->n_started++) {
        int code = pthread_create(&pool->threads[pool->n_started], NULL, serve, pool);
        if (code == 0) continue;
        err_format(err, code, "cannot start %u threads: %s", n_threads, strerror(code));
        pool_free(pool);
        return NULL;
    }
    return pool;
}

void pool_free(struct pool *pool) {
    if (!pool) return;
    pool->unclaimed.value = CLOSING;
    wake(&pool->unclaimed, INT_MAX);
    for (unsigned i = 0; i < pool->n_started; i++) pthread_join(pool->threads[i], NULL);
    free(pool);
}

unsigned pool_n_threads(const struct pool *pool) {
    return pool->n_threads;
}
