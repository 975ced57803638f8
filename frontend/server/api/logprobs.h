/* A choice's log-probabilities. They wait as plain numbers, since JSON takes fifty times the
 * memory, and leave in one of two shapes: a chat's list of entries, or a text completion's four
 * parallel lists. */
#ifndef NTX_FRONTEND_SERVER_API_LOGPROBS_H
#define NTX_FRONTEND_SERVER_API_LOGPROBS_H

#include "frontend/server/api/api.h"

/* Start from {0}. */
struct logprobs {
    struct logprob *rows; /* for each token, itself and then the n_top likeliest */
    size_t *offsets;      /* where each token's text begins, in characters */
    size_t n_rows, capacity;
    uint32_t n_top;
};

/* Every token must have the same n_top. A prompt's first has a logprob of NAN, and no `top`. */
void logprobs_add(struct logprobs *logprobs, const struct generation_token *token, size_t offset);

/* Removes the rows. The caller releases the result. */
json_t *logprobs_take(struct logprobs *logprobs, enum api_route route,
                      const struct tokenizer *tokenizer);

void logprobs_fini(struct logprobs *logprobs);

/* How many characters begin in these bytes. */
size_t logprobs_count_characters(struct span bytes);

#endif
