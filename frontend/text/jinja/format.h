/* Python's two ways to fill a pattern. */
#ifndef NTX_FRONTEND_TEXT_JINJA_FORMAT_H
#define NTX_FRONTEND_TEXT_JINJA_FORMAT_H

#include "frontend/text/jinja/value.h"

/* pattern % values */
struct str format_percent(struct vm *vm, struct str pattern, struct value values);

/* pattern.format(*listed, **named) */
struct str format_braces(struct vm *vm, struct str pattern, const struct list *listed,
                         const struct dict *named);

#endif
