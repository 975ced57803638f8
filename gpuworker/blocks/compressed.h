/* DeepSeek V4's attention. All heads share one key, which is the value too, and whose end turns.
 * A token attends to a short window of those, and in most layers also to one compressed key for
 * each earlier block of tokens: to all blocks of 128, or to the blocks of 4 that an indexer
 * chooses. The output is turned back, and passes a low rank for each group of heads.
 *
 * The window's pages also hold what the compressors read, and the lasting pages only what they
 * make. */
#ifndef NTX_GPUWORKER_BLOCKS_COMPRESSED_H
#define NTX_GPUWORKER_BLOCKS_COMPRESSED_H

#include "gpuworker/blocks/attention.h"

enum { COMPRESSED_FINE = 4, COMPRESSED_COARSE = 128 }; /* tokens in a block */

/* The layers with one size of block take turns with their rows, as kernels/compress.h says. The
 * caller sets the size, and leaves the rest 0. */
struct compression {
    uint32_t block_size;
    uint32_t n_layers, keys_at, index_keys_at;
};

/* As attention_read. */
struct attention_shape compressed_read(struct builder *b);

/* `compression` is NULL for a layer with a window alone. */
void add_compressed_attention(struct builder *b, uint32_t layer,
                              const struct attention_shape *shape, struct compression *compression);

#endif
