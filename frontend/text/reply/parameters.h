/* Reads arguments that are written as tags, such as <parameter=path>a.txt</parameter>, and writes
 * them as a JSON object. Nothing in a value is escaped, so the tool's schema has to say what type a
 * value has, and which of the tags within it are text. */
#ifndef NTX_FRONTEND_TEXT_REPLY_PARAMETERS_H
#define NTX_FRONTEND_TEXT_REPLY_PARAMETERS_H

#include <jansson.h>
#include <stdbool.h>

#include "frontend/text/buffer.h"
#include "frontend/text/reply/cursor.h"
#include "frontend/text/reply/loose.h"
#include "frontend/text/reply/markup.h"

/* Start from {.markup, .schema, .keys}. */
struct parameters {
    const struct markup *markup;
    const json_t *schema;
    struct buffer *keys; /* those read so far, each between two line breaks */
    uint8_t phase;
    size_t key_start, value_start; /* of the parameter at hand, in the answer */
    size_t literal_end;            /* up to here, the tags in its value are known to be text */
    struct loose json;
};

/* Whether a parameter or the end of the call comes next. */
bool parameters_begin(const struct markup *markup, struct cursor *cursor);

/* Reads a little further. When it is DONE, the object is closed and the call's closing tags are
 * still to come. */
enum progress parameters_step(struct parameters *parameters, struct cursor *cursor,
                              struct buffer *out);

#endif
