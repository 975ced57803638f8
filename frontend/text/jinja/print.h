/* Values as text: Python's str, repr and json.dumps. The punctuation of a list or a dict counts as
 * foreign, since the variables decide its shape. */
#ifndef NTX_FRONTEND_TEXT_JINJA_PRINT_H
#define NTX_FRONTEND_TEXT_JINJA_PRINT_H

#include "frontend/text/jinja/value.h"

struct json_style {
    bool ascii, sort_keys, multiline;
    struct str indent, comma, colon;
};

struct str print_str(struct vm *vm, struct value value);
struct str print_repr(struct vm *vm, struct value value);
struct str print_json(struct vm *vm, struct value value, const struct json_style *style);

#endif
