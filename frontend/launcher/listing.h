/* The models that a server offers: those of --models-dir, and those of `ntx list`. */
#ifndef NTX_FRONTEND_LAUNCHER_LISTING_H
#define NTX_FRONTEND_LAUNCHER_LISTING_H

#include "frontend/cli/options.h"

/* Answers a LAUNCH_LIST (shared/ipc/launch_proto.h). It reads every model's header. */
void listing_send(const struct options *options, int socket);

#endif
