/* `ntx down`: stops the daemons in the run directory, whoever started them. */
#ifndef NTX_FRONTEND_LAUNCHER_DOWN_H
#define NTX_FRONTEND_LAUNCHER_DOWN_H

#include "frontend/cli/options.h"
#include "shared/err.h"

/* Returns when they are gone. Finding none is no failure. */
int down_run(const struct options *options, struct err *err);

#endif
