/* Strict UTF-8: no overlong forms, no surrogates, nothing above U+10FFFF. */
#ifndef NTX_FRONTEND_TEXT_UTF8_H
#define NTX_FRONTEND_TEXT_UTF8_H

#include <stddef.h>
#include <stdint.h>

#include "frontend/text/buffer.h"
#include "frontend/text/span.h"

enum {
    UTF8_INVALID = -1,
    UTF8_CUT = -2, /* the text ends inside what could still become a character */
    UTF8_REPLACEMENT = 0xFFFD,
    UTF8_LAST_CODE = 0x10FFFF,
};

struct utf8_char {
    int32_t code;  /* a code point, UTF8_INVALID or UTF8_CUT */
    uint32_t size; /* at least 1; of a fault, the bytes that one U+FFFD stands for */
};

static inline bool utf8_is_continuation(char byte) {
    return (byte & 0xC0) == 0x80;
}

/* The character at `offset`, which is less than text.size. */
struct utf8_char utf8_decode(struct span text, size_t offset);

/* The offset of the first fault, or text.size. */
size_t utf8_valid_size(struct span text);

void utf8_append(struct buffer *buffer, int32_t code);

/* Appends `bytes` with U+FFFD in place of each fault. */
void utf8_append_valid(struct buffer *buffer, struct span bytes);

#endif
