/* The two shapes of a choice's `logprobs`: a chat's list of entries, and a text completion's four
 * parallel lists. */
#ifndef NTX_FRONTEND_OPENAI_LOGPROBS_H
#define NTX_FRONTEND_OPENAI_LOGPROBS_H

#include "frontend/openai/openai.h"

/* An object of that shape, with no tokens yet. */
json_t *logprobs_new(enum openai_route route);

void logprobs_add_chat(json_t *logprobs, const struct tokenizer *tokenizer,
                       const struct generation_token *token);

/* `*offset` is where the token's text begins, in characters, and is moved past it. */
void logprobs_add_text(json_t *logprobs, const struct tokenizer *tokenizer,
                       const struct generation_token *token, size_t *offset);

/* How many characters begin in these bytes. */
size_t logprobs_count_characters(struct span bytes);

#endif
