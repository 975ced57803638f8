/* Reads the tag that names a parameter, such as <parameter=path>, in a style of SYNTAX_TAGS. */
#ifndef NTX_FRONTEND_TEXT_REPLY_KEYS_H
#define NTX_FRONTEND_TEXT_REPLY_KEYS_H

#include <stdbool.h>

#include "frontend/text/reply/cursor.h"
#include "frontend/text/reply/markup.h"

struct key_tag {
    struct span text;
    unsigned types; /* as far as the tag itself says */
    bool is_mended; /* it lacked a part */
};

/* Moves past the tag and any white space before it, if that comes next. */
bool key_take(const struct markup *markup, struct cursor *cursor, struct key_tag *key);

/* The same, but it stays either way. */
bool key_is_next(const struct markup *markup, struct cursor *cursor);

/* GLM has two tags between a key and its value. This is the second, and empty in other styles. */
struct span key_value_open(const struct markup *markup);

/* Whether the opening of a call comes next, up to its first key. */
bool key_begins_call(const struct markup *markup, struct cursor *cursor);

#endif
