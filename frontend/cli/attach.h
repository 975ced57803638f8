/* When a command uses the daemons of `ntx up`. */
#ifndef NTX_FRONTEND_CLI_ATTACH_H
#define NTX_FRONTEND_CLI_ATTACH_H

#include <stdbool.h>

#include "frontend/cli/options.h"
#include "frontend/engine/client.h"
#include "shared/err.h"

/* Connects to the worker that is up. Fails if there is none, if options->model is a file that it
 * has not loaded, or if the command has placement options. */
struct client *attach(const struct options *options, struct err *err);

/* Whether the drive of --nvme is up, or else the model whose first shard is `path`. */
bool attach_finds(const struct options *options, const char *path);

/* Fails if --nvme is given, and the drive's model has another header than `path`, unless NULL. */
int attach_check_drive(const struct options *options, const struct client *client, const char *path,
                       struct err *err);

/* Fails if any worker is up, naming its model. */
int attach_check_nothing_up(const struct options *options, struct err *err);

/* Whether an error from connecting means that nobody listens. */
bool attach_is_absent(const struct err *err);

/* Where a daemon of `ntx up` listens, given a DAEMON_*_SOCKET. The caller frees it. */
char *attach_address(const struct options *options, const char *name);

#endif
