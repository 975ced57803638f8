/* The memory in which prefixes outlast the unloading of their model: a memfd that all workers share
 * (gpuworker/archive/memfd.c). It has no name, and goes when the launcher and the workers do. */
#ifndef NTX_FRONTEND_LAUNCHER_PREFIXES_H
#define NTX_FRONTEND_LAUNCHER_PREFIXES_H

#include "frontend/cli/options.h"
#include "frontend/launcher/child.h"

/* Once, before any process that starts workers is forked. With --cache-disk it is not needed. */
int prefixes_keep_in_memory(const struct options *options, struct err *err);

/* Does nothing unless there is such memory. */
void prefixes_share_with(struct child *worker);

#endif
