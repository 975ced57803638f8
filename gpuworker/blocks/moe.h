/* The feed-forward block as a mixture of experts. Families reach it through ffn.h. */
#ifndef NTX_GPUWORKER_BLOCKS_MOE_H
#define NTX_GPUWORKER_BLOCKS_MOE_H

#include "gpuworker/blocks/ffn.h"

/* Reads the number of experts, their width and how they are chosen. */
void moe_read(struct builder *b, struct ffn_shape *shape, enum ffn_kinds kind);

void add_moe(struct builder *b, uint32_t layer, const struct ffn_shape *shape);

#endif
