/* An open sequence's place in the prefix tree. Through it the sequence takes the state that others
 * have computed, and gives them its own. */
#ifndef NTX_GPUWORKER_STATE_CURSOR_H
#define NTX_GPUWORKER_STATE_CURSOR_H

#include "gpuworker/state/marks.h"
#include "gpuworker/state/pool.h"
#include "gpuworker/state/sequence.h"

struct cache_prompt {
    uint32_t n_tokens, n_marks;
    const int32_t *tokens;
    const uint32_t *marks;
};

struct prefix_cursor { /* others only read it */
    struct state_pool *pool;
    struct sequence *seq;
    struct prefix_scope scope;
    uint32_t n_prompt;  /* the tokens that it was opened for; with none it takes nothing */
    uint32_t n_resumed; /* those of them that were cached */

    struct prefix_node *whole, *tail; /* its last whole page in the tree, and the one after */
    bool is_private;                  /* it adds no more to the tree */
    struct marks marks;
    uint32_t last_checkpoint; /* the position of the latest that it has taken or resumed at */
};

/* Starts an empty sequence with as many of the prompt's first n_tokens - 1 as were cached. */
void cursor_open(struct prefix_cursor *cursor, struct state_pool *pool, struct sequence *seq,
                 struct prefix_scope scope, struct cache_prompt prompt);
/* Leaves what the sequence has stored in the tree. Its pages are still the sequence's. */
void cursor_close(struct prefix_cursor *cursor);

/* As cache_catch_up. */
int cursor_catch_up(struct prefix_cursor *cursor, uint32_t n_last, struct err *err);

/* Enters the tokens that the sequence has stored for good. */
void cursor_publish(struct prefix_cursor *cursor);

/* Around a pass with `n_nodes`: finds room for the checkpoints that are due, and enters them. */
void cursor_begin_pass(struct prefix_cursor *cursor, const struct cache_limits *limits,
                       uint32_t n_nodes);
void cursor_end_pass(struct prefix_cursor *cursor);

#endif
