/* Reads one value as models write JSON, and writes it as valid JSON, in the model's own spelling
 * where that is valid, so that no number loses a digit. It mends only what has one meaning: raw
 * line breaks in strings, a comma before a closing bracket, Python's quotes and words, bare keys,
 * and Gemma's strings. */
#ifndef NTX_FRONTEND_TEXT_REPLY_LOOSE_H
#define NTX_FRONTEND_TEXT_REPLY_LOOSE_H

#include <stdbool.h>
#include <stdint.h>

#include "frontend/text/buffer.h"
#include "frontend/text/reply/cursor.h"

/* Start from {.raw_quote = the tag of strings without escapes, or an empty span}. */
struct loose {
    struct span raw_quote;
    uint64_t objects; /* a bit for each open bracket, the innermost lowest: 1 for { */
    uint8_t depth, phase;

    /* In a string */
    char quote; /* 0 for raw_quote */
    bool is_key, has_escape, has_lone_backslash;
};

/* Reads a little further. The last byte of the value is written by the step that is DONE. */
enum progress loose_step(struct loose *loose, struct cursor *cursor, struct buffer *out);

/* All the steps at once. False if the value is malformed or the cursor starves. */
bool loose_read(struct span raw_quote, struct cursor *cursor, struct buffer *out);

/* Appends marked text as the inside of a JSON string. */
void loose_escape(struct span text, struct buffer *out);

#endif
