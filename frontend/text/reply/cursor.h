/* Reads an answer that is still growing. Whatever looks past the end of the text gets "no" and
 * leaves the cursor starved. The caller then throws that step's result away and tries again with
 * more text, so that no decision depends on how the answer was cut. */
#ifndef NTX_FRONTEND_TEXT_REPLY_CURSOR_H
#define NTX_FRONTEND_TEXT_REPLY_CURSOR_H

#include <stdbool.h>
#include <stddef.h>

#include "frontend/text/span.h"

enum { CURSOR_END = -1 };

struct cursor {
    struct span text;
    size_t at;
    bool is_final; /* no more text will come, so nothing starves */
    bool is_cut;   /* and it was not the model that ended it */
    bool is_starved;
};

/* What a step of reading did. */
enum progress { PROGRESS_MORE, PROGRESS_DONE, PROGRESS_FAILED };

static inline bool is_space(int byte) {
    return byte == ' ' || byte == '\n' || byte == '\r' || byte == '\t';
}

struct span space_trim(struct span text);

/* The next byte, or CURSOR_END. */
static inline int cursor_peek(struct cursor *cursor) {
    if (cursor->at < cursor->text.size) return (unsigned char)cursor->text.data[cursor->at];
    cursor->is_starved |= !cursor->is_final;
    return CURSOR_END;
}

static inline struct span cursor_since(const struct cursor *cursor, size_t start) {
    return span_slice(cursor->text, start, cursor->at);
}

void cursor_skip_space(struct cursor *cursor);

/* Moves to the next of the `bytes`, or to the end, without starving. */
void cursor_skip_to(struct cursor *cursor, const char *bytes);

/* Each moves past what it is given if that comes next, and otherwise stays. Nothing matches an
 * empty tag. */
bool cursor_take(struct cursor *cursor, struct span bytes);
bool cursor_take_tag(struct cursor *cursor, struct span tag);  /* any white space within it */
bool cursor_take_next(struct cursor *cursor, struct span tag); /* and before it */

static inline bool cursor_take_word(struct cursor *cursor, const char *word) {
    return cursor_take_next(cursor, span_of(word));
}

/* As cursor_take_next, but it stays either way. */
bool cursor_sees(struct cursor *cursor, struct span tag);

/* Whether only white space is left. */
bool cursor_sees_end(struct cursor *cursor);

#endif
