/* All that the ioserver's sources hold: the model, and perhaps a smaller one that drafts for it or
 * a companion file with its MTP layer. */
#ifndef NTX_GPUWORKER_ARCH_MODELS_H
#define NTX_GPUWORKER_ARCH_MODELS_H

#include "gpuworker/model/model.h"

struct models {
    struct shards *shards; /* the target's */
    struct model *target;
    struct model *draft; /* NULL without a draft model; its vocabulary is at most the target's */
};

struct model_sources {
    uint32_t first_draft; /* of the sources that are not the model's own, or 0 if all are */
    bool is_only_offered; /* nobody asked for those: they are used if they are a companion that fits
                           */
};

struct models *models_read(struct io_client *io, struct model_sources sources, struct err *err);
void models_free(struct models *models);

#endif
