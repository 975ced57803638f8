/* The deltas that a reply has made and its caller has yet to take. Start from {0}. */
#ifndef NTX_FRONTEND_TEXT_REPLY_DELTAS_H
#define NTX_FRONTEND_TEXT_REPLY_DELTAS_H

#include "frontend/text/buffer.h"
#include "frontend/text/reply/reply.h"

struct deltas {
    struct buffer text; /* of them all, end to end */
    struct queued_delta *items;
    size_t count, n_taken, capacity;
    uint32_t n_calls;
};

/* Joins the text to the last delta if both are parts of one run. */
void deltas_add(struct deltas *deltas, enum reply_kind kind, struct span text, const char *name);
bool deltas_take(struct deltas *deltas, struct reply_delta *delta);

/* Takes the last call back, unless the caller has seen it begin. */
bool deltas_retract_call(struct deltas *deltas);

/* Starts again from the front if all have been taken. */
void deltas_recycle(struct deltas *deltas);
void deltas_fini(struct deltas *deltas);

#endif
