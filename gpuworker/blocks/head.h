/* The two ends of a model: the embedding table, and the head that turns the residual stream into
 * logits. */
#ifndef NTX_GPUWORKER_BLOCKS_HEAD_H
#define NTX_GPUWORKER_BLOCKS_HEAD_H

#include "gpuworker/model/builder.h"

struct head_block {
    struct block base; /* its one unit is the output matrix */
    struct vector *norm;
    const struct vector *bias;
    float logit_cap; /* as in kern_softcap, or 0 */
};

/* Of a stack's head, which hyper-connections may wrap. */
static inline const struct head_block *head_of(const struct block *block) {
    return CONTAINER_OF(block->inner ? block->inner : block, const struct head_block, base);
}

/* Adds both. The blocks that follow are the model's layers. */
struct head_block *add_ends(struct builder *b, enum presence output_bias);

/* Returns the unit of a table with a row for each token. */
uint32_t add_embedding(struct builder *b, const char *role);

/* A head with nothing in it yet. */
struct head_block *add_head(struct builder *b, uint32_t layer);

#endif
