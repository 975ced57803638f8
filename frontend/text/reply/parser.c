#include "frontend/text/reply/parser.h"

#include "frontend/text/reply/headers.h"

enum phase {
    AT_START,  /* where reasoning may begin */
    AT_ANSWER, /* where a call needs no tag */
    AT_HEADER,
    IN_TEXT,
    IN_CALL,
    AT_CLOSERS,
    AFTER_CALL,
};

#define TEXT_BREAKS " \t\r\n<[{\xFF" /* white space, and how tags and calls begin */

/* One step. It gives an event by setting a text, or the kind REPLY_CALL. */
struct reading {
    const struct reply_parser *parser;
    const struct markup *markup;
    struct parser_state *state;
    struct cursor *cursor;
    struct parser_event *event;
};

static void give(const struct reading *step, enum reply_kind kind, struct span text) {
    *step->event = (struct parser_event){kind, text, step->state->call.function};
}

static void enter_text(const struct reading *step, enum reply_kind kind, bool after_tag) {
    step->state->phase = IN_TEXT;
    step->state->kind = kind;
    step->state->after_tag = after_tag;
}

static void enter_call(const struct reading *step, size_t start) {
    struct parser_state *state = step->state;
    state->phase = IN_CALL;
    state->call_start = start;
    state->n_shown = 0;
    state->call.text->arguments.size = state->call.text->keys.size = 0;
    give(step, REPLY_CALL, span_of(""));
}

static bool take_either(const struct reading *step, enum tag tag, enum tag other) {
    return cursor_take_next(step->cursor, step->markup->tags[tag]) ||
           cursor_take_next(step->cursor, step->markup->tags[other]);
}

static void read_start(const struct reading *step) {
    if (take_either(step, TAG_THINK_OPEN, TAG_OTHER_THINK_OPEN))
        enter_text(step, REPLY_REASONING, true);
    else
        step->state->phase = AT_ANSWER;
}

/* Where JSON without tags is not the style, it is a call only if it is the whole answer. */
static void read_answer_start(const struct reading *step) {
    struct parser_state *state = step->state;
    struct cursor *cursor = step->cursor;
    size_t start = cursor->at, reach;
    bool is_style = step->markup->style->arguments_key && !step->markup->tags[TAG_CALLS_OPEN].size;
    if ((is_style || !step->parser->has_schema) && call_begin_bare(&state->call, cursor) &&
        (is_style || call_ends_answer(&state->call, cursor, &reach))) {
        enter_call(step, start);
    } else {
        cursor->at = start;
        enter_text(step, REPLY_CONTENT, state->after_tag);
    }
}

static bool begin_call(const struct reading *step) {
    struct parser_state *state = step->state;
    return call_begin(&state->call, step->cursor) ||
           (!step->parser->has_schema && step->cursor->at >= state->no_call_before &&
            call_begin_unopened(&state->call, step->cursor, &state->no_call_before));
}

/* A call in reasoning is a thought, unless the answer ends with it: then the model forgot to close
 * its reasoning. */
static bool take_call_in_text(const struct reading *step) {
    struct parser_state *state = step->state;
    struct cursor *cursor = step->cursor;
    size_t start = cursor->at;
    if (state->kind == REPLY_CONTENT)
        return !(step->parser->has_schema && state->has_said[REPLY_CONTENT]) && begin_call(step);
    if (start < state->no_call_before || !begin_call(step)) return false;
    if (call_ends_answer(&state->call, cursor, &state->no_call_before)) return true;
    cursor->at = start;
    return false;
}

static void give_text(const struct reading *step, size_t start) {
    struct cursor *cursor = step->cursor;
    if (cursor->at < cursor->text.size) cursor->at++;
    cursor_skip_to(cursor, TEXT_BREAKS);
    give(step, step->state->kind, cursor_since(cursor, start));
    step->state->has_said[step->state->kind] = true;
    step->state->after_tag = false;
}

/* White space waits until it is known that no tag follows. */
static void read_text(const struct reading *step) {
    struct parser_state *state = step->state;
    struct cursor *cursor = step->cursor;
    size_t start = cursor->at;
    bool is_reasoning = state->kind == REPLY_REASONING;
    if (is_reasoning || state->after_tag || json_object_size(step->markup->functions))
        cursor_skip_space(cursor);
    if (is_reasoning && take_either(step, TAG_THINK_CLOSE, TAG_OTHER_THINK_CLOSE)) {
        state->phase = AT_ANSWER;
        state->after_tag = true;
    } else if (take_call_in_text(step)) {
        enter_call(step, start);
    } else if (!state->after_tag || cursor_peek(cursor) != CURSOR_END) {
        /* Between two pieces of content, the space after a call still has words to keep apart. */
        give_text(step, state->after_tag && !state->has_said[state->kind] ? cursor->at : start);
    }
}

/* The text of a message passes unchanged, so that it gives the same tokens when it comes back. */
static void read_body(const struct reading *step) {
    struct parser_state *state = step->state;
    size_t start = step->cursor->at;
    if (header_is_next(step->markup, step->cursor)) {
        state->phase = AT_HEADER;
    } else if (step->cursor->at > start) {
        return;
    } else if (state->after_tag && state->has_said[state->kind]) {
        give(step, state->kind, span_of("\n\n"));
        state->after_tag = false;
    } else {
        give_text(step, start);
    }
}

/* Should a call break, harmony's header is no part of its text; Inkling's has read into the JSON.
 */
static void read_header(const struct reading *step) {
    size_t start = step->cursor->at;
    if (cursor_sees_end(step->cursor)) {
        cursor_skip_space(step->cursor);
        return;
    }
    enum reply_kind kind = header_read(&step->state->call, step->cursor);
    if (kind != REPLY_CALL)
        enter_text(step, kind, true);
    else
        enter_call(step, step->markup->style->arguments_key ? start : step->cursor->at);
}

static void read_call(const struct reading *step) {
    struct parser_state *state = step->state;
    struct call *call = &state->call;
    enum progress progress = call_step(call, step->cursor);
    if (progress == PROGRESS_FAILED) {
        give(step, REPLY_CALL_BROKEN, cursor_since(step->cursor, state->call_start));
        state->has_said[REPLY_CONTENT] = true;
        enter_text(step, REPLY_CONTENT, false);
    } else if (progress == PROGRESS_DONE) {
        state->phase = AT_CLOSERS;
        give(step, REPLY_CALL_END, buffer_span(&call->text->arguments));
    } else {
        size_t size = call_shown_size(call);
        give(step, REPLY_ARGUMENTS,
             span_slice(buffer_span(&call->text->arguments), state->n_shown, size));
        state->n_shown = size;
    }
}

static void read_after_call(const struct reading *step) {
    size_t start = step->cursor->at;
    if (step->markup->style->framing != FRAMING_NONE) {
        cursor_take_next(step->cursor, step->markup->tags[TAG_MESSAGE_CLOSE]);
        step->state->phase = AT_HEADER;
    } else if (call_begin_next(&step->state->call, step->cursor)) {
        enter_call(step, start);
    } else {
        enter_text(step, REPLY_CONTENT, true);
    }
}

static void take_step(const struct reading *step) {
    struct parser_state *state = step->state;
    switch (state->phase) {
    case AT_START: read_start(step); break;
    case AT_ANSWER: read_answer_start(step); break;
    case AT_HEADER: read_header(step); break;
    case IN_TEXT: (step->markup->style->framing ? read_body : read_text)(step); break;
    case IN_CALL: read_call(step); break;
    case AT_CLOSERS:
        call_close(&state->call, step->cursor);
        state->calls_end = step->cursor->at;
        state->phase = AFTER_CALL;
        break;
    default: read_after_call(step);
    }
}

void parser_init(struct reply_parser *parser, const struct markup *markup,
                 enum reply_opening opening, bool has_schema) {
    *parser = (struct reply_parser){.has_schema = has_schema};
    struct parser_state *state = &parser->state;
    state->call = (struct call){.markup = markup, .text = &parser->call_text};
    state->phase = markup->style->framing == FRAMING_NONE ? AT_START : AT_HEADER;
    if (opening != REPLY_OPENS_REASONING && opening != REPLY_CONTINUES) return;
    state->phase = IN_TEXT;
    state->after_tag = opening == REPLY_OPENS_REASONING;
    state->kind = opening == REPLY_OPENS_REASONING ? REPLY_REASONING : REPLY_CONTENT;
}

void parser_fini(struct reply_parser *parser) {
    call_text_fini(&parser->call_text);
}

bool parser_is_in_call(const struct reply_parser *parser) {
    return parser->state.phase == IN_CALL;
}

bool parser_is_reasoning(const struct reply_parser *parser) {
    return parser->state.phase == IN_TEXT && parser->state.kind == REPLY_REASONING;
}

bool parser_next(struct reply_parser *parser, struct cursor answer, struct parser_event *event) {
    struct call_text *text = &parser->call_text;
    answer.at = parser->state.at;
    while (answer.at < answer.text.size || parser->state.phase == IN_CALL ||
           parser->state.phase == AT_CLOSERS) {
        struct parser_state state = parser->state;
        size_t arguments_size = text->arguments.size, keys_size = text->keys.size;
        *event = (struct parser_event){.text = span_of("")};
        take_step(&(struct reading){parser, state.call.markup, &state, &answer, event});
        if (answer.is_starved) {
            text->arguments.size = arguments_size;
            text->keys.size = keys_size;
            return false;
        }
        state.at = answer.at;
        parser->state = state;
        if (event->text.size || event->kind >= REPLY_CALL_END || event->kind == REPLY_CALL)
            return true;
    }
    return false;
}
