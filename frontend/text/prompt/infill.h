/* The prompt that has a code model write what lies between two texts:
 *
 *   [<repo>myproject\n <file>NAME\nTEXT ... <file>filename\n] <prefix>PREFIX<suffix>SUFFIX<middle>
 *
 * It is llama-server's. No part of the texts becomes a control token. */
#ifndef NTX_FRONTEND_TEXT_PROMPT_INFILL_H
#define NTX_FRONTEND_TEXT_PROMPT_INFILL_H

#include "frontend/text/tokenizer/tokenizer.h"

enum infill_token {
    INFILL_PREFIX,
    INFILL_SUFFIX,
    INFILL_MIDDLE,
    INFILL_REPOSITORY,
    INFILL_FILE,
    INFILL_N_TOKENS,
};

struct infill_tokens {
    int32_t ids[INFILL_N_TOKENS]; /* TOKEN_NONE for each that the vocabulary lacks */
};

struct infill_tokens infill_find_tokens(const struct gguf *gguf, const struct tokenizer *tokenizer);

struct infill_file {
    struct span name, text;
};

struct infill {
    struct span prefix, typed, suffix; /* `typed` ends the prefix, and is tokenized by itself */
    bool is_in_repository;             /* with the part in brackets, for these other files: */
    const struct infill_file *files;
    size_t n_files;
};

/* Appends to `tokens`. ENOTSUP if the model lacks one of the three tokens that it needs. */
int infill_encode(const struct infill *infill, const struct infill_tokens *controls,
                  const struct tokenizer *tokenizer, struct tokens *tokens, struct err *err);

#endif
