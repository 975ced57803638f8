/* Turns a word into tokens. All kinds of vocabulary do it alike: start from characters, and keep
 * joining the best-ranked pair of neighbours, the leftmost among equals. SentencePiece ranks a pair
 * by the score of the token that it makes, and the others by its place in a list of merges. */
#ifndef NTX_FRONTEND_TEXT_TOKENIZER_MERGE_H
#define NTX_FRONTEND_TEXT_TOKENIZER_MERGE_H

#include "frontend/text/span.h"
#include "frontend/text/tokenizer/vocab.h"
#include "frontend/text/tokens.h"
#include "shared/err.h"
#include "shared/model/gguf.h"

struct merge_rules;

/* `vocab` must outlive the rules. */
struct merge_rules *merge_rules_new(const struct vocab *vocab, const struct gguf *gguf,
                                    struct err *err);
void merge_rules_free(struct merge_rules *rules);

/* One thread's working memory, kept from word to word. */
struct merger;

struct merger *merger_new(const struct merge_rules *rules);
void merger_free(struct merger *merger);

/* Appends the tokens of a word that is spelled in the vocabulary's alphabet, in O(n log n) time.
 * Fails if the word needs a byte for which there is no token. */
int merger_run(struct merger *merger, struct span word, struct tokens *tokens, struct err *err);

#endif
