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
    EXCHANGE_KEEP_ALIVE_MS = 3000, /* a stream that is silent for so long says something */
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

/* Valid only during the callback. The path is the client's text. */
struct exchange_record {
    const char *path;
    const char *note; /* or NULL */
    unsigned status;
    uint64_t time_ns;
};

struct exchange_handler {
    /* The headers have come. Answer now, or else wait for on_body without keeping the exchange. */
    void (*on_head)(void *context, struct exchange *exchange);
    /* Takes over `body`. Answer now, or call exchange_watch and answer later. */
    void (*on_body)(void *context, struct exchange *exchange, struct buffer body);
    /* An exchange is over, for whatever reason. */
    void (*on_done)(void *context, const struct exchange_record *record);
    void *context;
};

/* None is called once the answer is complete. A later watcher replaces an earlier one. */
struct exchange_watcher {
    void (*on_gone)(void *context);    /* the client has left, and the handle is invalid */
    void (*on_drained)(void *context); /* a stream's backlog has been sent */
    bool (*on_silence)(void *context); /* returns whether it sent an event; else a comment goes */
    void *context;
};
void exchange_watch(struct exchange *exchange, const struct exchange_watcher *watcher);

const char *exchange_method(const struct exchange *exchange);
const char *exchange_path(const struct exchange *exchange); /* decoded, without the query */
const char *exchange_header(const struct exchange *exchange, const char *name); /* or NULL */
const char *exchange_query(const struct exchange *exchange, const char *name);  /* or NULL */
enum api_dialect exchange_dialect(const struct exchange *exchange); /* by the client's headers */
int exchange_fd(const struct exchange *exchange);

/* For its record. Takes over `note`, which must hold no word of a user's. A failure sets one. */
void exchange_set_note(struct exchange *exchange, char *note);

/* For the response, before it begins. `name` must be a constant; the value is copied. */
void exchange_add_header(struct exchange *exchange, const char *name, const char *value);

/* Each of these completes the answer, after which the handle is invalid. `type` is a constant or
 * NULL. A stream that has begun must have told of its failure by itself. */
void exchange_respond(struct exchange *exchange, unsigned status, const char *type,
                      struct span body);
void exchange_respond_json(struct exchange *exchange, json_t *body);             /* releases it */
void exchange_respond_json_text(struct exchange *exchange, struct buffer *body); /* empties it */
void exchange_fail(struct exchange *exchange, const struct api_error *error);
void exchange_end_stream(struct exchange *exchange);

void exchange_begin_stream(struct exchange *exchange);

/* Always takes the event, whose name may be NULL. Returns false if there is a backlog: then wait
 * for on_drained. */
bool exchange_send_event(struct exchange *exchange, const char *name, struct span data);

#endif
