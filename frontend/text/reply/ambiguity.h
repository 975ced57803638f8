/* Nothing is escaped between tags, so a tag that the model misspelt or doubled reads as a part of
 * the key or the value around it. A tool must not run with that. These find such parameters, whose
 * calls are then no calls. */
#ifndef NTX_FRONTEND_TEXT_REPLY_AMBIGUITY_H
#define NTX_FRONTEND_TEXT_REPLY_AMBIGUITY_H

#include <jansson.h>
#include <stdbool.h>

#include "frontend/text/reply/keys.h"
#include "frontend/text/reply/markup.h"

/* A parameter that has been read as a string. */
struct written_parameter {
    const struct markup *markup;
    const json_t *schema; /* the tool's */
    struct key_tag key;
    struct span value; /* marked, and without its padding */
    bool is_padded;    /* a line break came before the value */
    bool is_closed;    /* by its own tag */
};

bool ambiguity_in_key(const json_t *schema, struct span key);
bool ambiguity_in_value(const struct written_parameter *parameter);

#endif
