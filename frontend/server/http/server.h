/* The HTTP server: its routes, and its life from loading through serving to draining. It answers
 * whenever the loop runs, so also while the caller waits for the weights. */
#ifndef NTX_FRONTEND_SERVER_HTTP_SERVER_H
#define NTX_FRONTEND_SERVER_HTTP_SERVER_H

#include <uv.h>

#include "frontend/server/api/api.h"
#include "frontend/server/http/access.h"
#include "frontend/server/http/listener.h"
#include "frontend/server/models/registry.h"

enum { SERVER_DRAIN_S = 60 }; /* systemd kills after 90 */

/* All that it points to must outlive the server. */
struct server_config {
    uv_loop_t *loop;
    struct listener *listener; /* the server closes it when it stops accepting */
    const struct access *access;
    struct model *model;       /* the only one, which answers whatever name a request gives; or */
    struct registry *registry; /* several, each loaded when it is asked for */
    uint64_t idle_unload_s;    /* for the only one; 0 is never */
};

struct http_server;

struct http_server *server_open(const struct server_config *config, struct err *err);

/* Call it once the weights are loaded. Runs the loop until server_stop, or the end of a drain. */
void server_run(struct http_server *server);

/* For callbacks on the loop; either may be repeated. A drain takes no new requests, and gives those
 * under way SERVER_DRAIN_S to finish. */
void server_drain(struct http_server *server);
void server_stop(struct http_server *server);

/* Accepts NULL. Gives an error to every client that still waits, and runs the loop until that has
 * been sent, but for no more than a moment. */
void server_close(struct http_server *server);

#endif
