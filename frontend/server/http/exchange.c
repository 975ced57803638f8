#include "frontend/server/http/exchange.h"

#include <assert.h>
#include <stdlib.h>

#include "frontend/server/api/api.h"
#include "frontend/server/http/port.h"
#include "frontend/text/field.h"
#include "shared/util.h"

enum {
    MAX_HEADERS = 12,
    SEND_BLOCK_BYTES = 16 << 10,
    /* Closing a socket on unread input resets it, and most clients then never see the response. So
     * a body that was refused is still read and thrown away, up to this size. */
    MAX_DISCARDED_BYTES = 4 * EXCHANGE_MAX_BODY_BYTES,
};

struct exchange {
    struct port *port;
    struct MHD_Connection *connection;
    const char *method;
    char *path, *note;
    uint64_t start_ns;
    struct buffer body;
    size_t received_bytes, counted_bytes; /* the latter are in port->body_bytes */
    bool was_handed_over;

    struct exchange_watcher watcher;
    /* libmicrohttpd does not look at a connection that is suspended, so `hang_up` does. */
    uv_poll_t hang_up;
    uv_timer_t keep_alive;
    unsigned n_handles; /* of those two, the timer first */
    bool is_suspended, is_gone;

    unsigned status;
    struct {
        const char *name;
        char *value;
    } headers[MAX_HEADERS];
    unsigned n_headers;
    struct buffer output;
    size_t sent_bytes; /* of the output */
    bool is_stream, is_answered;
};

const char *exchange_method(const struct exchange *exchange) {
    return exchange->method;
}

const char *exchange_path(const struct exchange *exchange) {
    return exchange->path;
}

const char *exchange_header(const struct exchange *exchange, const char *name) {
    return MHD_lookup_connection_value(exchange->connection, MHD_HEADER_KIND, name);
}

const char *exchange_query(const struct exchange *exchange, const char *name) {
    return MHD_lookup_connection_value(exchange->connection, MHD_GET_ARGUMENT_KIND, name);
}

enum api_dialect exchange_dialect(const struct exchange *exchange) {
    return exchange_header(exchange, "anthropic-version") ? API_ANTHROPIC : API_OPENAI;
}

int exchange_fd(const struct exchange *exchange) {
    return MHD_get_connection_info(exchange->connection, MHD_CONNECTION_INFO_CONNECTION_FD)
        ->connect_fd;
}

void exchange_set_note(struct exchange *exchange, char *note) {
    free(exchange->note);
    exchange->note = note;
}

/* Waiting for the handler. */

static void suspend(struct exchange *exchange) {
    exchange->is_suspended = true;
    MHD_suspend_connection(exchange->connection);
}

static void resume(struct exchange *exchange) {
    if (!exchange->is_suspended) return;
    exchange->is_suspended = false;
    MHD_resume_connection(exchange->connection);
    exchange->port->run_soon(exchange->port);
}

static void let_go(struct exchange *exchange) {
    bool is_awaited = exchange->watcher.on_gone && !exchange->is_answered && !exchange->is_gone;
    exchange->is_gone = true;
    if (is_awaited) exchange->watcher.on_gone(exchange->watcher.context);
}

static void on_hang_up(uv_poll_t *handle, int status, int events) {
    (void)status, (void)events;
    struct exchange *exchange = handle->data;
    uv_poll_stop(handle);
    if (exchange->is_answered) return;
    let_go(exchange);
    resume(exchange);
}

void exchange_watch(struct exchange *exchange, const struct exchange_watcher *watcher) {
    exchange->watcher = *watcher;
    if (exchange->n_handles) return;
    uv_loop_t *loop = exchange->port->loop;
    /* The socket stays open until after exchange_complete, which ends the watch. */
    int fd = exchange_fd(exchange);
    uv_timer_init(loop, &exchange->keep_alive);
    exchange->keep_alive.data = exchange->hang_up.data = exchange;
    exchange->n_handles = 1;
    if (uv_poll_init(loop, &exchange->hang_up, fd) < 0) return; /* the next send will notice */
    exchange->n_handles = 2;
    uv_poll_start(&exchange->hang_up, UV_DISCONNECT, on_hang_up);
}

/* Answering. */

void exchange_add_header(struct exchange *exchange, const char *name, const char *value) {
    assert(exchange->n_headers < MAX_HEADERS);
    exchange->headers[exchange->n_headers].name = name;
    exchange->headers[exchange->n_headers++].value = xstrdup(value);
}

static void complete_answer(struct exchange *exchange, unsigned status) {
    exchange->status = status;
    exchange->is_answered = true;
    resume(exchange);
}

void exchange_respond(struct exchange *exchange, unsigned status, const char *type,
                      struct span body) {
    if (type) exchange_add_header(exchange, "Content-Type", type);
    buffer_append(&exchange->output, body);
    complete_answer(exchange, status);
}

static void respond_json(struct exchange *exchange, unsigned status, json_t *body) {
    field_write(&exchange->output, body);
    exchange_respond(exchange, status, "application/json", span_of("\n"));
}

void exchange_respond_json(struct exchange *exchange, json_t *body) {
    respond_json(exchange, HTTP_OK, body);
}

void exchange_respond_json_text(struct exchange *exchange, struct buffer *body) {
    exchange->output = *body;
    *body = (struct buffer){0};
    exchange_respond(exchange, HTTP_OK, "application/json", span_of("\n"));
}

/* The message may quote the request, so the note has only the constants. */
void exchange_fail(struct exchange *exchange, const struct api_error *error) {
    exchange_set_note(exchange,
                      xasprintf("%s%s%s", error->code ? error->code : "failed",
                                error->param ? " in " : "", error->param ? error->param : ""));
    if (exchange->is_stream) {
        complete_answer(exchange, error->status);
        return;
    }
    if (error->status == HTTP_TOO_MANY_REQUESTS) exchange_add_header(exchange, "Retry-After", "1");
    respond_json(exchange, error->status, api_error_json(error, api_dialect_of(exchange->path)));
}

static void on_keep_alive(uv_timer_t *handle) {
    struct exchange *exchange = handle->data;
    if (!exchange->is_suspended || exchange->watcher.on_silence(exchange->watcher.context)) return;
    buffer_append(&exchange->output, span_of(": keep-alive\n\n"));
    resume(exchange);
}

void exchange_begin_stream(struct exchange *exchange) {
    exchange_add_header(exchange, "Content-Type", "text/event-stream");
    exchange_add_header(exchange, "Cache-Control", "no-cache");
    exchange_add_header(exchange, "X-Accel-Buffering", "no"); /* for nginx */
    exchange->is_stream = true;
    uv_timer_start(&exchange->keep_alive, on_keep_alive, EXCHANGE_KEEP_ALIVE_MS,
                   EXCHANGE_KEEP_ALIVE_MS);
    resume(exchange);
}

bool exchange_send_event(struct exchange *exchange, const char *name, struct span data) {
    if (name) {
        buffer_append(&exchange->output, span_of("event: "));
        buffer_append(&exchange->output, span_of(name));
        buffer_push(&exchange->output, '\n');
    }
    buffer_append(&exchange->output, span_of("data: "));
    buffer_append(&exchange->output, data);
    buffer_append(&exchange->output, span_of("\n\n"));
    uv_timer_again(&exchange->keep_alive);
    resume(exchange);
    return exchange->output.size < EXCHANGE_BACKLOG_BYTES;
}

void exchange_end_stream(struct exchange *exchange) {
    complete_answer(exchange, HTTP_OK);
}

/* Sending. */

static ssize_t read_output(void *context, uint64_t position, char *into, size_t capacity) {
    (void)position;
    struct exchange *exchange = context;
    if (exchange->is_gone) return MHD_CONTENT_READER_END_WITH_ERROR;
    size_t size = min_u64(exchange->output.size - exchange->sent_bytes, capacity);
    if (size == 0) {
        if (exchange->is_answered) return MHD_CONTENT_READER_END_OF_STREAM;
        suspend(exchange);
        return 0;
    }
    memcpy(into, exchange->output.data + exchange->sent_bytes, size);
    exchange->sent_bytes += size;
    if (exchange->sent_bytes == exchange->output.size) {
        bool had_backlog = exchange->output.size >= EXCHANGE_BACKLOG_BYTES;
        exchange->output.size = exchange->sent_bytes = 0;
        if (had_backlog && !exchange->is_answered)
            exchange->watcher.on_drained(exchange->watcher.context);
    }
    return (ssize_t)size;
}

static enum MHD_Result queue_response(struct exchange *exchange) {
    struct MHD_Response *response =
        exchange->is_stream
            ? MHD_create_response_from_callback(MHD_SIZE_UNKNOWN, SEND_BLOCK_BYTES, read_output,
                                                exchange, NULL)
            : MHD_create_response_from_buffer(exchange->output.size, exchange->output.data,
                                              MHD_RESPMEM_PERSISTENT);
    if (!response) return MHD_NO;
    for (unsigned i = 0; i < exchange->n_headers; i++)
        MHD_add_response_header(response, exchange->headers[i].name, exchange->headers[i].value);
    unsigned status = exchange->is_stream ? HTTP_OK : exchange->status;
    enum MHD_Result result = MHD_queue_response(exchange->connection, status, response);
    MHD_destroy_response(response);
    return result;
}

/* Receiving. */

struct exchange *exchange_new(struct port *port, struct MHD_Connection *connection,
                              const char *method, const char *path) {
    struct exchange *exchange = xcalloc(1, sizeof *exchange);
    *exchange = (struct exchange){.port = port,
                                  .connection = connection,
                                  .method = method,
                                  .path = xstrdup(path),
                                  .start_ns = now_ns()};
    port->n_exchanges++;
    return exchange;
}

static void drop_body(struct exchange *exchange) {
    buffer_fini(&exchange->body);
    exchange->port->body_bytes -= exchange->counted_bytes;
    exchange->counted_bytes = 0;
}

/* Answers with a refusal unless the body may grow by so much. */
static void check_room(struct exchange *exchange, uint64_t more_bytes) {
    struct api_error error;
    if (more_bytes > EXCHANGE_MAX_BODY_BYTES - exchange->counted_bytes)
        api_fail(&error, HTTP_TOO_LARGE, "request_too_large", NULL,
                 "the request's body is larger than the limit of %d MiB",
                 EXCHANGE_MAX_BODY_BYTES >> 20);
    else if (more_bytes > EXCHANGE_MAX_TOTAL_BYTES - exchange->port->body_bytes)
        api_fail(&error, HTTP_TOO_MANY_REQUESTS, "queue_full", NULL,
                 "the requests under way would exceed the limit of %d MiB; try again later",
                 EXCHANGE_MAX_TOTAL_BYTES >> 20);
    else
        return;
    drop_body(exchange);
    exchange_fail(exchange, &error);
}

enum MHD_Result exchange_begin(struct exchange *exchange) {
    const struct exchange_handler *handler = &exchange->port->handler;
    const char *length = exchange_header(exchange, "Content-Length");
    uint64_t declared_bytes = length ? strtoull(length, NULL, 10) : 0;
    if (!exchange->is_answered) handler->on_head(handler->context, exchange);
    if (!exchange->is_answered) check_room(exchange, declared_bytes);
    bool skips_body = exchange_header(exchange, "Expect") || declared_bytes > MAX_DISCARDED_BYTES;
    return exchange->is_answered && skips_body ? queue_response(exchange) : MHD_YES;
}

static enum MHD_Result receive(struct exchange *exchange, struct span upload) {
    exchange->received_bytes += upload.size;
    if (!exchange->is_answered) check_room(exchange, upload.size);
    if (exchange->is_answered)
        return exchange->received_bytes > MAX_DISCARDED_BYTES ? MHD_NO : MHD_YES;
    buffer_append(&exchange->body, upload);
    exchange->counted_bytes += upload.size;
    exchange->port->body_bytes += upload.size;
    return MHD_YES;
}

enum MHD_Result exchange_continue(struct exchange *exchange, struct span upload) {
    if (exchange->is_gone) return MHD_NO;
    if (upload.size) return receive(exchange, upload);
    if (!exchange->is_answered && !exchange->was_handed_over) {
        struct buffer body = exchange->body;
        exchange->body = (struct buffer){0};
        exchange->was_handed_over = true;
        exchange->port->handler.on_body(exchange->port->handler.context, exchange, body);
    }
    if (exchange->is_answered || exchange->is_stream) return queue_response(exchange);
    suspend(exchange);
    return MHD_YES;
}

static void release(struct exchange *exchange) {
    for (unsigned i = 0; i < exchange->n_headers; i++) free(exchange->headers[i].value);
    buffer_fini(&exchange->output);
    free(exchange->note);
    free(exchange->path);
    free(exchange);
}

static void on_closed(uv_handle_t *handle) {
    struct exchange *exchange = handle->data;
    if (--exchange->n_handles == 0) release(exchange);
}

void exchange_complete(struct exchange *exchange, bool was_sent) {
    struct port *port = exchange->port;
    unsigned status = was_sent && exchange->is_answered ? exchange->status : HTTP_CLIENT_LEFT;
    let_go(exchange);
    drop_body(exchange);
    port->n_exchanges--;
    port->handler.on_done(port->handler.context,
                          &(struct exchange_record){exchange->path, exchange->note, status,
                                                    now_ns() - exchange->start_ns});
    if (exchange->n_handles == 2) uv_close((uv_handle_t *)&exchange->hang_up, on_closed);
    if (exchange->n_handles > 0)
        uv_close((uv_handle_t *)&exchange->keep_alive, on_closed);
    else
        release(exchange);
}
