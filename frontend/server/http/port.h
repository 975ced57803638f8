/* Between transport.c, which drives libmicrohttpd, and exchange.c, which answers its callbacks. */
#ifndef NTX_FRONTEND_SERVER_HTTP_PORT_H
#define NTX_FRONTEND_SERVER_HTTP_PORT_H

#include <microhttpd.h>
#include <uv.h>

#include "frontend/server/http/exchange.h"

/* What the exchanges of one transport share. */
struct port {
    uv_loop_t *loop;
    struct exchange_handler handler;
    void (*run_soon)(struct port *port); /* resuming a connection sends nothing by itself */
    unsigned n_exchanges;
    size_t body_bytes; /* that they have received */
};

/* In this order. exchange_continue gets each piece of the body, and then empty ones until it has
 * queued a response. exchange_complete may come at any point after the first, and frees it. */
struct exchange *exchange_new(struct port *port, struct MHD_Connection *connection,
                              const char *method, const char *path);
enum MHD_Result exchange_begin(struct exchange *exchange);
enum MHD_Result exchange_continue(struct exchange *exchange, struct span upload);
void exchange_complete(struct exchange *exchange, bool was_sent);

#endif
