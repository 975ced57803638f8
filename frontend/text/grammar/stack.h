/* One way of reading an answer: a stack with a frame for each value that is open, above one for the
 * answer itself. Frames never change and are kept once each in a pool, so a stack is one number,
 * and stacks share what they have in common. Every stack can be carried on to a whole answer. */
#ifndef NTX_FRONTEND_TEXT_GRAMMAR_STACK_H
#define NTX_FRONTEND_TEXT_GRAMMAR_STACK_H

#include <stdbool.h>
#include <stdint.h>

#include "frontend/text/grammar/grammar.h"
#include "frontend/text/grammar/pool.h"
#include "frontend/text/grammar/rules.h"

enum { STACKS_MAX = RULE_MAX_SHAPES };

/* A marker is read as one byte that UTF-8 never has, so that no text can pass for it. */
enum { MARKER_BYTES = 0xF8 }; /* plus an enum marker */
#define BYTE_START "\xF9"
#define BYTE_CHANNEL "\xFA"
#define BYTE_CONSTRAIN "\xFB"
#define BYTE_MESSAGE "\xFC"
#define BYTE_END "\xFD"

/* One of the things that may follow the reasoning. */
struct answer_branch {
    struct span prefix;
    const struct rule *value;
};

struct answer {
    enum grammar_reasoning reasoning;
    struct answer_branch branches[STACKS_MAX - 1]; /* the reasoning takes a stack too */
    uint32_t n_branches;                           /* 1 unless there are channels */
    struct span suffix;
};

/* Distinct stacks. Any past the limit are dropped, which leaves fewer answers but no wrong one. */
struct stacks {
    uint32_t count;
    uint32_t at[STACKS_MAX];
};

uint32_t stack_start(struct pool *frames, const struct answer *answer);

/* Adds to `next` what the stack can become by taking a byte. */
void stack_step(struct pool *frames, const struct answer *answer, uint32_t stack, uint8_t byte,
                struct stacks *next);

bool stack_is_whole(const struct pool *frames, const struct answer *answer, uint32_t stack);

/* Whether a control token's name is due, as a marker of reasoning or in the prefix or suffix. */
bool stack_expects(const struct pool *frames, const struct answer *answer, uint32_t stack,
                   struct span name);

uint32_t stack_copy(struct pool *to, const struct pool *from, uint32_t stack);

#endif
