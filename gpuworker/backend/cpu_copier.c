#include "gpuworker/backend/cpu_copier.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "shared/util.h"

enum { QUEUE_SLOTS = 1024 };

struct copy {
    void *to;
    const void *from; /* NULL for the time */
    size_t size;
};

struct copier {
    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t pushed, finished;
    uint64_t n_pushed, n_finished;
    bool closing;
    struct copy queue[QUEUE_SLOTS];
};

static void *serve(void *argument) {
    struct copier *c = argument;
    pthread_setname_np(pthread_self(), "ntx-copy");
    pthread_mutex_lock(&c->lock);
    while (c->n_finished < c->n_pushed || !c->closing) {
        if (c->n_finished == c->n_pushed) {
            pthread_cond_wait(&c->pushed, &c->lock);
            continue;
        }
        struct copy copy = c->queue[c->n_finished % QUEUE_SLOTS];
        pthread_mutex_unlock(&c->lock);
        memcpy(copy.to, copy.from ? copy.from : &(uint64_t){now_ns()}, copy.size);
        pthread_mutex_lock(&c->lock);
        c->n_finished++;
        pthread_cond_signal(&c->finished);
    }
    pthread_mutex_unlock(&c->lock);
    return NULL;
}

struct copier *copier_new(struct err *err) {
    struct copier *c = xcalloc(1, sizeof *c);
    c->lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    c->pushed = c->finished = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
    int code = pthread_create(&c->thread, NULL, serve, c);
    if (code == 0) return c;
    err_format(err, code, "cannot start the copy thread: %s", strerror(code));
    free(c);
    return NULL;
}

void copier_free(struct copier *c) {
    if (!c) return;
    pthread_mutex_lock(&c->lock);
    c->closing = true;
    pthread_cond_signal(&c->pushed);
    pthread_mutex_unlock(&c->lock);
    pthread_join(c->thread, NULL);
    free(c);
}

uint64_t copier_push(struct copier *c, void *to, const void *from, size_t size) {
    pthread_mutex_lock(&c->lock);
    while (c->n_pushed - c->n_finished == QUEUE_SLOTS) pthread_cond_wait(&c->finished, &c->lock);
    c->queue[c->n_pushed % QUEUE_SLOTS] = (struct copy){to, from, size};
    uint64_t number = ++c->n_pushed;
    pthread_mutex_unlock(&c->lock);
    pthread_cond_signal(&c->pushed);
    return number;
}

uint64_t copier_push_stamp(struct copier *c, uint64_t *time_ns) {
    return copier_push(c, time_ns, NULL, sizeof *time_ns);
}

bool copier_reached(struct copier *c, uint64_t number) {
    pthread_mutex_lock(&c->lock);
    bool reached = c->n_finished >= number;
    pthread_mutex_unlock(&c->lock);
    return reached;
}

void copier_await(struct copier *c, uint64_t number) {
    pthread_mutex_lock(&c->lock);
    while (c->n_finished < number) pthread_cond_wait(&c->finished, &c->lock);
    pthread_mutex_unlock(&c->lock);
}
