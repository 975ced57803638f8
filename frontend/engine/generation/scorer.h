/* The log-probabilities of a prompt's own tokens. The prompt is fed in chunks whose nodes all keep
 * their logits, and the rows of a chunk are then fetched a few at a time. */
#ifndef NTX_FRONTEND_ENGINE_GENERATION_SCORER_H
#define NTX_FRONTEND_ENGINE_GENERATION_SCORER_H

#include "frontend/engine/client.h"
#include "frontend/engine/generation/generate.h"

struct scorer;

/* `prompt` must outlive it, and not grow before the last token has been taken. */
struct scorer *scorer_new(const struct tokens *prompt, uint32_t n_vocab, uint32_t n_top);
void scorer_free(struct scorer *scorer); /* accepts NULL */

/* The position of the next token to be scored, from 1 on. */
uint32_t scorer_next(const struct scorer *scorer);

/* Completes the next step of a sequence that holds `n_held` tokens, given the commit that would
 * keep them all. */
void scorer_aim(struct scorer *scorer, uint32_t n_held, struct client_step *step);
void scorer_withdraw(struct scorer *scorer);        /* if that step could not be submitted */
uint32_t scorer_n_fed(const struct scorer *scorer); /* the tokens that it feeds */

/* Returns 1 and fills all of `token` but its text; 0 if another step is needed; or -1. */
int scorer_take(struct scorer *scorer, struct generation_token *token, struct err *err);

#endif
