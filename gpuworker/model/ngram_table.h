/* A table with rows for a token's last 2 tokens, its last 3, and so on. Each length has several
 * heads, which hash the tokens into a range of rows of their own; a token's rows are joined.
 *
 * It can be larger than RAM and a token needs a few bytes of it, so no plan places it. */
#ifndef NTX_GPUWORKER_MODEL_NGRAM_TABLE_H
#define NTX_GPUWORKER_MODEL_NGRAM_TABLE_H

#include "gpuworker/model/shards.h"

struct builder;

enum { NGRAM_MAX_SIZE = 8, NGRAM_MAX_HEADS = 64 };

struct ngram_table {
    uint32_t size; /* of the longest n-gram, or 0 if the model has no table */
    uint32_t n_heads;
    uint32_t boundary; /* a token that no n-gram reaches past */
    uint64_t multipliers[NGRAM_MAX_SIZE];
    uint64_t first_rows[NGRAM_MAX_HEADS], n_rows[NGRAM_MAX_HEADS];
    struct tensor tensor;
};

/* Fills in the model's, before any block of a layer is added. */
void ngram_table_read(struct builder *b);

/* `tokens` is a token and then those before it, the latest first; `count` is below `size` only at
 * the start of a sequence. It gives a row for each head. */
void ngram_table_find(const struct ngram_table *table, const int32_t *tokens, uint32_t count,
                      uint32_t *rows);

#endif
