/* Parses the regular part of ECMA-262's regular expressions into a Thompson automaton. Where
 * dialects disagree on a character (is a Bengali digit in \d, or in \D?), neither class has it, so
 * what matches here matches in JavaScript, Python and Rust alike. */
#ifndef NTX_FRONTEND_TEXT_GRAMMAR_REGEX_H
#define NTX_FRONTEND_TEXT_GRAMMAR_REGEX_H

#include <stdint.h>

#include "frontend/text/grammar/arena.h"
#include "frontend/text/span.h"
#include "shared/err.h"

enum { REGEX_MAX_BYTES = 65536, REGEX_MAX_DEPTH = 32 /* of groups */ };

struct code_range {
    int32_t first, last; /* code points */
};

enum regex_op {
    REGEX_SET,   /* takes a character in one of the ranges */
    REGEX_FORK,  /* goes on both to the next step and `offset` steps away */
    REGEX_JUMP,  /* goes `offset` steps away */
    REGEX_BEGIN, /* ^ */
    REGEX_END,   /* $ */
    /* These go `offset` steps away if the rest of the text leads there from the next step, or if it
     * does not. */
    REGEX_AHEAD,
    REGEX_NOT_AHEAD,
};

struct regex_step {
    enum regex_op op;
    int32_t offset;
    uint32_t first_range, n_ranges;
};

/* A text matches if it leads from step 0 to step n_steps. */
struct regex {
    const struct regex_step *steps;
    const struct code_range *ranges;
    uint32_t n_steps, n_ranges;
};

/* As in JSON Schema, an expression without anchors may match anywhere in the text. */
int regex_parse(struct regex *regex, struct span source, struct arena *arena, struct err *err);

#endif
