/* The ioserver and the worker, as children of the launcher. */
#ifndef NTX_FRONTEND_LAUNCHER_DAEMONS_H
#define NTX_FRONTEND_LAUNCHER_DAEMONS_H

#include <stdbool.h>

#include "frontend/cli/options.h"
#include "frontend/hub/hub.h"
#include "frontend/launcher/child.h"
#include "shared/err.h"

struct daemons {
    struct child ioserver, worker;
    char *ioserver_address, *worker_address;
};

#define DAEMONS                                                                                    \
    ((struct daemons){.ioserver = CHILD("ntx-ioserver"), .worker = CHILD("ntx-gpuworker")})

/* Whether the command starts daemons, unless its model is up. */
bool daemons_may_be_needed(const struct options *options);

/* Comes before all else: if root is to be given up (privilege.h), this sets a process aside for any
 * ioserver and gives it up. Call daemons_fini even after a failure. */
int daemons_prepare(struct daemons *daemons, struct options *options, struct err *err);

/* Ends whatever process there is. May be repeated. */
void daemons_fini(struct daemons *daemons);

/* Returns once the worker has planned; it then loads in the background. For `ntx up` they listen in
 * the run directory; otherwise at private addresses, which leave nothing on disk. They write to
 * `error_fd`. Call daemons_stop even after a failure. */
int daemons_start(struct daemons *daemons, const struct options *options,
                  const struct hub_files *model, int error_fd, struct err *err);

/* A Modelfile's num_ctx, or 0. The frontend tells of faults in it. `manifest` may be NULL. */
int64_t daemons_modelfile_context(const char *manifest);

bool daemons_are_running(struct daemons *daemons);

/* Returns when both have exited. `status` and `err` say how the command has gone so far, and come
 * back unchanged unless a daemon's end is a failure too, or explains that one. */
int daemons_stop(struct daemons *daemons, int status, struct err *err);

#endif
