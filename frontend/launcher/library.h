/* `ntx up --for-library --json`, which ntx_start runs: private daemons for another program. */
#ifndef NTX_FRONTEND_LAUNCHER_LIBRARY_H
#define NTX_FRONTEND_LAUNCHER_LIBRARY_H

#include "frontend/cli/options.h"
#include "frontend/launcher/daemons.h"
#include "shared/err.h"

/* Prints {"worker": ADDRESS} once the worker has planned, and keeps the daemons until standard
 * input ends. That program holds its other end, so it ends however the program does. */
int library_serve(struct daemons *daemons, const struct options *options, struct err *err);

#endif
