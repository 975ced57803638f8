/* libmicrohttpd on a libuv loop, with no threads: it reads requests and hands each one over as a
 * struct exchange. With no connection open it sets no timer. */
#ifndef NTX_FRONTEND_SERVER_HTTP_TRANSPORT_H
#define NTX_FRONTEND_SERVER_HTTP_TRANSPORT_H

#include <uv.h>

#include "frontend/server/http/exchange.h"
#include "shared/err.h"

enum {
    TRANSPORT_MAX_CONNECTIONS = 512,
    TRANSPORT_TIMEOUT_S = 60, /* for a client that neither sends nor reads when it is its turn */
};

struct transport;

/* The caller keeps `listen_fd`, and closes it after transport_stop_accepting or transport_close. */
struct transport *transport_open(uv_loop_t *loop, int listen_fd,
                                 const struct exchange_handler *handler, struct err *err);

/* Accepts NULL. Every exchange must have been answered; what is unsent is lost. The memory is freed
 * when the loop next runs. */
void transport_close(struct transport *transport);

/* Connections that are open go on. May be repeated. */
void transport_stop_accepting(struct transport *transport);

unsigned transport_n_connections(const struct transport *transport);
unsigned transport_n_exchanges(const struct transport *transport); /* not yet sent in full */

#endif
