/* The small model that each family's makers have published, which can draft for the larger ones. */
#ifndef NTX_GPUWORKER_ARCH_PUBLISHED_DRAFTS_H
#define NTX_GPUWORKER_ARCH_PUBLISHED_DRAFTS_H

#include "gpuworker/arch/models.h"

struct published_draft {
    const char *name; /* for `ntx pull` */
    uint32_t size_mb, n_layers;

    /* The models that have its vocabulary. */
    const char *architectures; /* a pattern of the shell's */
    const char *pre_tokenizer;
    uint32_t least_vocab, most_vocab; /* they pad it differently */
};

/* The one for this target, if it is small enough to be a candidate; or NULL. */
const struct published_draft *published_draft_for(const struct models *models);

#endif
