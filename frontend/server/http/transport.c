#include "frontend/server/http/transport.h"

#include <errno.h>
#include <stdlib.h>

#include "frontend/server/http/port.h"
#include "shared/util.h"

/* Connections past the limit are accepted only to be told so. Beyond these, they wait. */
enum { SPARE_CONNECTIONS = 64 };

struct transport {
    struct port port;
    struct MHD_Daemon *daemon;
    uv_poll_t sockets;
    uv_timer_t timeout;
    uv_idle_t soon; /* a timer of 0 ms that renews itself would keep the loop from polling */
    unsigned n_handles, n_connections;
    bool is_closing;
};

static void run(struct transport *transport);

static void on_sockets(uv_poll_t *handle, int status, int events) {
    (void)status, (void)events;
    run(handle->data);
}

static void on_timeout(uv_timer_t *handle) {
    run(handle->data);
}

static void on_soon(uv_idle_t *handle) {
    run(handle->data);
}

static void run_soon(struct port *port) {
    struct transport *transport = CONTAINER_OF(port, struct transport, port);
    if (!transport->is_closing) uv_idle_start(&transport->soon, on_soon);
}

static void run(struct transport *transport) {
    uv_idle_stop(&transport->soon);
    uv_timer_stop(&transport->timeout);
    MHD_run(transport->daemon);
    MHD_UNSIGNED_LONG_LONG wait_ms;
    if (MHD_get_timeout(transport->daemon, &wait_ms) == MHD_NO) return;
    if (wait_ms == 0)
        run_soon(&transport->port);
    else
        uv_timer_start(&transport->timeout, on_timeout, wait_ms, 0);
}

/* A connection's context is NULL if it came past the limit. */
static void on_connection(void *context, struct MHD_Connection *connection, void **admitted,
                          enum MHD_ConnectionNotificationCode event) {
    (void)connection;
    struct transport *transport = context;
    if (event == MHD_CONNECTION_NOTIFY_CLOSED) {
        transport->n_connections -= *admitted != NULL;
        run_soon(&transport->port); /* if it had stopped accepting, only another run resumes */
    } else if (transport->n_connections < TRANSPORT_MAX_CONNECTIONS) {
        transport->n_connections++;
        *admitted = transport;
    }
}

static enum MHD_Result on_request(void *context, struct MHD_Connection *connection,
                                  const char *path, const char *method, const char *version,
                                  const char *data, size_t *size, void **state) {
    (void)version;
    struct transport *transport = context;
    if (*state) {
        struct span upload = {data ? data : "", *size};
        *size = 0;
        return exchange_continue(*state, upload);
    }
    struct exchange *exchange = exchange_new(&transport->port, connection, method, path);
    *state = exchange;
    if (!MHD_get_connection_info(connection, MHD_CONNECTION_INFO_SOCKET_CONTEXT)->socket_context) {
        struct api_error error;
        api_fail(&error, HTTP_TOO_MANY_REQUESTS, "too_many_connections", NULL,
                 "%d connections are open, which is the limit; try again later",
                 TRANSPORT_MAX_CONNECTIONS);
        exchange_add_header(exchange, "Connection", "close");
        exchange_fail(exchange, &error);
    }
    return exchange_begin(exchange);
}

static void on_completed(void *context, struct MHD_Connection *connection, void **state,
                         enum MHD_RequestTerminationCode code) {
    (void)context, (void)connection;
    if (*state) exchange_complete(*state, code == MHD_REQUEST_TERMINATED_COMPLETED_OK);
    *state = NULL;
}

static struct MHD_Daemon *start_daemon(struct transport *transport, int listen_fd) {
    /* clang-format off */
    return MHD_start_daemon(MHD_USE_EPOLL | MHD_ALLOW_SUSPEND_RESUME, 0, NULL, NULL,
        on_request, transport,
        MHD_OPTION_LISTEN_SOCKET, listen_fd,
        MHD_OPTION_CONNECTION_LIMIT, (unsigned)(TRANSPORT_MAX_CONNECTIONS + SPARE_CONNECTIONS),
        MHD_OPTION_CONNECTION_TIMEOUT, (unsigned)TRANSPORT_TIMEOUT_S,
        MHD_OPTION_NOTIFY_CONNECTION, on_connection, transport,
        MHD_OPTION_NOTIFY_COMPLETED, on_completed, transport,
        MHD_OPTION_END);
    /* clang-format on */
}

static void stop_daemon(struct transport *transport) {
    transport_stop_accepting(transport); /* or it would close the caller's socket */
    MHD_stop_daemon(transport->daemon);
}

static int watch(struct transport *transport, uv_loop_t *loop) {
    int fd = MHD_get_daemon_info(transport->daemon, MHD_DAEMON_INFO_EPOLL_FD)->epoll_fd;
    int status = uv_poll_init(loop, &transport->sockets, fd);
    if (status < 0) return status;
    uv_timer_init(loop, &transport->timeout);
    uv_idle_init(loop, &transport->soon);
    transport->n_handles = 3;
    transport->sockets.data = transport->timeout.data = transport->soon.data = transport;
    uv_poll_start(&transport->sockets, UV_READABLE, on_sockets);
    run_soon(&transport->port);
    return 0;
}

struct transport *transport_open(uv_loop_t *loop, int listen_fd,
                                 const struct exchange_handler *handler, struct err *err) {
    struct transport *transport = xcalloc(1, sizeof *transport);
    transport->port = (struct port){.loop = loop, .handler = *handler, .run_soon = run_soon};
    transport->daemon = start_daemon(transport, listen_fd);
    int status = transport->daemon ? watch(transport, loop) : -errno;
    if (transport->daemon && status == 0) return transport;
    err_format(err, -status, "cannot start the HTTP server: %s", strerror(-status));
    if (transport->daemon) stop_daemon(transport);
    free(transport);
    return NULL;
}

static void on_closed(uv_handle_t *handle) {
    struct transport *transport = handle->data;
    if (--transport->n_handles == 0) free(transport);
}

void transport_close(struct transport *transport) {
    if (!transport) return;
    transport->is_closing = true;
    uv_close((uv_handle_t *)&transport->sockets, on_closed);
    uv_close((uv_handle_t *)&transport->timeout, on_closed);
    uv_close((uv_handle_t *)&transport->soon, on_closed);
    stop_daemon(transport);
}

void transport_stop_accepting(struct transport *transport) {
    MHD_quiesce_daemon(transport->daemon);
}

unsigned transport_n_connections(const struct transport *transport) {
    return transport->n_connections;
}

unsigned transport_n_exchanges(const struct transport *transport) {
    return transport->port.n_exchanges;
}
