/* From a file's headers to a model. docs/architectures.md says how to add a family. */
#ifndef NTX_GPUWORKER_ARCH_LOAD_H
#define NTX_GPUWORKER_ARCH_LOAD_H

#include "gpuworker/model/model.h"

/* Refuses, by name, whatever it would not compute correctly. */
struct model *model_load(struct shards *shards, struct err *err);

#endif
