/* Holds an answer to a graph (graph.h), token by token. What it lets through can always be
 * finished. docs/api.md lists the keywords of schemas, and the limits.
 *
 * A grammar and a grammar_vocab never change once made, so threads and sequences may share them.
 * A grammar_state belongs to one sequence. */
#ifndef NTX_FRONTEND_TEXT_GRAMMAR_GRAMMAR_H
#define NTX_FRONTEND_TEXT_GRAMMAR_GRAMMAR_H

#include <stdbool.h>
#include <stdint.h>

#include "frontend/text/tokenizer/tokenizer.h"
#include "shared/err.h"

/* A marker is a token that is read as this byte and then its name. UTF-8 never has the byte, so no
 * text can pass for the token. */
enum { GRAMMAR_MARKER = 0xFF };

/* Whether it is a special token with the name of one of `markers`. Names may occur twice. */
bool grammar_is_marker(const struct tokens *markers, const struct tokenizer *tokenizer,
                       int32_t token);

struct graph;
struct grammar;

/* Takes over what the graph holds. `markers` must outlive the result. */
struct grammar *grammar_new(const struct graph *graph, const struct tokens *markers);
void grammar_free(struct grammar *grammar); /* accepts NULL */

/* A tokenizer's tokens, arranged for grammar_mask. Making it takes tens of milliseconds, so keep
 * one for each tokenizer, which must outlive it. */
struct grammar_vocab;

struct grammar_vocab *grammar_vocab_new(const struct tokenizer *tokenizer);
void grammar_vocab_free(struct grammar_vocab *vocab);

/* The start of an answer. `grammar` and `vocab` must outlive it. */
struct grammar_state;

struct grammar_state *grammar_state_new(const struct grammar *grammar,
                                        const struct grammar_vocab *vocab);
void grammar_state_free(struct grammar_state *state);

/* Whether `token`, which may be any number, can come next. The tokens that end generation are
 * allowed just when the answer is whole. Other control tokens are allowed as markers, and in free
 * text that may end. Once choosing this token has taken too much work, none is allowed. */
bool grammar_allows(struct grammar_state *state, int32_t token);

/* Moves past a token. One that is not allowed fails with EINVAL and changes nothing. */
int grammar_accept(struct grammar_state *state, int32_t token, struct err *err);

/* Sets the logit of every token that grammar_allows would refuse to -INFINITY. Fails with EINVAL if
 * that takes too much work, and with EDOM if no token is left. */
int grammar_mask(struct grammar_state *state, float *logits, uint32_t n_logits, struct err *err);

#endif
