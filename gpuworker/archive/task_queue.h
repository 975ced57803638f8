/* A thread that runs tasks in order, so that its one caller never waits for a drive. */
#ifndef NTX_GPUWORKER_ARCHIVE_TASK_QUEUE_H
#define NTX_GPUWORKER_ARCHIVE_TASK_QUEUE_H

#include <stdbool.h>
#include <stdint.h>
#include <sys/queue.h>

#include "shared/err.h"

/* The start of a larger struct, which is the queue's from task_submit until task_take. */
struct queued_task {
    void (*run)(struct queued_task *task);
    void (*destroy)(struct queued_task *task);
    STAILQ_ENTRY(queued_task) link;
};

struct task_queue;

struct task_queue *task_queue_new(struct err *err);
void task_queue_free(struct task_queue *queue); /* waits only for a task that is running */

void task_submit(struct task_queue *queue, struct queued_task *task);

/* The oldest task, once it has run. NULL if there is none, or it has not by `until_ns`. */
struct queued_task *task_take(struct task_queue *queue, uint64_t until_ns);

/* Destroys all tasks, whether they have run or not. It does not wait. */
void task_abandon_all(struct task_queue *queue);

#endif
