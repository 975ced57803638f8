/* A first-in, first-out list of things that embed a link. All zeros is an empty one. */
#ifndef NTX_IOSERVER_QUEUE_H
#define NTX_IOSERVER_QUEUE_H

#include <stddef.h>

struct queue_link {
    struct queue_link *next;
};

struct queue {
    struct queue_link *first, *last;
};

static inline void queue_push(struct queue *queue, struct queue_link *link) {
    link->next = NULL;
    if (queue->first)
        queue->last->next = link;
    else
        queue->first = link;
    queue->last = link;
}

/* NULL if the queue is empty. */
static inline struct queue_link *queue_pop(struct queue *queue) {
    struct queue_link *link = queue->first;
    if (link) queue->first = link->next;
    return link;
}

#endif
