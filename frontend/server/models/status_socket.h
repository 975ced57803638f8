/* How `ntx status` finds the servers of several models. Each listens on a socket in the run
 * directory, and tells whoever connects
 *
 *     {"base_url": URL, "n_models": N, "loaded": [{"name": NAME, "worker": ADDRESS}, ...]}
 *
 * with the most recently used model first. */
#ifndef NTX_FRONTEND_SERVER_MODELS_STATUS_SOCKET_H
#define NTX_FRONTEND_SERVER_MODELS_STATUS_SOCKET_H

#include "frontend/server/models/registry.h"

struct status_socket;

/* `url` is the server's, and must outlive the result, as must the registry. */
struct status_socket *status_socket_open(const struct registry *registry, const char *run_dir,
                                         const char *url, struct err *err);

/* Accepts NULL. The memory is freed when the loop next runs. */
void status_socket_close(struct status_socket *socket);

/* A list of what each server there says, which the caller releases. It blocks. */
json_t *status_socket_ask_all(const char *run_dir);

#endif
