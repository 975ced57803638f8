/* The parser behind reply.h. It reads marked text (markup.h), and knows nothing of tokens, stop
 * strings or who takes its results. */
#ifndef NTX_FRONTEND_TEXT_REPLY_PARSER_H
#define NTX_FRONTEND_TEXT_REPLY_PARSER_H

#include <stdbool.h>
#include <stddef.h>

#include "frontend/text/reply/calls.h"
#include "frontend/text/reply/cursor.h"
#include "frontend/text/reply/reply.h"

/* Its text is still marked. */
struct parser_event {
    enum reply_kind kind;
    struct span text;
    json_t *function; /* of a call */
};

/* What a step may change. */
struct parser_state {
    size_t at;
    uint8_t phase;
    enum reply_kind kind; /* of the text at hand */
    bool after_tag;       /* only white space has come since a tag or a call */
    bool has_said[REPLY_CONTENT + 1];
    size_t no_call_before; /* the end of what began as a call, but was none */

    struct call call;
    size_t call_start, n_shown; /* in the answer, and of the arguments */
    size_t calls_end;           /* of the last whole call's closing tags, or 0 */
};

struct reply_parser {
    bool has_schema; /* content is one JSON value, in which no call can begin */
    struct call_text call_text;
    struct parser_state state;
};

/* `markup` must outlive the parser, which must not be moved. */
void parser_init(struct reply_parser *parser, const struct markup *markup,
                 enum reply_opening opening, bool has_schema);
void parser_fini(struct reply_parser *parser);

/* `answer` has all the text so far; its place is ignored. False if nothing more can be said of it.
 * The event is valid until the next call. */
bool parser_next(struct reply_parser *parser, struct cursor answer, struct parser_event *event);

bool parser_is_in_call(const struct reply_parser *parser);
bool parser_is_reasoning(const struct reply_parser *parser);

/* All that the model has written of the call at hand, or of the one that has just ended. */
static inline struct span parser_call_text(const struct reply_parser *parser, struct span answer) {
    return span_slice(answer, parser->state.call_start, parser->state.at);
}

#endif
