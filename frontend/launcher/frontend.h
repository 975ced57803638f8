/* Runs ntx-frontend on the launcher's own command line, and waits for it. */
#ifndef NTX_FRONTEND_LAUNCHER_FRONTEND_H
#define NTX_FRONTEND_LAUNCHER_FRONTEND_H

#include "frontend/cli/options.h"
#include "frontend/hub/hub.h"
#include "frontend/launcher/on_demand.h"
#include "shared/err.h"

/* What the frontend works on. With no worker it attaches. All but the first may be 0. */
struct frontend_target {
    const struct hub_files *model; /* what its name was resolved to; no files without -m */
    const char *worker;            /* an address */
    int notes_fd;                  /* an inheritable pipe from the daemons' standard error */
    struct on_demand *on_demand;   /* in place of a worker, for a server of several models */
};

/* If the frontend has printed its JSON, options->json is cleared: a failure must not add a second
 * object. */
int frontend_run(struct options *options, struct frontend_target target, struct err *err);

#endif
