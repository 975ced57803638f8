/* All that the ioserver's sources hold: the model, perhaps a companion file with its MTP layer, and
 * smaller models that could draft for it. */
#ifndef NTX_GPUWORKER_ARCH_MODELS_H
#define NTX_GPUWORKER_ARCH_MODELS_H

#include "gpuworker/model/model.h"
#include "shared/draft/fit.h"

/* Where a draft's weights lie. */
struct draft_file {
    struct model *model; /* NULL for an MTP layer; its vocabulary is at most the target's */
    const char *name;    /* NULL if they are in the target's file */
    uint64_t pair_id;    /* stands for the two files, as they are now */
};

struct models {
    struct shards *shards; /* the target's */
    struct model *target;
    uint64_t target_bytes; /* of its files */
    struct draft_file mtp; /* if the target has that layer */
    uint32_t n_drafts;     /* the one that was asked for, or the candidates that could be used */
    struct draft_file drafts[DRAFT_MAX_CANDIDATES];
};

/* The sources that follow the model's own. Each is 0 if there is none. What nobody has asked for is
 * left out if it cannot be used. */
struct model_sources {
    uint32_t first_draft;     /* to the last: a draft or a companion that was asked for */
    uint32_t companion;       /* or instead one file that may be a companion, */
    uint32_t first_candidate; /* and after that, files that may each be a draft model */
};

/* `io` must outlive them. */
struct models *models_read(struct io_client *io, struct model_sources sources, struct err *err);
void models_free(struct models *models);

#endif
