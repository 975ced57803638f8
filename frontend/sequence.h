/* One sequence on the worker, with its sampler: tokens go in, and the next one comes out. Stepping
 * is asynchronous, so that many sequences can share the worker's passes. */
#ifndef NTX_FRONTEND_SEQUENCE_H
#define NTX_FRONTEND_SEQUENCE_H

#include <stdint.h>

#include "frontend/client.h"
#include "frontend/text/logits.h"
#include "frontend/text/sampler.h"
#include "shared/err.h"

struct sequence;

/* Asks nothing of the worker yet. `n_logprobs` is at most the model's n_vocab. */
struct sequence *sequence_new(struct client *client, const struct sampler_params *params,
                              uint32_t n_logprobs, struct err *err);

/* Abandons any step in flight. If the sequence is open, the worker keeps it until we disconnect. */
void sequence_free(struct sequence *sequence);

/* Both wait. The worker already holds the first `*n_cached` of `prompt`: feed it the rest. */
int sequence_open(struct sequence *sequence, const int32_t *prompt, uint32_t n_tokens,
                  uint32_t *n_cached, struct err *err);
int sequence_close(struct sequence *sequence, struct err *err);

/* Starts a step that appends one token or more. `progress` may be NULL. */
int sequence_feed(struct sequence *sequence, const int32_t *tokens, uint32_t n_tokens,
                  const struct client_progress *progress, struct err *err);

/* Waits for that step and chooses the token that follows, but does not feed it. */
int sequence_sample(struct sequence *sequence, int32_t *token, struct err *err);

/* The likeliest tokens at the last choice, before any sampler. */
const struct logprob *sequence_logprobs(const struct sequence *sequence);

#endif
