/* Reads one finished tool call, in JSON or in Qwen's XML. Its arguments keep the model's own
 * spelling, so that no number loses a digit. */
#ifndef NTX_FRONTEND_TEXT_REPLY_CALLS_H
#define NTX_FRONTEND_TEXT_REPLY_CALLS_H

#include <jansson.h>
#include <stdbool.h>

#include "frontend/text/buffer.h"
#include "frontend/text/span.h"

#define CALL_OPEN "<tool_call>"
#define CALL_CLOSE "</tool_call>"
#define CALL_PYTHON_TAG "<|python_tag|>"

/* The "function" of the tool with this name, or NULL. */
json_t *call_find_function(json_t *tools, struct span name);

/* Each appends the arguments, as a JSON object, and returns the name, which lives in `tools`. For
 * anything but a call of one of the tools it returns NULL, and may have appended something. */
const char *call_read_json(struct span text, json_t *tools, struct buffer *arguments);
const char *call_read_xml(struct span text, json_t *tools, struct buffer *arguments);

/* The same for the arguments alone. */
bool call_read_arguments(struct span text, struct buffer *arguments);

static inline bool call_is_space(char byte) {
    return byte == ' ' || byte == '\n' || byte == '\r' || byte == '\t';
}

/* Without the white space at either end. */
struct span call_trim(struct span text);

#endif
