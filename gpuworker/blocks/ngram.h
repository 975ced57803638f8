/* The n-gram layer. model/ngram_table.h says which rows of its table a token has, and
 * kernels/ngram.h what is computed from them. */
#ifndef NTX_GPUWORKER_BLOCKS_NGRAM_H
#define NTX_GPUWORKER_BLOCKS_NGRAM_H

#include "gpuworker/model/builder.h"

/* Once ngram_table_read has run. A delta net must follow in the same layer, since the block keeps
 * its state in that one's pages. */
void add_ngram(struct builder *b, uint32_t layer);

#endif
