/* Holds an answer to a JSON schema, token by token. What it lets through is valid UTF-8 and valid
 * JSON, and can always be finished. docs/structured-output.md lists the keywords and the limits.
 *
 * A grammar and a grammar_vocab never change once made, so threads and sequences may share them.
 * A grammar_state belongs to one sequence. */
#ifndef NTX_FRONTEND_TEXT_GRAMMAR_GRAMMAR_H
#define NTX_FRONTEND_TEXT_GRAMMAR_GRAMMAR_H

#include <jansson.h>
#include <stdbool.h>
#include <stdint.h>

#include "frontend/text/tokenizer/tokenizer.h"
#include "shared/err.h"

#define GRAMMAR_THINK_OPEN "<think>"
#define GRAMMAR_THINK_CLOSE "</think>"

enum grammar_reasoning {
    GRAMMAR_REASONING_NONE,
    GRAMMAR_REASONING_OPTIONAL, /* the answer may begin with <think>, free text and </think> */
    GRAMMAR_REASONING_OPEN,     /* the prompt ended inside <think>: free text until </think> */
    GRAMMAR_REASONING_CHANNELS, /* harmony: a message of analysis may come first */
};

/* An answer is the reasoning, the prefix, one JSON value and the suffix. {0} is any JSON object. */
struct grammar_spec {
    json_t *schema;              /* only read; NULL for any object */
    const char *prefix, *suffix; /* literal UTF-8, or NULL */
    enum grammar_reasoning reasoning;
    /* With CHANNELS a header takes the place of the prefix: that of the final answer, or if this is
     * an object of names and their arguments' schemas, that of a call of one of them. */
    json_t *functions;
};

struct grammar;

/* Keeps nothing of `spec`. Fails with EINVAL, naming the keyword and its place, for a schema that
 * is malformed, that nothing satisfies, that is past a limit or that would not be enforced. */
struct grammar *grammar_new(const struct grammar_spec *spec, struct err *err);
void grammar_free(struct grammar *grammar);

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
 * allowed just when grammar_may_end. Other control tokens never are, unless one spells <think>,
 * </think> or a part of the prefix or suffix, at the place where that is due. Where harmony has a
 * marker, only that token will do, and not its name in text. */
bool grammar_allows(struct grammar_state *state, int32_t token);

/* Moves past a token. One that is not allowed fails with EINVAL and changes nothing. */
int grammar_accept(struct grammar_state *state, int32_t token, struct err *err);

/* Whether the text so far is a whole answer. */
bool grammar_may_end(struct grammar_state *state);

/* Sets the logit of every token that grammar_allows would refuse to -INFINITY, and returns how many
 * are allowed. That is 0 only if the vocabulary cannot spell what has to come next. */
uint32_t grammar_mask(struct grammar_state *state, float *logits, uint32_t n_logits);

#endif
