/* One way of reading an answer: a stack with a frame for each value that is open, above one for the
 * place in the graph. Frames never change and are kept once each in an interner, so a stack is one
 * number, and stacks share what they have in common. Every stack can be carried on to a whole
 * answer. */
#ifndef NTX_FRONTEND_TEXT_GRAMMAR_STACK_H
#define NTX_FRONTEND_TEXT_GRAMMAR_STACK_H

#include <stdbool.h>
#include <stdint.h>

#include "frontend/text/grammar/graph.h"
#include "frontend/text/grammar/interner.h"

enum { STACKS_MAX = RULE_MAX_SHAPES };

/* Distinct stacks. Any past the limit are dropped, which leaves fewer answers but no wrong one. */
struct stacks {
    uint32_t count;
    uint32_t at[STACKS_MAX];
    bool has_committed;
    uint64_t n_steps; /* of work that went into them, each about one frame */
};

uint32_t stack_start(struct interner *frames);

/* Adds to `next` what the stack can become by taking a byte. */
void stack_step(struct interner *frames, const struct graph *graph, uint32_t stack, uint8_t byte,
                struct stacks *next);

bool stack_is_whole(const struct interner *frames, const struct graph *graph, uint32_t stack);

/* Where a stack stands among arrays and objects. */
enum position_kind {
    POSITION_OTHER,
    POSITION_AFTER_COMMA,
    POSITION_AFTER_COLON,
    POSITION_OPENED_SET, /* just inside one whose items or keys must all differ */
};

struct position {
    uint8_t kind;
    uint8_t depth; /* how many are open */
};

struct position stack_position(const struct interner *frames, uint32_t stack);

uint32_t stack_copy(struct interner *to, const struct interner *from, uint32_t stack);

#endif
