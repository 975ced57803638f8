/* JSON as clients and models really write it. Jansson refuses two things that are valid by the
 * standard, and that JavaScript writes freely: half a surrogate pair, where a string was cut, and
 * numbers beyond 64 bits. */
#ifndef NTX_FRONTEND_TEXT_JSON_H
#define NTX_FRONTEND_TEXT_JSON_H

#include <jansson.h>

#include "frontend/text/buffer.h"
#include "frontend/text/span.h"

enum json_read_flag {
    JSON_READ_REALS = 1 << 0,  /* every number becomes a real */
    JSON_READ_DIGITS = 1 << 1, /* an integer that is too large becomes a string: see below */
};

/* Such a string is these bytes and the digits. Only templates are given one, and write a number. */
#define JSON_DIGITS_MARK ((struct span){"\0\xEF\xB7\x90", 4})

/* Reads any value. Half a pair becomes U+FFFD, and so does U+0000 in a key. An integer that is too
 * large becomes the nearest real, and so does a real. `fault` may be NULL; its position is in
 * `text`. */
json_t *json_read(struct span text, unsigned flags, json_error_t *fault);

/* A new string of the value's JSON, whose numbers have no more digits than it takes to read them
 * back: 0.1, not 0.10000000000000001. NULL for NULL. */
json_t *json_to_text(const json_t *value);

enum { JSON_MAX_ESCAPE_BYTES = 6 };

/* Spells one byte of a string as json_dumps does, and returns how many that takes. */
size_t json_escape(char byte, char escape[static JSON_MAX_ESCAPE_BYTES]);

#endif
