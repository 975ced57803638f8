/* Splits a model's answer, as it is generated, into reasoning, content and tool calls. How the text
 * is cut into tokens never changes the result, except that a tag for which the vocabulary has a
 * special token counts only as that token. White space beside a tag or a call is dropped. */
#ifndef NTX_FRONTEND_TEXT_REPLY_REPLY_H
#define NTX_FRONTEND_TEXT_REPLY_REPLY_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "frontend/text/reply/form.h"
#include "frontend/text/span.h"
#include "frontend/text/stream.h"

/* A call is REPLY_CALL, any number of REPLY_ARGUMENTS, and one of the two last kinds, with nothing
 * else in between. */
enum reply_kind {
    REPLY_REASONING,
    REPLY_CONTENT,
    REPLY_CALL,      /* has no text */
    REPLY_ARGUMENTS, /* the next bytes of a JSON object */
    REPLY_CALL_END,  /* the text is that whole object again */
    /* The call was cut off, malformed or against its strict schema, and its arguments so far are
     * not valid JSON. A caller that has not passed the call on drops it, and takes the text, which
     * is what the model wrote, as content. */
    REPLY_CALL_BROKEN,
};

struct reply_delta {
    enum reply_kind kind;
    struct span text; /* valid UTF-8, and never empty but for REPLY_CALL */
    const char *name; /* of the function, for all kinds that are part of a call */
    uint32_t index;   /* of the call, from 0; broken ones count */
};

struct reply;

/* `form` must outlive it. */
struct reply *reply_new(const struct reply_form *form);
void reply_free(struct reply *reply); /* accepts NULL */

/* Takes the next token, unless that ends generation. Content alone passes through `stops`, which
 * is the same stream each time. Returns false if the answer is over: at a stop string, or at a
 * call too many. */
bool reply_push(struct reply *reply, int32_t token, struct stream *stops);

/* Once the reasoning has had so many tokens, reply_due_token gives the tag that closes it. */
void reply_limit_reasoning(struct reply *reply, uint32_t n_tokens);

/* The token that must be pushed next, or TOKEN_NONE if the model may choose. */
int32_t reply_due_token(const struct reply *reply);

/* At the end of generation: releases what was held back, `stops` included. `is_cut` unless the
 * model ended the answer itself. */
void reply_finish(struct reply *reply, bool is_cut, struct stream *stops);

/* After either of those, call this until it returns false. A delta is valid until the next call of
 * any function on `reply`. */
bool reply_next(struct reply *reply, struct reply_delta *delta);

#endif
