/* Cuts text into the words within which byte-level BPE merges, by the rules that
 * tokenizer.ggml.pre names. */
#ifndef NTX_FRONTEND_TEXT_TOKENIZER_PRETOKENIZER_H
#define NTX_FRONTEND_TEXT_TOKENIZER_PRETOKENIZER_H

#include <stdbool.h>

#include "frontend/text/span.h"
#include "shared/err.h"

/* What else the name says about its vocabulary. */
struct pretokenizer_traits {
    bool whole_words; /* a word that is a token is taken as it is, wherever merging would lead */
    bool add_bos;     /* unless the file says otherwise */
};

struct pretokenizer;

/* An unknown name is refused, with the list of known ones. */
struct pretokenizer *pretokenizer_new(struct span name, struct pretokenizer_traits *traits,
                                      struct err *err);
void pretokenizer_free(struct pretokenizer *pretokenizer);

typedef int pretokenizer_word_fn(void *context, struct span word, struct err *err);

/* Calls `take` on each word in turn, until it fails. The words are slices of `text`, none empty,
 * and together they are all of it. Invalid UTF-8 counts as symbols. */
int pretokenizer_split(const struct pretokenizer *pretokenizer, struct span text,
                       pretokenizer_word_fn *take, void *context, struct err *err);

#endif
