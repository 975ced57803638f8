/* Text to tokens and back, by the vocabulary in a GGUF header, with the same ids as llama.cpp.
 * A tokenizer never changes once made, so threads may share it. */
#ifndef NTX_FRONTEND_TEXT_TOKENIZER_TOKENIZER_H
#define NTX_FRONTEND_TEXT_TOKENIZER_TOKENIZER_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "frontend/text/marker.h"
#include "frontend/text/span.h"
#include "frontend/text/tokens.h"
#include "shared/err.h"
#include "shared/model/gguf.h"

enum { TOKENIZER_MAX_TEXT_BYTES = 16 << 20 };

enum tokenize_flag {
    /* BOS before the text and EOS after it, each only if the vocabulary asks for it. */
    TOKENIZE_ADD_BOS = 1 << 0,
    /* With the above: add no BOS if the text itself begins with one. For prompts. */
    TOKENIZE_SINGLE_BOS = 1 << 1,
    /* "<|eot_id|>" becomes its control token; otherwise it stays text. User-defined tokens are
     * ordinary words of the vocabulary, and are found either way. */
    TOKENIZE_PARSE_SPECIAL = 1 << 2,
};

struct tokenizer;

/* Copies what it needs, so `gguf` may be freed. Errors name the key, but not the file. */
struct tokenizer *tokenizer_new(const struct gguf *gguf, struct err *err);
void tokenizer_free(struct tokenizer *tokenizer);

/* Appends to `tokens`, which a failure leaves as it was. The text may hold any bytes, NUL and
 * invalid UTF-8 included; one that the vocabulary cannot spell is an error, never dropped. */
int tokenizer_encode(const struct tokenizer *tokenizer, const char *text, size_t size,
                     unsigned flags, struct tokens *tokens, struct err *err);

/* The same for what a chat template wrote. `foreign` is nonzero for each byte that came from a
 * user, and no control token, nor a user-defined one such as <|"|>, is made from one of those;
 * otherwise the tokens are those of the whole text. BOS is added if the vocabulary asks for it and
 * the template wrote none; EOS never is. */
int tokenizer_encode_chat(const struct tokenizer *tokenizer, struct span text, const char *foreign,
                          struct tokens *tokens, struct err *err);

/* The bytes that a token adds to generated text, which may be part of a character. Control tokens
 * and ids outside the vocabulary (a model's padding) add none, but a marker adds its name, as in
 * llama.cpp. Valid while the tokenizer lives. */
struct span tokenizer_piece(const struct tokenizer *tokenizer, int32_t token);

/* The same, but a control token gives its name, such as "<s>". */
struct span tokenizer_spelling(const struct tokenizer *tokenizer, int32_t token);

/* Whether it is a control or user-defined token, which a text's name for it always becomes. */
bool tokenizer_is_special(const struct tokenizer *tokenizer, int32_t token);

/* MARKER_NONE for any other number, and for all in a vocabulary that is not harmony's. */
enum marker tokenizer_marker(const struct tokenizer *tokenizer, int32_t token);

uint32_t tokenizer_n_tokens(const struct tokenizer *tokenizer);
int32_t tokenizer_bos(const struct tokenizer *tokenizer); /* or TOKEN_NONE */
int32_t tokenizer_eos(const struct tokenizer *tokenizer); /* or TOKEN_NONE */
bool tokenizer_adds_bos(const struct tokenizer *tokenizer);

/* The tokens that end generation: end of text, of turn and of message. */
const struct tokens *tokenizer_end_tokens(const struct tokenizer *tokenizer);
bool tokenizer_is_end(const struct tokenizer *tokenizer, int32_t token);

/* Those that the model must never generate, such as the marks of an image. */
const struct tokens *tokenizer_suppressed_tokens(const struct tokenizer *tokenizer);

#endif
