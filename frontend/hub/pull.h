/* What hf:ORG/REPO[:QUANT] means: a model in some cache, else one converted or downloaded. */
#ifndef NTX_FRONTEND_HUB_PULL_H
#define NTX_FRONTEND_HUB_PULL_H

#include "frontend/hub/hub.h"

/* `wanted` is QUANT, or NULL. */
int pull_model(const char *repo, const char *wanted, const struct hub_options *options,
               struct hub_files *files, struct err *err);

#endif
