/* A style's tags as one vocabulary spells them, and the tools that may be called: all that reading
 * or constraining an answer has to know.
 *
 * Where the vocabulary has a special token for a part of a tag, the model means the tag only by
 * that token. So an answer is read as its text with the byte GRAMMAR_MARKER, which UTF-8 never has,
 * before the name of each such token, and the tags here have that byte in the same places. */
#ifndef NTX_FRONTEND_TEXT_REPLY_MARKUP_H
#define NTX_FRONTEND_TEXT_REPLY_MARKUP_H

#include <jansson.h>

#include "frontend/text/buffer.h"
#include "frontend/text/reply/style.h"
#include "frontend/text/tokenizer/tokenizer.h"

struct markup {
    const struct style *style;
    const struct tokenizer *tokenizer;
    struct span tags[N_TAGS]; /* empty where the style has none */
    struct tokens markers;    /* the special tokens in them */
    struct buffer storage;
    json_t *functions; /* by name */
};

/* `tools` and `allowed` are as in struct reply_spec. */
void markup_init(struct markup *markup, const struct style *style,
                 const struct tokenizer *tokenizer, json_t *tools, const json_t *allowed);
void markup_fini(struct markup *markup);

/* Appends text as an answer would be read if it had a marker's token wherever its name begins with
 * a byte that is not `foreign`. That may be NULL. */
void markup_mark(const struct markup *markup, struct span text, const char *foreign,
                 struct buffer *out);

/* Appends marked text as plain text. */
void markup_unmark(struct span text, struct buffer *out);

static inline bool markup_is_strict(const json_t *function) {
    return json_is_true(json_object_get(function, "strict"));
}

#endif
