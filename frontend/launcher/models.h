/* The launcher's use of the model hub: resolving -m, `ntx pull`, `ntx list` and `ntx rm`. */
#ifndef NTX_FRONTEND_LAUNCHER_MODELS_H
#define NTX_FRONTEND_LAUNCHER_MODELS_H

#include "frontend/cli/options.h"
#include "frontend/hub/hub.h"
#include "shared/err.h"

/* Finds or downloads a model, with a progress bar. A signal ends it. A NULL name has no files. */
int models_resolve(const struct options *options, const char *name, struct hub_files *files,
                   struct err *err);

static inline const char *models_first_file(const struct hub_files *files) {
    return files->count ? files->paths[0] : NULL;
}

int models_pull(const struct options *options, struct err *err);
int models_remove(const struct options *options, struct err *err);
int models_list(const struct options *options, struct err *err);

#endif
