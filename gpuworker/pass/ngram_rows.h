/* A batch's rows of the n-gram table, from storage through a small cache.
 *
 * They follow from the tokens alone. So the ioserver gathers them while the pass begins, and those
 * of a prompt's next pass while this one runs. */
#ifndef NTX_GPUWORKER_PASS_NGRAM_ROWS_H
#define NTX_GPUWORKER_PASS_NGRAM_ROWS_H

#include "gpuworker/pass/batch.h"
#include "gpuworker/pass/cpu_share.h"
#include "gpuworker/weights/transfer.h"

struct ngram_rows;

/* For batches of up to `n_tokens`. `share` lends its threads, and may be NULL. */
struct ngram_rows *ngram_rows_new(const struct ngram_table *table, uint32_t n_tokens,
                                  struct transfers *transfers, const struct cpu_share *share,
                                  struct err *err);
void ngram_rows_free(struct ngram_rows *rows);

/* After the second, each token's embedding is in the batch's input. The batch must have been
 * described. A pass that is cancelled may leave the second out. */
int ngram_rows_start(struct ngram_rows *rows, const struct batch *batch, struct err *err);
int ngram_rows_finish(struct ngram_rows *rows, struct err *err);

#endif
