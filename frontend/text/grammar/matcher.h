/* Follows all the ways of reading an answer at once. A place is a set of stacks, and each move from
 * one is remembered, which builds a deterministic automaton as far as it is visited: most tokens of
 * a vocabulary then cost a look-up for each byte. */
#ifndef NTX_FRONTEND_TEXT_GRAMMAR_MATCHER_H
#define NTX_FRONTEND_TEXT_GRAMMAR_MATCHER_H

#include <stdbool.h>
#include <stdint.h>

#include "frontend/text/grammar/interner.h"
#include "frontend/text/grammar/stack.h"

enum {
    MATCHER_UNKNOWN = 0, /* in `moves` only */
    MATCHER_NOWHERE = 1, /* the place without stacks, where a refused byte leads */
    MATCHER_MAX_PLACES = 2048,
    MATCHER_MAX_FRAMES = 65536,
    /* Of work to choose one token. A step takes about 100 ns. */
    MATCHER_MAX_STEPS = 1 << 19,
};

struct matcher {
    const struct graph *graph;
    uint64_t n_steps; /* of work, since its owner last set this to 0 */
    struct interner frames, places;
    uint32_t (*moves)[256];     /* [place][byte] */
    struct position *positions; /* [place]: of its stacks', the one that says most */
    uint32_t capacity;          /* of both */
};

/* Returns the place where an answer starts. */
uint32_t matcher_init(struct matcher *matcher, const struct graph *graph);
void matcher_fini(struct matcher *matcher);

uint32_t matcher_learn(struct matcher *matcher, uint32_t place, uint8_t byte);

static inline uint32_t matcher_move(struct matcher *matcher, uint32_t place, uint8_t byte) {
    uint32_t known = matcher->moves[place][byte];
    return known != MATCHER_UNKNOWN ? known : matcher_learn(matcher, place, byte);
}

/* Whether any of the place's stacks is. */
bool matcher_is_whole(const struct matcher *matcher, uint32_t place);

static inline bool matcher_is_spent(const struct matcher *matcher) {
    return matcher->n_steps > MATCHER_MAX_STEPS;
}

/* To bound its memory, have a full matcher forget all places but one, which gets a new number. */
static inline bool matcher_is_full(const struct matcher *matcher) {
    return matcher->places.count > MATCHER_MAX_PLACES || matcher->frames.count > MATCHER_MAX_FRAMES;
}
uint32_t matcher_forget(struct matcher *matcher, uint32_t place);

#endif
