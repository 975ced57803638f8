/* The part of a sparse attention block that chooses what each token attends to. kernels/indexer.h
 * says how. */
#ifndef NTX_GPUWORKER_BLOCKS_INDEXER_H
#define NTX_GPUWORKER_BLOCKS_INDEXER_H

#include "gpuworker/model/builder.h"

struct indexer {
    uint32_t n_best; /* blocks of tokens */
    uint32_t unit;
    const struct vector *q_norm, *k_norm;
};

/* Returns n_best. The model's RoPE must have been read. */
uint32_t indexer_read(struct builder *b);

/* The part of that which every kind of indexer shares. Its budget counts n_counted for a block. */
uint32_t indexer_read_best(struct builder *b, uint32_t most_best, uint32_t n_counted);

/* Adds its unit to the latest block. */
struct indexer indexer_take(struct builder *b, uint32_t n_best);

/* As a block's `measure`. */
size_t indexer_measure(const struct indexer *indexer, struct kern_limits *limits);

/* Appends the steps that store its keys, and gives `attention` its cells if it needs any. */
void indexer_emit(const struct indexer *indexer, struct forward *f,
                  struct kern_attention *attention);

#endif
