/* Reads a JSON string, byte by byte, against a pattern and bounds on its length. A byte is taken
 * only if some string that fits begins that way, even in the middle of a character or an escape. */
#ifndef NTX_FRONTEND_TEXT_GRAMMAR_QUOTED_H
#define NTX_FRONTEND_TEXT_GRAMMAR_QUOTED_H

#include <stdbool.h>
#include <stdint.h>

#include "frontend/text/grammar/arena.h"
#include "frontend/text/grammar/pattern.h"
#include "frontend/text/grammar/scan.h"

#define LENGTH_UNBOUNDED UINT32_MAX

struct quoted {
    const struct pattern *pattern;
    uint32_t least, most; /* code points */
    /* [length][state], for lengths below `least`: whether a fitting end can be reached. */
    const bool *viable;
};

extern const struct quoted QUOTED_ANY;

/* {0} stands before the opening quote. Without padding, so equal scans have equal bytes. */
struct quoted_scan {
    uint32_t state, length;
    uint32_t code; /* the bits so far of an unfinished character */
    uint16_t high; /* the first half of a surrogate pair */
    uint8_t phase;
    uint8_t n_left; /* continuation bytes or hexadecimal digits */
};

static inline bool quoted_is_any(const struct quoted *quoted) {
    return quoted->pattern == &PATTERN_ANY && quoted->least == 0 &&
           quoted->most == LENGTH_UNBOUNDED;
}

/* Fills in `viable`, which the functions below need. */
int quoted_prepare(struct quoted *quoted, struct arena *arena, struct err *err);
bool quoted_is_possible(const struct quoted *quoted);

enum scan_result quoted_step(const struct quoted *quoted, struct quoted_scan *scan, uint8_t byte);

/* Whether a whole string, in its quotes, fits. */
bool quoted_matches(const struct quoted *quoted, struct span text);

#endif
