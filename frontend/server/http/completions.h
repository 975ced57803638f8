/* The completion requests that are under way. Each is parsed, rendered and tokenized on libuv's
 * thread pool, so that a large one holds up nobody, and then answered on the loop. */
#ifndef NTX_FRONTEND_SERVER_HTTP_COMPLETIONS_H
#define NTX_FRONTEND_SERVER_HTTP_COMPLETIONS_H

#include <sys/queue.h>
#include <uv.h>

#include "frontend/server/api/openai.h"
#include "frontend/server/http/exchange.h"
#include "frontend/server/http/unloader.h"

enum { COMPLETIONS_MAX_CHOICES = 256 }; /* running or waiting */

/* Set the first three, and leave the rest zero. */
struct completions {
    uv_loop_t *loop;
    struct openai *openai;
    struct unloader *unloader;

    LIST_HEAD(, completion) list;
    uint32_t n_choices; /* a request counts as one until it has been read */
};

/* Takes over `body`, and answers the exchange now or later. */
void completions_add(struct completions *all, struct exchange *exchange, enum openai_route route,
                     struct buffer body);

/* Answers them all with `error`. Those on the thread pool stay in the list until it lets go. */
void completions_fail(struct completions *all, const struct openai_error *error);

#endif
