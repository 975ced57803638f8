/* `ntx show`: what a model is, from its headers. */
#ifndef NTX_FRONTEND_LAUNCHER_SHOW_H
#define NTX_FRONTEND_LAUNCHER_SHOW_H

#include "frontend/cli/options.h"
#include "shared/err.h"

int show_run(const struct options *options, struct err *err);

#endif
