/* The list of tokens in a GGUF header: from id to spelling, type and bytes, and back by spelling.
 */
#ifndef NTX_FRONTEND_TEXT_TOKENIZER_VOCAB_H
#define NTX_FRONTEND_TEXT_TOKENIZER_VOCAB_H

#include <stdint.h>

#include "frontend/text/buffer.h"
#include "frontend/text/span.h"
#include "frontend/text/tokenizer/alphabet.h"
#include "frontend/text/tokens.h"
#include "shared/err.h"
#include "shared/model/gguf.h"

#define VOCAB_KEY(name) "tokenizer.ggml." name

enum { VOCAB_MAX_BYTES = 32 << 20 }; /* of all the spellings together */

/* The values of tokenizer.ggml.token_type. */
enum token_type {
    TOKEN_UNDEFINED,
    TOKEN_NORMAL,
    TOKEN_UNKNOWN,
    TOKEN_CONTROL,
    TOKEN_USER_DEFINED,
    TOKEN_UNUSED,
    TOKEN_BYTE,
};

/* The values of tokenizer.ggml.model. Gemma 4 spells as SentencePiece, and merges as BPE does. */
enum vocab_model { VOCAB_SENTENCEPIECE, VOCAB_BYTE_LEVEL, VOCAB_GEMMA4 };

/* Strings laid end to end: number i runs from starts[i] to starts[i + 1]. */
struct vocab_strings {
    struct buffer bytes;
    uint32_t *starts;
};

struct vocab {
    enum vocab_model model;
    enum alphabet alphabet;
    uint32_t n_tokens;
    uint8_t *types;                 /* enum token_type */
    struct vocab_strings spellings; /* as in the file */
    struct vocab_strings pieces;    /* the text that each stands for */
    struct vocab_slot *slots;       /* a hash table of the spellings */
    uint32_t slot_mask;
};

/* `vocab` starts as {0}, and needs vocab_fini even after a failure. */
int vocab_init(struct vocab *vocab, const struct gguf *gguf, enum vocab_model model,
               struct err *err);
void vocab_fini(struct vocab *vocab);

/* Or TOKEN_NONE. Of two tokens with one spelling, the later. */
int32_t vocab_find(const struct vocab *vocab, struct span spelling);

/* As gguf_get_array, for an array with one element for each token. */
int vocab_get_column(const struct vocab *vocab, const struct gguf *gguf, const char *key,
                     enum gguf_type element, struct gguf_array *column, struct err *err);

/* As gguf_get_u32, for a key that holds a token's id. One that is no token counts as absent. */
int vocab_get_id(const struct vocab *vocab, const struct gguf *gguf, const char *key,
                 int32_t *token, struct err *err);

static inline struct span vocab_string(const struct vocab_strings *strings, int32_t token) {
    return span_slice(buffer_span(&strings->bytes), strings->starts[token],
                      strings->starts[token + 1]);
}

/* For "%.*s": as much of a string from a file as belongs in an error. */
#define QUOTED(string) (int)((string).size < 60 ? (string).size : 60), (string).data

#endif
