#include "kernels/cpu/pool.h"

#include <errno.h>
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
    GREEDY_NS = 20000, /* bridges the gaps within an operation, without a system call */
    CALLER_SPIN_NS = 200000,
    HELPER_SPIN_NS = 1000000, /* bridges a few layers that a GPU does alone; waking takes 50 us */
    PAUSES = 32,              /* between two looks at the clock */
};

/* A number that threads wait on. All accesses are sequentially consistent: a sleeper counts itself
 * and then reads the value, a writer does the reverse, so one of them sees the other. */
struct counter {
    atomic_int value, n_sleepers;
    char padding[CACHE_LINE];
};

struct pool_task {
    void (*work)(const void *job, uint32_t begin, uint32_t end); /* NULL: the pool closes */
    const void *job;
    uint32_t n_items, n_ranges;
};

struct pool {
    struct pool_task
        task; /* written before `unclaimed` is raised; read only with a range unfinished */
    struct counter unclaimed, unfinished; /* ranges; claims that come too late go below zero */
    unsigned n_threads, n_started;
    pthread_t threads[];
};

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* A helper waits for the counter to be above zero, and soon offers its core to others meanwhile.
 * The caller waits for the opposite, and does not: it might lose the core for a whole time slice.
 */
static void await(struct counter *counter, bool is_helper) {
    uint64_t start_ns = 0;
    for (unsigned turn = 1;; turn++) {
        int seen = counter->value;
        if ((seen > 0) == is_helper) return;
        relax();
        if (turn % PAUSES) continue;
        if (!start_ns) start_ns = now_ns();
        uint64_t waited_ns = now_ns() - start_ns;
        if (waited_ns < (is_helper ? HELPER_SPIN_NS : CALLER_SPIN_NS)) {
            if (is_helper && waited_ns > GREEDY_NS) sched_yield();
            continue;
        }
        counter->n_sleepers++;
        syscall(SYS_futex, &counter->value, FUTEX_WAIT_PRIVATE, seen, NULL, NULL, 0);
        counter->n_sleepers--;
        start_ns = 0;
    }
}

static void wake(struct counter *counter, int n_wanted) {
    if (counter->n_sleepers)
        syscall(SYS_futex, &counter->value, FUTEX_WAKE_PRIVATE, n_wanted, NULL, NULL, 0);
}

/* Ranges start long, for the prefetcher, and shrink, so that all threads end together: each round
 * has one for every thread, and takes half of what is left. */
static uint32_t range_length(uint32_t n_left, unsigned n_threads) {
    return (uint32_t)div_up(n_left, UINT64_C(2) * n_threads);
}

static uint32_t count_ranges(uint32_t n_left, unsigned n_threads) {
    uint32_t count = 0;
    for (; n_left > n_threads; count += n_threads)
        n_left -= n_threads * range_length(n_left, n_threads);
    return count + n_left;
}

static void work_on_range(const struct pool_task *task, unsigned n_threads, uint32_t index) {
    uint32_t n_left = task->n_items;
    for (; index >= n_threads; index -= n_threads)
        n_left -= n_threads * range_length(n_left, n_threads);
    uint32_t length = range_length(n_left, n_threads);
    uint32_t begin = task->n_items - n_left + index * length;
    task->work(task->job, begin, begin + length);
}

/* A claim is one subtraction, which unlike an exchange never has to be tried again when all threads
 * come at once. It is good for whichever task is current, and that cannot end before this thread
 * has reported. Returns false if the pool closes. */
static bool work_while_unclaimed(struct pool *pool) {
    int claim = pool->unclaimed.value--, n_done = 0;
    if (claim <= 0) return true;
    struct pool_task task = pool->task;
    if (!task.work) return false;
    for (; claim > 0; claim = pool->unclaimed.value--, n_done++)
        work_on_range(&task, pool->n_threads, task.n_ranges - (uint32_t)claim);
    if (atomic_fetch_sub(&pool->unfinished.value, n_done) == n_done) wake(&pool->unfinished, 1);
    return true;
}

static void *serve(void *argument) {
    struct pool *pool = argument;
    pthread_setname_np(pthread_self(), "ntx-kernels");
    do await(&pool->unclaimed, true);
    while (work_while_unclaimed(pool));
    return NULL;
}

static void announce(struct pool *pool, struct pool_task task) {
    pool->task = task;
    pool->unfinished.value = (int)task.n_ranges;
    pool->unclaimed.value = (int)task.n_ranges;
    wake(&pool->unclaimed, (int)task.n_ranges - 1); /* the caller takes one */
}

void pool_run(struct pool *pool, uint32_t n_items,
              void (*work)(const void *job, uint32_t begin, uint32_t end), const void *job) {
    if (n_items <= 1 || pool->n_threads == 1) {
        work(job, 0, n_items);
        return;
    }
    announce(pool, (struct pool_task){work, job, n_items, count_ranges(n_items, pool->n_threads)});
    work_while_unclaimed(pool);
    await(&pool->unfinished, false);
}

void pool_start(struct pool *pool, void (*work)(const void *job, uint32_t begin, uint32_t end),
                const void *job) {
    announce(pool, (struct pool_task){work, job, 1, 1});
    wake(&pool->unclaimed, 1);
}

void pool_finish(struct pool *pool) {
    await(&pool->unfinished, false);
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
    announce(pool, (struct pool_task){.n_ranges = pool->n_threads});
    for (unsigned i = 0; i < pool->n_started; i++) pthread_join(pool->threads[i], NULL);
    free(pool);
}

unsigned pool_n_threads(const struct pool *pool) {
    return pool->n_threads;
}
