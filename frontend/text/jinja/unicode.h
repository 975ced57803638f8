/* Python's view of characters: space, case and what `repr` shows. */
#ifndef NTX_FRONTEND_TEXT_JINJA_UNICODE_H
#define NTX_FRONTEND_TEXT_JINJA_UNICODE_H

#include <stdbool.h>
#include <stdint.h>

#include "frontend/text/jinja/str.h"

enum letter_case {
    CASE_LOWER,
    CASE_UPPER,
    CASE_CAPITALIZE,
    CASE_TITLE, /* Python's: a word is a run of letters */
    CASE_WORDS, /* Jinja's: a word follows a space, a hyphen or an opening bracket */
};

bool unicode_is_space(int32_t code);
bool unicode_is_line_break(int32_t code);
bool unicode_is_printable(struct vm *vm, int32_t code);

/* `class` is a name for wctype(3). */
bool unicode_is(struct vm *vm, int32_t code, const char *class);

struct str unicode_recase(struct vm *vm, struct str str, enum letter_case style);

/* Python's islower and isupper. */
bool unicode_has_only_case(struct vm *vm, struct str str, enum letter_case style);

#endif
