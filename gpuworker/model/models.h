/* All that the ioserver's sources hold: the model, and perhaps a smaller one that drafts for it. */
#ifndef NTX_GPUWORKER_MODEL_MODELS_H
#define NTX_GPUWORKER_MODEL_MODELS_H

#include "gpuworker/model/model.h"
#include "gpuworker/serve/settings.h"

struct models {
    struct shards *shards; /* the target's */
    struct model *target;
    struct model *draft; /* NULL without a draft model; its vocabulary is at most the target's */
};

struct models *models_read(struct io_client *io, const struct settings *settings, struct err *err);
void models_free(struct models *models);

#endif
