/* A row of logits cut down to what a sampler usually needs. */
#ifndef NTX_GPUWORKER_PASS_TOP_H
#define NTX_GPUWORKER_PASS_TOP_H

#include <stdint.h>

#include "shared/ipc/work_proto.h"

/* Puts the n_top <= n_vocab best into `best`, falling, the lower token first in a tie. Fails if the
 * row holds a NaN, which no order could show. */
int top_select(const float *row, uint32_t n_vocab, struct work_candidate *best, uint32_t n_top,
               struct err *err);

double top_log_sum_exp(const float *row, uint32_t n_vocab, float largest);

#endif
