/* For `ntx serve` without a model: lists the models, and starts their daemons when the frontend
 * asks (shared/ipc/launch_proto.h). */
#ifndef NTX_FRONTEND_LAUNCHER_ON_DEMAND_H
#define NTX_FRONTEND_LAUNCHER_ON_DEMAND_H

#include "frontend/cli/options.h"
#include "frontend/launcher/child.h"

struct on_demand {
    struct options *options;
    int fd, frontend_fd; /* the two ends of a socket; the second is for the frontend to inherit */
    struct child *children; /* a process for each request that is under way */
    size_t n_children;
};

bool on_demand_is_wanted(const struct options *options);

int on_demand_init(struct on_demand *on_demand, struct options *options, struct err *err);

/* Sleeps as signals_wait does, and takes any request. Call it once the frontend has started. */
void on_demand_attend(struct on_demand *on_demand);

/* Call it once the frontend has ended. Returns when all daemons have. */
void on_demand_fini(struct on_demand *on_demand);

#endif
