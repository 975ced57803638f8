/* All that the ioserver's sources hold: the model, and perhaps a smaller one that drafts for it. */
#ifndef NTX_GPUWORKER_ARCH_MODELS_H
#define NTX_GPUWORKER_ARCH_MODELS_H

#include "gpuworker/model/model.h"

struct models {
    struct shards *shards; /* the target's */
    struct model *target;
    struct model *draft; /* NULL without a draft model; its vocabulary is at most the target's */
};

/* The sources from `first_draft` on are the draft's, unless that is 0. */
struct models *models_read(struct io_client *io, uint32_t first_draft, struct err *err);
void models_free(struct models *models);

#endif
