/* From a file's headers to a model. docs/architecture.md says how to add a family. */
#ifndef NTX_GPUWORKER_ARCH_LOAD_H
#define NTX_GPUWORKER_ARCH_LOAD_H

#include "gpuworker/model/model.h"

/* Refuses, by name, whatever it would not compute correctly. `companion` is NULL, or has the MTP
 * layer, in place of any in the model's own files. */
struct model *model_load(struct shards *shards, struct shards *companion, struct err *err);

/* Whether the files hold an MTP layer and no others. */
bool model_is_companion(const struct shards *shards);

#endif
