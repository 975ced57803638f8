/* The little that the worker, which does not tokenize, needs from a model's list of tokens. */
#ifndef NTX_GPUWORKER_MODEL_VOCABULARY_H
#define NTX_GPUWORKER_MODEL_VOCABULARY_H

#include <stdint.h>

#include "shared/model/gguf.h"

enum { VOCABULARY_MAX_SAMPLE = 256 };

/* Writes a fixed passage of plain English as tokens, one for each word, and returns their number.
 * An arbitrary token stands for a word that the vocabulary does not hold whole. */
uint32_t vocabulary_sample(const struct gguf *metadata, uint32_t n_vocab,
                           int32_t tokens[VOCABULARY_MAX_SAMPLE]);

#endif
