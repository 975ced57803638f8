/* A batch's rows of the n-gram table, from storage through a small cache. */
#ifndef NTX_GPUWORKER_PASS_NGRAM_ROWS_H
#define NTX_GPUWORKER_PASS_NGRAM_ROWS_H

#include "gpuworker/pass/batch.h"
#include "gpuworker/weights/weights.h"

struct ngram_rows;

/* For batches of up to `n_tokens`. */
struct ngram_rows *ngram_rows_new(const struct ngram_table *table, uint32_t n_tokens);
void ngram_rows_free(struct ngram_rows *rows);

/* Writes each token's embedding into the batch's input. All misses are read together. */
int ngram_rows_embed(struct ngram_rows *rows, struct weights *weights, const struct batch *batch,
                     struct err *err);

#endif
