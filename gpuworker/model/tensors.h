/* Finds each tensor that a model's shape and architecture call for, and allows no other. */
#ifndef NTX_GPUWORKER_MODEL_TENSORS_H
#define NTX_GPUWORKER_MODEL_TENSORS_H

#include "gpuworker/model/model.h"

/* For a model whose shape has been read. Whatever it allocates, model_free frees. */
int tensors_take(struct model *model, const struct architecture *architecture,
                 struct shards *shards, struct err *err);

#endif
