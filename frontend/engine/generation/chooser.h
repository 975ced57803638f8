/* From a step's logits to the next token: the grammar, the sampler and the log-probabilities. It
 * asks the worker for as few logits as give the token that the whole row would. */
#ifndef NTX_FRONTEND_ENGINE_GENERATION_CHOOSER_H
#define NTX_FRONTEND_ENGINE_GENERATION_CHOOSER_H

#include <stdbool.h>
#include <stdint.h>

#include "frontend/engine/client.h"
#include "frontend/engine/generation/generate.h"
#include "frontend/text/grammar/grammar.h"
#include "shared/err.h"

enum { CHOOSER_MAX_ROWS = 16 };

struct chooser;

struct chooser *chooser_new(const struct generation_request *request, uint32_t n_vocab,
                            struct err *err);
void chooser_free(struct chooser *chooser);

/* Once, before the first choice; until then a chooser is small. `vocab` is needed only with a
 * grammar, which is the request's. */
void chooser_begin(struct chooser *chooser, const struct tokens *prompt,
                   const struct grammar *grammar, const struct grammar_vocab *vocab);

/* Lets go of the grammar but keeps the outputs of a step in flight. No choice may follow. */
void chooser_retire(struct chooser *chooser);

const struct sampler *chooser_sampler(const struct chooser *chooser);

/* Makes this the next choice, whatever the sampler would take. It needs a step of its own. */
void chooser_force(struct chooser *chooser, int32_t token);

/* Points a step's outputs at the chooser. Of its rows, which are at most CHOOSER_MAX_ROWS, only the
 * first may be left. */
void chooser_aim(struct chooser *chooser, struct client_step *step);

/* After that step: whether it brought what the next choice needs, if that is made at `node`. */
bool chooser_has_row(const struct chooser *chooser, int32_t node);

/* Returns 1 and fills all of `token` but its text; or 0 if the grammar left too few candidates, in
 * which case the same row must be asked for again; or -1. */
int chooser_choose(struct chooser *chooser, int32_t node, struct generation_token *token,
                   struct err *err);

#endif
