/* `ntx up`: starts the daemons in the run directory and supervises them until they are stopped.
 * The supervisor holds an exclusive flock on that directory for as long as it lives. */
#ifndef NTX_FRONTEND_LAUNCHER_UP_H
#define NTX_FRONTEND_LAUNCHER_UP_H

#include "frontend/cli/options.h"
#include "shared/err.h"

/* With --detach this forks and returns twice: in the caller's process once the weights are loaded,
 * and in the supervisor when the daemons have ended. */
int up_run(struct options *options, struct err *err);

#endif
