/* A deterministic automaton over code points, which knows how far each state is from a match.
 * No edge takes a surrogate or U+0000. State 0 is the start. */
#ifndef NTX_FRONTEND_TEXT_GRAMMAR_PATTERN_H
#define NTX_FRONTEND_TEXT_GRAMMAR_PATTERN_H

#include <stdbool.h>
#include <stdint.h>

#include "frontend/text/grammar/arena.h"
#include "frontend/text/span.h"
#include "shared/err.h"

#define PATTERN_NEVER UINT32_MAX

struct pattern_edge {
    int32_t first, last; /* code points */
    uint32_t to;
};

struct pattern_state {
    uint32_t first_edge, n_edges;
    uint32_t distance; /* the fewest characters to a match, or PATTERN_NEVER */
};

struct pattern {
    const struct pattern_state *states;
    const struct pattern_edge *edges;
    uint32_t n_states, n_edges;
};

extern const struct pattern PATTERN_ANY;

/* The texts that a regular expression matches or, if `inverted`, all the others; and if it is not
 * inverted, only what `also` takes. If that needs more states than the limit, the longest texts are
 * left out. */
const struct pattern *pattern_new(struct span source, bool inverted, const struct pattern *also,
                                  struct arena *arena, struct err *err);

static inline bool pattern_is_empty(const struct pattern *pattern) {
    return pattern->states[0].distance == PATTERN_NEVER;
}

#endif
