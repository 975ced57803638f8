/* One HTTP request and its response, which is either whole or a stream of server-sent events.
 * Nothing here blocks, and only the loop's thread may call it. */
#ifndef NTX_FRONTEND_SERVER_HTTP_EXCHANGE_H
#define NTX_FRONTEND_SERVER_HTTP_EXCHANGE_H

#include <jansson.h>
#include <stdbool.h>

#include "frontend/server/api/error.h"
#include "frontend/text/buffer.h"

enum {
    EXCHANGE_MAX_BODY_BYTES = 16 << 20,
    EXCHANGE_MAX_TOTAL_BYTES = 256 << 20, /* of the bodies of all the requests under way */
    EXCHANGE_BACKLOG_BYTES = 64 << 10,
    EXCHANGE_KEEP_ALIVE_MS = 3000, /* a stream that is silent for so long gets a comment */
};

enum http_status {
    HTTP_OK = 200,
    HTTP_NO_CONTENT = 204,
    HTTP_UNAUTHORIZED = 401,
    HTTP_FORBIDDEN = 403,
    HTTP_NOT_FOUND = 404,
    HTTP_METHOD_NOT_ALLOWED = 405,
    HTTP_TOO_LARGE = 413,
    HTTP_TOO_MANY_REQUESTS = 429,
    HTTP_CLIENT_LEFT = 499, /* nginx's number; never sent, only counted */
    HTTP_UNAVAILABLE = 503,
    HTTP_STATUS_END = 600,
};

struct exchange;

struct exchange_handler {
    /* The headers have come. Answer now, or else wait for on_body without keeping the exchange. */
    void (*on_head)(void *context, struct exchange *exchange);
    /* Takes over `body`. Answer now, or call exchange_watch and answer later. */
    void (*on_body)(void *context, struct exchange *exchange, struct buffer body);
    /* An exchange is over, for whatever reason. */
    void (*on_done)(void *context, unsigned status);
    void *context;
};

/* Neither is called once the answer is complete. */
struct exchange_watcher {
    void (*on_gone)(void *context);    /* the client has left, and the handle is invalid */
    void (*on_drained)(void *context); /* a stream's backlog has been sent */
    void *context;
};
void exchange_watch(struct exchange *exchange, const struct exchange_watcher *watcher);

const char *exchange_method(const struct exchange *exchange);
const char *exchange_path(const struct exchange *exchange); /* decoded, without the query */
const char *exchange_header(const struct exchange *exchange, const char *name); /* or NULL */

/* For the response, before it begins. `name` must be a constant; the value is copied. */
void exchange_add_header(struct exchange *exchange, const char *name, const char *value);

/* Each of these completes the answer, after which the handle is invalid. `type` is a constant or
 * NULL. In a stream that has begun, a failure is the last event. */
void exchange_respond(struct exchange *exchange, unsigned status, const char *type,
                      struct span body);
void exchange_respond_json(struct exchange *exchange, const json_t *body);
void exchange_fail(struct exchange *exchange, const struct openai_error *error);
void exchange_end_stream(struct exchange *exchange);

void exchange_begin_stream(struct exchange *exchange);

/* Always takes the event. Returns false if there is a backlog: then wait for on_drained. */
bool exchange_send_event(struct exchange *exchange, const json_t *event);

#endif
