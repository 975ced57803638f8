/* The sizes of a model, from its metadata. */
#ifndef NTX_GPUWORKER_MODEL_SHAPE_H
#define NTX_GPUWORKER_MODEL_SHAPE_H

#include "gpuworker/model/keys.h"
#include "gpuworker/model/model.h"

/* Fills in all but the tensors and the size of the vocabulary. */
int shape_read(struct model *model, const struct keys *keys, struct err *err);

#endif
