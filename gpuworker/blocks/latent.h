/* Multi-head latent attention (arXiv:2405.04434). All heads' keys and values are linear in one
 * small latent, so a token leaves only that in the cache, with one key for RoPE that they share.
 * Each head's query is taken into the latent's space, attends there, and is taken out again. */
#ifndef NTX_GPUWORKER_BLOCKS_LATENT_H
#define NTX_GPUWORKER_BLOCKS_LATENT_H

#include "gpuworker/blocks/attention.h"

/* As attention_read. The second is for heads in which nothing turns, and checks no KV heads. */
struct attention_shape latent_read(struct builder *b);
struct attention_shape latent_read_unturned(struct builder *b);

void add_latent_attention(struct builder *b, uint32_t layer, const struct attention_shape *shape);

#endif
