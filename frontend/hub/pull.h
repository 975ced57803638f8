/* What hf:ORG/REPO[:QUANT] means: a model in some cache, else one converted or downloaded. */
#ifndef NTX_FRONTEND_HUB_PULL_H
#define NTX_FRONTEND_HUB_PULL_H

#include "frontend/hub/hub.h"

/* Returns the path of the first shard, which the caller frees. `wanted` is QUANT, or NULL. */
char *pull_model(const char *repo, const char *wanted, const struct hub_options *options,
                 struct err *err);

#endif
