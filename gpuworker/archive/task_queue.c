#include "gpuworker/archive/task_queue.h"

#include <stdlib.h>
#include <uv.h>

#include "shared/util.h"

STAILQ_HEAD(task_list, queued_task);

struct task_queue {
    uv_thread_t thread;
    uv_mutex_t lock; /* guards the rest */
    uv_cond_t changed;
    struct task_list waiting, done;
    struct queued_task *running; /* NULL once it is abandoned */
    bool is_stopping;
};

static struct queued_task *pop(struct task_list *list) {
    struct queued_task *task = STAILQ_FIRST(list);
    if (task) STAILQ_REMOVE_HEAD(list, link);
    return task;
}

static void run_tasks(void *context) {
    struct task_queue *q = context;
    uv_mutex_lock(&q->lock);
    while (!q->is_stopping) {
        struct queued_task *task = q->running = pop(&q->waiting);
        if (!task) {
            uv_cond_wait(&q->changed, &q->lock);
            continue;
        }
        uv_mutex_unlock(&q->lock);
        task->run(task);
        uv_mutex_lock(&q->lock);
        if (q->running)
            STAILQ_INSERT_TAIL(&q->done, task, link);
        else
            task->destroy(task);
        uv_cond_broadcast(&q->changed);
    }
    uv_mutex_unlock(&q->lock);
}

static void destroy(struct task_queue *q) {
    uv_cond_destroy(&q->changed);
    uv_mutex_destroy(&q->lock);
    free(q);
}

struct task_queue *task_queue_new(struct err *err) {
    struct task_queue *q = xcalloc(1, sizeof *q);
    uv_mutex_init(&q->lock);
    uv_cond_init(&q->changed);
    STAILQ_INIT(&q->waiting);
    STAILQ_INIT(&q->done);
    int status = uv_thread_create(&q->thread, run_tasks, q);
    if (status == 0) return q;
    err_format(err, -status, "cannot start a thread: %s", uv_strerror(status));
    destroy(q);
    return NULL;
}

void task_queue_free(struct task_queue *q) {
    if (!q) return;
    task_abandon_all(q);
    uv_mutex_lock(&q->lock);
    q->is_stopping = true;
    uv_cond_broadcast(&q->changed);
    uv_mutex_unlock(&q->lock);
    uv_thread_join(&q->thread);
    destroy(q);
}

void task_submit(struct task_queue *q, struct queued_task *task) {
    uv_mutex_lock(&q->lock);
    STAILQ_INSERT_TAIL(&q->waiting, task, link);
    uv_cond_broadcast(&q->changed);
    uv_mutex_unlock(&q->lock);
}

struct queued_task *task_take(struct task_queue *q, uint64_t until_ns) {
    uv_mutex_lock(&q->lock);
    for (uint64_t now; STAILQ_EMPTY(&q->done) && (q->running || !STAILQ_EMPTY(&q->waiting)) &&
                       (now = now_ns()) < until_ns;)
        uv_cond_timedwait(&q->changed, &q->lock, min_u64(until_ns - now, INT64_MAX));
    struct queued_task *task = pop(&q->done);
    uv_mutex_unlock(&q->lock);
    return task;
}

void task_abandon_all(struct task_queue *q) {
    uv_mutex_lock(&q->lock);
    STAILQ_CONCAT(&q->done, &q->waiting);
    for (struct queued_task *task; (task = pop(&q->done));) task->destroy(task);
    q->running = NULL;
    uv_mutex_unlock(&q->lock);
}
