#include "ioserver/thread_pool.h"

#include <assert.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "shared/util.h"

enum { STACK_BYTES = 512 << 10 };

struct thread_pool {
    const char *name;
    uv_async_t wake_loop;
    size_t n_unfinished;
    pthread_t threads[THREAD_POOL_MAX_THREADS];
    int n_threads;

    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t has_work;
    struct queue waiting, finished;
    bool is_closing;
};

static void *work(void *argument) {
    struct thread_pool *pool = argument;
    pthread_setname_np(pthread_self(), pool->name); /* naming another takes a write to /proc */
    pthread_mutex_lock(&pool->lock);
    while (!pool->is_closing) {
        struct queue_link *link = queue_pop(&pool->waiting);
        if (!link) {
            pthread_cond_wait(&pool->has_work, &pool->lock);
            continue;
        }
        pthread_mutex_unlock(&pool->lock);
        struct thread_pool_job *job = CONTAINER_OF(link, struct thread_pool_job, link);
        job->run(job);
        pthread_mutex_lock(&pool->lock);
        queue_push(&pool->finished, link);
        uv_async_send(&pool->wake_loop);
    }
    pthread_mutex_unlock(&pool->lock);
    return NULL;
}

static void on_finished(uv_async_t *handle) {
    struct thread_pool *pool = handle->data;
    pthread_mutex_lock(&pool->lock);
    struct queue finished = pool->finished;
    pool->finished = (struct queue){0};
    pthread_mutex_unlock(&pool->lock);

    for (struct queue_link *link; (link = queue_pop(&finished));) {
        struct thread_pool_job *job = CONTAINER_OF(link, struct thread_pool_job, link);
        if (--pool->n_unfinished == 0) uv_unref((uv_handle_t *)handle);
        job->on_done(job);
    }
}

void thread_pool_submit(struct thread_pool *pool, struct thread_pool_job *job) {
    if (pool->n_unfinished++ == 0) uv_ref((uv_handle_t *)&pool->wake_loop);
    pthread_mutex_lock(&pool->lock);
    queue_push(&pool->waiting, &job->link);
    pthread_mutex_unlock(&pool->lock);
    pthread_cond_signal(&pool->has_work);
}

/* Returns an errno. Under a limit on threads, fewer than were asked for still do the work. */
static int start_threads(struct thread_pool *pool, int n_threads) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    int code = 0;
    while (pool->n_threads < n_threads && code == 0) {
        code = pthread_create(&pool->threads[pool->n_threads], &attributes, work, pool);
        if (code == 0) pool->n_threads++;
    }
    pthread_attr_destroy(&attributes);
    return pool->n_threads > 0 ? 0 : code;
}

struct thread_pool *thread_pool_open(uv_loop_t *loop, const char *name, int n_threads,
                                     struct err *err) {
    assert(n_threads > 0 && n_threads <= THREAD_POOL_MAX_THREADS);
    struct thread_pool *pool = xcalloc(1, sizeof *pool);
    int code = -uv_async_init(loop, &pool->wake_loop, on_finished);
    if (code == 0) {
        pool->name = name;
        pool->wake_loop.data = pool;
        uv_unref((uv_handle_t *)&pool->wake_loop);
        pthread_mutex_init(&pool->lock, NULL);
        pthread_cond_init(&pool->has_work, NULL);
        code = start_threads(pool, n_threads);
        if (code == 0) return pool;
        thread_pool_close(pool);
    } else {
        free(pool);
    }
    err_format(err, code, "cannot start a thread: %s", strerror(code));
    return NULL;
}

static void on_closed(uv_handle_t *handle) {
    free(handle->data);
}

void thread_pool_close(struct thread_pool *pool) {
    if (!pool) return;
    assert(pool->n_unfinished == 0);
    pthread_mutex_lock(&pool->lock);
    pool->is_closing = true;
    pthread_mutex_unlock(&pool->lock);
    pthread_cond_broadcast(&pool->has_work);
    for (int i = 0; i < pool->n_threads; i++) pthread_join(pool->threads[i], NULL);
    pthread_cond_destroy(&pool->has_work);
    pthread_mutex_destroy(&pool->lock);
    uv_close((uv_handle_t *)&pool->wake_loop, on_closed);
}
