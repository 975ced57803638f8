/* The requests with a body that are under way. What takes time in proportion to a request runs on
 * libuv's thread pool, so that a large one holds up nobody: parsing, rendering, tokenizing,
 * compiling its grammar, and writing a large response. The rest is done on the loop. */
#ifndef NTX_FRONTEND_SERVER_HTTP_QUEUE_H
#define NTX_FRONTEND_SERVER_HTTP_QUEUE_H

#include <sys/queue.h>
#include <uv.h>

#include "frontend/server/api/api.h"
#include "frontend/server/http/exchange.h"
#include "frontend/server/http/unloader.h"
#include "frontend/server/models/registry.h"

enum { QUEUE_MAX_CHOICES = 256 }; /* running or waiting */

struct request_queue {
    uv_loop_t *loop;
    struct model *model; /* the only one, with its unloader; or else */
    struct unloader *unloader;
    struct registry *registry; /* that has those which requests name */

    TAILQ_HEAD(, queued_request) list; /* in order of arrival */
    uint32_t n_choices;                /* a request counts as one until it has been read */
    uint32_t n_shed_choices;           /* of those that wait without their grammars */
    uint32_t n_large, n_grammars;      /* see queue.c */
};

/* Then set the model and its unloader, or the registry. */
void queue_init(struct request_queue *queue, uv_loop_t *loop);

/* Takes over `body`, and answers the exchange now or later. */
void queue_add(struct request_queue *queue, struct exchange *exchange, enum api_route route,
               struct buffer body, uint64_t salt);

/* Answers them all with `error`. Those on the thread pool stay in the list until it lets go. */
void queue_fail(struct request_queue *queue, const struct api_error *error);

#endif
