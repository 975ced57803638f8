/* One answer of a model, as events. Every command, API and libntx comes through here, and does no
 * more than read its own kind of request and write its own kind of answer.
 *
 *     chat, text or infill --prompt.h--> prompt, form --turn_start--> events
 *
 * A turn belongs to the client's thread, and its events come inside client_dispatch. */
#ifndef NTX_FRONTEND_ENGINE_TURN_TURN_H
#define NTX_FRONTEND_ENGINE_TURN_TURN_H

#include "frontend/engine/turn/form.h"

enum turn_event_kind {
    TURN_PROGRESS,     /* `done` of the `total` tokens of the prompt that were not cached */
    TURN_PROMPT_TOKEN, /* with scores_prompt: `token`, for each of the prompt's but the first */
    TURN_REASONING,    /* `text` */
    TURN_TEXT,         /* `text` */
    TURN_CALL,         /* one begins; `text` is the tool's name */
    TURN_ARGUMENTS,    /* `text`; those of one call join to a JSON object */
    TURN_CALL_END,
    /* In place of that: the call was cut off or malformed. `text` is all that the model wrote for
     * it, for a caller that has not passed the call on to take as text. */
    TURN_CALL_BROKEN,
    TURN_TOKEN, /* `token`, after the events that it has made certain */
    TURN_END,   /* `end`, exactly once */
};

struct turn_end {
    struct generation_end generation; /* less its text */
    uint32_t n_reasoning;             /* of the generated tokens */
    uint32_t n_calls;                 /* whole ones */
};

/* All that it points to is valid only during the callback. */
struct turn_event {
    enum turn_event_kind kind;
    struct span text;                     /* valid UTF-8 */
    const struct generation_token *token; /* the cause of any event, or NULL */
    const struct turn_end *end;
    uint64_t done, total;
};

struct turn_request {
    const struct turn_prompt *prompt; /* these two must outlive the turn */
    const struct turn_form *form;     /* compiled; or NULL, for free text */
    struct turn_params params;
    uint32_t seed_offset; /* added to the seed, so that turns with equal parameters differ */
    bool scores_prompt;
    bool is_background;

    /* Returns whether to go on: after false only the end follows, with the text that was held back.
     * It may do anything to any turn, but free its own only at TURN_END. */
    bool (*on_event)(void *context, const struct turn_event *event);
    void *context;
};

struct turn;

/* Fails only for a fault in the request, as generation_start does. Runs no callback. */
struct turn *turn_start(struct model *model, const struct turn_request *request, struct err *err);

/* At any time: its work stops, and no event follows. Accepts NULL. */
void turn_free(struct turn *turn);

/* For a slow reader: while paused it generates nothing, and is the first to give up its room. */
void turn_set_paused(struct turn *turn, bool is_paused);

/* Runs the client's waiter until TURN_END has come, as generation_wait does. */
int turn_wait(struct turn *turn, struct err *err);

/* For seeds and ids, which need to differ but not to be secret. */
uint64_t turn_random(void);

#endif
