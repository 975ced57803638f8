/* Finds the small models on this machine that could draft for a model. */
#ifndef NTX_FRONTEND_LAUNCHER_CANDIDATES_H
#define NTX_FRONTEND_LAUNCHER_CANDIDATES_H

#include "frontend/hub/hub.h"

/* The smallest few, and at most `max_count`, that have its vocabulary: from its folder, and from
 * every cache that `ntx list` shows. Each is one file. What cannot be read is left out. */
struct hub_files candidates_find(const struct hub_files *model, size_t max_count);

#endif
