#include "frontend/text/reply/reply.h"

#include <stdlib.h>

#include "frontend/text/reply/deltas.h"
#include "frontend/text/reply/parser.h"
#include "frontend/text/reply/replay.h"
#include "shared/util.h"

/* A step that starves is tried again from its start. Once it has this much text behind it, that
 * waits until there is a sixteenth more, which keeps the work linear. */
enum { RETRY_BYTES = 1024 };

struct reply {
    const struct reply_form *form;
    const struct reply_spec *spec;
    const struct markup *markup;
    struct stream *characters; /* makes the tokens' bytes valid UTF-8 */
    struct tokens tokens;
    struct buffer answer; /* as marked text */
    size_t retry_size;    /* of the answer */
    struct reply_parser parser;

    struct deltas out;
    struct buffer plain; /* scratch */
    size_t n_shown;      /* of the arguments at hand */
    uint32_t n_calls;    /* whole ones */
    bool is_over, has_broken_call;

    uint32_t n_reasoning, max_reasoning; /* tokens */
    struct tokens due;                   /* they continue `tokens`, from its index `due_at` */
    size_t due_at;
};

struct reply *reply_new(const struct reply_form *form) {
    struct reply *reply = xcalloc(1, sizeof *reply);
    reply->form = form;
    reply->max_reasoning = UINT32_MAX;
    reply->spec = reply_form_spec(form);
    reply->markup = reply_form_markup(form);
    reply->characters = stream_new(NULL, 0, &(struct err){0});
    parser_init(&reply->parser, reply->markup, reply->spec->start.opening,
                reply->spec->schema != NULL);
    return reply;
}

void reply_free(struct reply *reply) {
    if (!reply) return;
    stream_free(reply->characters);
    tokens_fini(&reply->tokens);
    tokens_fini(&reply->due);
    buffer_fini(&reply->answer);
    parser_fini(&reply->parser);
    deltas_fini(&reply->out);
    buffer_fini(&reply->plain);
    free(reply);
}

static struct span unmarked(struct reply *reply, struct span text) {
    reply->plain.size = 0;
    markup_unmark(text, &reply->plain);
    return buffer_span(&reply->plain);
}

static const char *name_of(const json_t *function) {
    return json_string_value(json_object_get(function, "name"));
}

static void break_call(struct reply *reply, const json_t *function) {
    struct span text = parser_call_text(&reply->parser, buffer_span(&reply->answer));
    reply->has_broken_call = true;
    if (deltas_retract_call(&reply->out))
        deltas_add(&reply->out, REPLY_CONTENT, unmarked(reply, text), NULL);
    else
        deltas_add(&reply->out, REPLY_CALL_BROKEN, unmarked(reply, text), name_of(function));
}

static void end_call(struct reply *reply, const struct parser_event *end) {
    struct span rest = span_slice(end->text, reply->n_shown, end->text.size);
    deltas_add(&reply->out, REPLY_ARGUMENTS, rest, name_of(end->function));
    deltas_add(&reply->out, REPLY_CALL_END, end->text, name_of(end->function));
    reply->n_calls++;
}

static void take_event(struct reply *reply, const struct parser_event *event,
                       struct stream *stops) {
    if (event->kind == REPLY_CONTENT) {
        deltas_add(&reply->out, REPLY_CONTENT, stream_push(stops, unmarked(reply, event->text)),
                   NULL);
        reply->is_over = stream_stopped(stops);
        return;
    }
    deltas_add(&reply->out, REPLY_CONTENT, stream_pass(stops, span_of("")), NULL);
    if (event->kind == REPLY_REASONING) {
        deltas_add(&reply->out, REPLY_REASONING, unmarked(reply, event->text), NULL);
    } else if (event->kind == REPLY_CALL && reply->spec->one_call && reply->n_calls > 0) {
        reply->is_over = true;
    } else if (event->kind == REPLY_CALL || event->kind == REPLY_ARGUMENTS) {
        reply->n_shown = event->kind == REPLY_CALL ? 0 : reply->n_shown + event->text.size;
        deltas_add(&reply->out, event->kind, event->text, name_of(event->function));
    } else if (event->kind == REPLY_CALL_END &&
               reply_form_accepts(reply->form, event->function, event->text)) {
        end_call(reply, event);
    } else {
        break_call(reply, event->function);
    }
}

static void parse(struct reply *reply, struct cursor answer, struct stream *stops) {
    answer.text = buffer_span(&reply->answer);
    for (struct parser_event event; !reply->is_over && parser_next(&reply->parser, answer, &event);)
        take_event(reply, &event, stops);
    size_t n_held = answer.text.size - reply->parser.state.at;
    reply->retry_size = answer.text.size + (n_held > RETRY_BYTES ? n_held / 16 : 0);
}

/* A control token that marks nothing is dropped from text, but an argument must not lose it. */
static void add_token(struct reply *reply, int32_t token) {
    const struct tokenizer *tokenizer = reply->spec->tokenizer;
    bool is_marker = grammar_is_marker(&reply->markup->markers, tokenizer, token);
    struct span piece = is_marker || parser_is_in_call(&reply->parser)
                            ? tokenizer_spelling(tokenizer, token)
                            : tokenizer_piece(tokenizer, token);
    struct span text = stream_push(reply->characters, piece);
    size_t marker_at = text.size - (is_marker ? piece.size : 0);
    buffer_append(&reply->answer, span_slice(text, 0, marker_at));
    if (is_marker) buffer_push(&reply->answer, (char)GRAMMAR_MARKER);
    buffer_append(&reply->answer, span_slice(text, marker_at, text.size));
    tokens_push(&reply->tokens, token);
}

int32_t reply_due_token(const struct reply *reply) {
    size_t index = reply->tokens.count - reply->due_at;
    return index < reply->due.count ? reply->due.ids[index] : TOKEN_NONE;
}

static void add_due_tag(struct reply *reply, enum tag tag) {
    const char *text = style_tag(reply->markup->style, tag);
    tokenizer_encode(reply->spec->tokenizer, text, strlen(text), TOKENIZE_PARSE_SPECIAL,
                     &reply->due, &(struct err){0});
}

/* A tag or a call that the model has begun may come to its end first. One that opens its reasoning
 * again, as a series of messages allows, has its content opened for it too. */
static void check_reasoning(struct reply *reply) {
    if (reply->n_reasoning < reply->max_reasoning || !parser_is_reasoning(&reply->parser) ||
        reply_due_token(reply) != TOKEN_NONE)
        return;
    struct span answer = buffer_span(&reply->answer);
    if (space_trim(span_slice(answer, reply->parser.state.at, answer.size)).size) return;
    bool is_again = reply->due.count > 0;
    reply->due.count = 0;
    reply->due_at = reply->tokens.count;
    add_due_tag(reply, TAG_THINK_CLOSE);
    if (is_again) add_due_tag(reply, TAG_CONTENT_OPEN);
}

void reply_limit_reasoning(struct reply *reply, uint32_t n_tokens) {
    reply->max_reasoning = n_tokens;
    check_reasoning(reply);
}

bool reply_push(struct reply *reply, int32_t token, struct stream *stops) {
    deltas_recycle(&reply->out);
    reply->n_reasoning += parser_is_reasoning(&reply->parser);
    add_token(reply, token);
    if (reply->answer.size >= reply->retry_size) parse(reply, (struct cursor){0}, stops);
    check_reasoning(reply);
    return !reply->is_over;
}

void reply_finish(struct reply *reply, bool is_cut, struct stream *stops) {
    deltas_recycle(&reply->out);
    buffer_append(&reply->answer, stream_finish(reply->characters));
    parse(reply, (struct cursor){.is_final = true, .is_cut = is_cut}, stops);
    deltas_add(&reply->out, REPLY_CONTENT, stream_finish(stops), NULL);
    if (reply->n_calls > 0 && !reply->has_broken_call && !is_cut && !reply->is_over)
        replay_keep(&reply->spec->start, buffer_span(&reply->answer), &reply->tokens);
}

bool reply_next(struct reply *reply, struct reply_delta *delta) {
    return deltas_take(&reply->out, delta);
}
