/* The tokens that are not made by merging: which of them end generation, and where a text
 * names them. */
#ifndef NTX_FRONTEND_TEXT_TOKENIZER_SPECIALS_H
#define NTX_FRONTEND_TEXT_TOKENIZER_SPECIALS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "frontend/text/marker.h"
#include "frontend/text/span.h"
#include "frontend/text/tokenizer/vocab.h"
#include "frontend/text/tokens.h"
#include "shared/err.h"
#include "shared/model/gguf.h"

enum { SPECIALS_MAX_BYTES = 1024 }; /* of one token's spelling */

struct specials {
    const struct vocab *vocab;
    int32_t bos, eos; /* or TOKEN_NONE */
    struct tokens ends, suppressed;
    bool is_harmony;
    struct special_shape *shapes; /* by size, up to the longest */
    size_t longest;
};

/* Also retypes as control tokens those of `vocab` that are well known to be, since converters
 * often get them wrong. `specials` starts as {0}, and needs specials_fini even after a failure. */
int specials_init(struct specials *specials, struct vocab *vocab, const struct gguf *gguf,
                  struct err *err);
void specials_fini(struct specials *specials);

/* `token` may be any number. */
enum marker specials_marker(const struct specials *specials, int32_t token);

/* Whether only a template may write it in a chat: a control token, or a user-defined one that is
 * named like one, as Gemma 4's <|tool_call> and <|"|> are. */
bool specials_is_reserved(const struct specials *specials, int32_t token);

/* A special token, or the text between two. */
struct fragment {
    struct span text; /* never empty */
    int32_t token;    /* TOKEN_NONE for plain text */
};

struct fragments {
    struct fragment *items; /* the caller frees it */
    size_t count, capacity;
};

/* Cuts `text` at its user-defined tokens, and if asked at its control tokens too. Where two
 * overlap, the longer wins. `foreign` is NULL, or is nonzero for each byte of the text that may be
 * no part of a reserved token. */
struct fragments specials_split(const struct specials *specials, struct span text,
                                bool with_control, const char *foreign);

#endif
