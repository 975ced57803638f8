/* The worker's face to its frontends, on the libuv loop: it checks requests, answers those that
 * need no device, and passes the rest to the engine. */
#ifndef NTX_GPUWORKER_SERVE_SERVER_H
#define NTX_GPUWORKER_SERVE_SERVER_H

#include <uv.h>

#include "gpuworker/arch/models.h"
#include "gpuworker/io/client.h"
#include "gpuworker/serve/settings.h"

struct work_server;

/* Starts the engine and listens. The loop then runs until the server is told to stop. */
struct work_server *server_open(uv_loop_t *loop, const struct settings *settings,
                                struct io_client *io, const struct models *models, struct err *err);

/* For when the loop has run out. If the engine broke, it logs why and fails. */
int server_close(struct work_server *server);

#endif
