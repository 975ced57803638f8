/* Runs ntx-frontend on the launcher's own command line, and waits for it. */
#ifndef NTX_FRONTEND_LAUNCHER_FRONTEND_H
#define NTX_FRONTEND_LAUNCHER_FRONTEND_H

#include "frontend/cli/options.h"
#include "shared/err.h"

/* `model_file` is what the model's name was resolved to, and `worker` an address; without one the
 * frontend attaches. Both may be NULL. Success means that the frontend has printed its result, so
 * options->json is cleared: a later failure must not print a second object. */
int frontend_run(struct options *options, const char *model_file, const char *worker,
                 struct err *err);

#endif
