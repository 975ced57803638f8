/* The characters that \p{NAME} stands for, by PCRE2's tables. */
#ifndef NTX_FRONTEND_TEXT_GRAMMAR_PROPERTY_H
#define NTX_FRONTEND_TEXT_GRAMMAR_PROPERTY_H

#include <stdbool.h>

#include "frontend/text/buffer.h"

enum { PROPERTY_STEPS = 4 << 20 }; /* of work: it asks about every character */

/* Appends to a list of struct code_range. False unless the name is that of a general category, a
 * binary property or a script. */
bool property_add_ranges(struct span name, struct buffer *ranges);

#endif
