/* The file that holds a model's MTP layer, for models that are published without it. Its name is
 * "mtp-NAME-QUANT.gguf" if the model's starts with "NAME-", or just the model's after "mtp-". */
#ifndef NTX_FRONTEND_HUB_COMPANION_H
#define NTX_FRONTEND_HUB_COMPANION_H

#include "frontend/hub/hub.h"

/* The one of `names` that belongs to `model`, or NULL; folders in either do not count. Of several
 * it is one with the longest NAME, and of those as variant_choose prefers. */
const char *companion_choose(const struct hub_files *names, const char *model);

/* The same among the files beside `model_path`. The caller frees the path. */
char *companion_find(const char *model_path);

/* Whether the model's own files hold an MTP layer. */
bool companion_is_inside(const struct hub_files *model);

/* Whether the model's family has an MTP layer, which is neither in its files nor beside them. */
bool companion_is_lacking(const struct hub_files *model);

#endif
