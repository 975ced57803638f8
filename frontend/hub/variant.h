/* Choosing among a repository's GGUF files by their names, alike on a server and in a cache. */
#ifndef NTX_FRONTEND_HUB_VARIANT_H
#define NTX_FRONTEND_HUB_VARIANT_H

#include "frontend/hub/hub.h"

#define VARIANT_DEFAULT "Q4_K_M"

/* Whether `name` is a model's only or first GGUF file, and not a projector or the like. */
bool variant_is_model(const char *name);

/* The quantization in a name, such as "Q4_K_M", else the name itself. The caller frees it. */
char *variant_label(const char *name);

/* The one of `names` that `wanted` asks for, or NULL. It may be a quantization, a file's name or
 * a word in one; NULL takes the best that there is. Of equal names, the first wins. */
const char *variant_choose(const struct hub_files *names, const char *wanted);

/* "Q4_K_M, Q8_0, ...", for messages. The caller frees it. */
char *variant_labels(const struct hub_files *names);

#endif
