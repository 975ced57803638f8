/* Reads tool calls in any style: finds where one begins, streams its arguments as JSON, and moves
 * on to the next. All of it follows the rule of cursor.h. */
#ifndef NTX_FRONTEND_TEXT_REPLY_CALLS_H
#define NTX_FRONTEND_TEXT_REPLY_CALLS_H

#include <jansson.h>
#include <stdbool.h>

#include "frontend/text/buffer.h"
#include "frontend/text/reply/cursor.h"
#include "frontend/text/reply/loose.h"
#include "frontend/text/reply/markup.h"
#include "frontend/text/reply/parameters.h"

/* What grows while a call is read. To undo a step, restore the sizes. Start from {0}. */
struct call_text {
    struct buffer arguments, keys;
};

/* Start from {.markup, .text}. To undo a step, restore a copy. */
struct call {
    const struct markup *markup;
    struct call_text *text;
    json_t *function;
    uint8_t phase;
    uint8_t n_braces; /* that are open around the arguments */
    bool in_section;  /* another call may follow without an opening tag */
    bool in_list;
    const char *fence_end; /* of a fence that is open around the JSON, or NULL */
    struct loose json;
    struct parameters parameters;
};

/* If a call of one of the tools begins here, with a tag, moves to its arguments. */
bool call_begin(struct call *call, struct cursor *cursor);

/* The same for one that is only a JSON object with a name, perhaps in a list or a fence. */
bool call_begin_bare(struct call *call, struct cursor *cursor);

/* The same for such an object amid text, which is a call only if the style's closing tag follows
 * it. If it has begun as one but is none, `*reach` is how far it went. */
bool call_begin_unopened(struct call *call, struct cursor *cursor, size_t *reach);

/* The same for a function whose name has been read. */
bool call_begin_arguments(struct call *call, json_t *function, struct cursor *cursor);

/* Reads a little further into text->arguments. */
enum progress call_step(struct call *call, struct cursor *cursor);

/* How much of text->arguments may be shown before the call is DONE: never a whole object. */
size_t call_shown_size(const struct call *call);

/* After DONE: moves past the closing tags. */
void call_close(struct call *call, struct cursor *cursor);

/* After that: as call_begin, with what may stand between two calls. */
bool call_begin_next(struct call *call, struct cursor *cursor);

/* For a call that has just begun: whether it and any after it are whole, and end the answer. If
 * not, `*reach` is how far they went. It changes neither the call nor the cursor's place. */
bool call_ends_answer(const struct call *call, struct cursor *cursor, size_t *reach);

void call_text_fini(struct call_text *text);

#endif
