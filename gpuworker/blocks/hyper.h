/* Hyper-connections, which stand between a block and the residual streams in place of its norm.
 * kernels/hyper.h says what they compute. */
#ifndef NTX_GPUWORKER_BLOCKS_HYPER_H
#define NTX_GPUWORKER_BLOCKS_HYPER_H

#include "gpuworker/model/builder.h"

/* Gives the model its streams. It comes before any block is added. */
void hyper_read(struct builder *b);

/* The one block that is added between these two reads the streams through the tensors whose roles
 * begin with `prefix`, and unless it is a head it adds to them. The second returns the block that
 * stands for both. In a model with one stream they add nothing. */
void hyper_begin(struct builder *b, uint32_t layer, const char *prefix, bool is_head);
const struct block *hyper_end(struct builder *b);

#endif
