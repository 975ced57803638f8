/* The parser takes one byte at a time, which is why the cuts between chunks cannot matter. */
#include "frontend/text/reply/reply.h"

#include <stdlib.h>

#include "frontend/text/reply/calls.h"
#include "frontend/text/reply/channels.h"
#include "frontend/text/reply/deltas.h"
#include "shared/util.h"

enum phase {
    AT_START, /* where <think> may come */
    IN_REASONING,
    IN_CONTENT,
    IN_TAGS,      /* after <tool_call> */
    AT_BARE_CALL, /* where Llama may begin one: before any content, or after <|python_tag|> */
    IN_BARE_CALL,
};

/* Enough of JSON to find where a value ends. */
struct json_scan {
    int depth;
    bool quoted, escaped;
};

struct reply {
    struct reply_options options;
    enum phase phase;
    struct buffer space; /* white space that is dropped if a marker or a call comes next */
    struct buffer held;  /* after that: the beginning of a marker, or a call so far */
    size_t body;         /* where in `held` the call itself begins, or 0 before it has */
    struct json_scan scan;
    bool after_marker; /* there has been only white space since a marker or a call */
    bool has_content, has_calls;

    struct channels *channels; /* for harmony, in place of the above; otherwise NULL */
    struct deltas out;
};

static void feed(struct reply *reply, char byte);

/* What was held back is text after all. */
static void release(struct reply *reply) {
    bool reasoning = reply->phase == IN_REASONING;
    size_t start = reply->out.text.size;
    /* Between two pieces of content, the space after a call still has words to keep apart. */
    if (!reply->after_marker || (reply->has_content && reply->held.size))
        buffer_append(&reply->out.text, buffer_span(&reply->space));
    buffer_append(&reply->out.text, buffer_span(&reply->held));
    reply->space.size = reply->held.size = 0;
    if (reply->out.text.size == start) return;
    deltas_add(&reply->out, reasoning ? REPLY_REASONING : REPLY_CONTENT, start, NULL);
    reply->after_marker = false;
    if (reasoning) return;
    reply->has_content = true;
    reply->phase = IN_CONTENT;
}

static enum phase first_phase_of_answer(const struct reply *reply) {
    return reply->options.style == REPLY_STYLE_LLAMA3 ? AT_BARE_CALL : IN_CONTENT;
}

/* What was held back was a marker or a call. */
static void drop(struct reply *reply, enum phase then) {
    reply->space.size = reply->held.size = 0;
    reply->after_marker = true;
    reply->phase = then;
}

static void begin_call(struct reply *reply, enum phase phase) {
    reply->phase = phase;
    reply->body = 0;
    reply->scan = (struct json_scan){0};
}

/* Reads the call that lies in `held` from `body` to `end`. */
static bool end_call(struct reply *reply, size_t end) {
    struct span text = span_slice(buffer_span(&reply->held), min_u64(reply->body, end), end);
    size_t start = reply->out.text.size;
    const char *name = span_starts_with(text, span_of("{"))
                           ? call_read_json(text, reply->options.tools, &reply->out.text)
                           : call_read_xml(text, reply->options.tools, &reply->out.text);
    if (!name) {
        reply->out.text.size = start;
        return false;
    }
    deltas_add(&reply->out, REPLY_CALL, start, name);
    reply->has_calls = true;
    drop(reply, first_phase_of_answer(reply));
    return true;
}

static void scan_json(struct json_scan *scan, char byte) {
    if (scan->escaped) {
        scan->escaped = false;
    } else if (scan->quoted) {
        scan->escaped = byte == '\\';
        /* No string holds a line break, so a lost quote does not swallow the calls that follow. */
        scan->quoted = byte != '"' && byte != '\n';
    } else {
        scan->quoted = byte == '"';
        scan->depth += (byte == '{') - (byte == '}');
    }
}

static bool held_ends_with(const struct reply *reply, const char *word) {
    size_t size = strlen(word);
    return reply->held.size >= size &&
           memcmp(reply->held.data + reply->held.size - size, word, size) == 0;
}

/* A parameter's value may hold any text, so it counts as quoted. */
static void scan_xml(struct reply *reply) {
    if (held_ends_with(reply, "<parameter=")) reply->scan.quoted = true;
    if (held_ends_with(reply, "</parameter>") || held_ends_with(reply, "</function>"))
        reply->scan.quoted = false;
}

static void feed_tags(struct reply *reply, char byte) {
    buffer_push(&reply->held, byte);
    if (!reply->body && call_is_space(byte)) return;
    if (!reply->body) reply->body = reply->held.size - 1;

    char first = reply->held.data[reply->body];
    if (first != '{' && first != '<') { /* prose that mentions the tag */
        reply->held.size--;
        release(reply);
        feed(reply, byte);
        return;
    }
    if (first == '{')
        scan_json(&reply->scan, byte);
    else
        scan_xml(reply);
    if (!reply->scan.quoted && held_ends_with(reply, CALL_CLOSE) &&
        !end_call(reply, reply->held.size - strlen(CALL_CLOSE)))
        release(reply);
}

/* JSON that is plainly no call should stream as any content does, so its first key decides. */
static bool may_be_bare_call(struct span text) {
    static const char *const keys[] = {"\"name\"", "\"type\"", "\"parameters\"", "\"arguments\""};
    text = call_trim(span_slice(text, 1, text.size));
    for (size_t i = 0; i < ARRAY_SIZE(keys); i++)
        if (span_starts_with(text, span_of(keys[i])) || span_starts_with(span_of(keys[i]), text))
            return true;
    return false;
}

static void feed_bare_call(struct reply *reply, char byte) {
    buffer_push(&reply->held, byte);
    scan_json(&reply->scan, byte);
    if (reply->scan.depth == 0) {
        if (!end_call(reply, reply->held.size)) release(reply);
    } else if (!call_is_space(byte) &&
               !may_be_bare_call(
                   span_slice(buffer_span(&reply->held), reply->body, reply->held.size))) {
        release(reply);
    }
}

enum match { NO_MATCH, PARTIAL_MATCH, FULL_MATCH };

/* Holds the byte if it carries on the marker that `held` begins. */
static enum match hold_marker(struct reply *reply, const char *marker, char byte) {
    size_t size = reply->held.size;
    if (marker[size] != byte) return NO_MATCH;
    buffer_push(&reply->held, byte);
    return marker[size + 1] ? PARTIAL_MATCH : FULL_MATCH;
}

static bool hold_space(struct reply *reply, char byte) {
    if (reply->held.size || !call_is_space(byte)) return false;
    buffer_push(&reply->space, byte);
    return true;
}

/* Passes text on while watching for a marker, and says when all of that is held. Each marker has
 * its first byte only once, so after a mismatch only the last byte can begin it again. */
static bool feed_text(struct reply *reply, const char *marker, char byte) {
    if (hold_space(reply, byte)) return false;
    enum match match = hold_marker(reply, marker, byte);
    if (match != NO_MATCH) return match == FULL_MATCH;
    if (reply->held.size) {
        release(reply);
        return feed_text(reply, marker, byte);
    }
    buffer_push(&reply->held, byte);
    release(reply);
    return false;
}

static void feed_content(struct reply *reply, char byte) {
    if (reply->options.style == REPLY_STYLE_NONE) {
        buffer_push(call_is_space(byte) && reply->after_marker ? &reply->space : &reply->held,
                    byte);
        if (reply->held.size) release(reply);
    } else if (reply->options.style == REPLY_STYLE_LLAMA3) {
        if (feed_text(reply, CALL_PYTHON_TAG, byte)) reply->phase = AT_BARE_CALL;
    } else if (feed_text(reply, CALL_OPEN, byte)) {
        begin_call(reply, IN_TAGS);
    }
}

/* `held` is empty or has <|python_tag|>, and perhaps a separator that follows a call. */
static void feed_before_bare_call(struct reply *reply, char byte) {
    if (hold_space(reply, byte)) return;
    bool separates = reply->has_calls && !reply->held.size && (byte == ';' || byte == ',');
    if (separates || call_is_space(byte)) {
        buffer_push(&reply->held, byte);
    } else if (byte == '{') {
        begin_call(reply, IN_BARE_CALL);
        reply->body = reply->held.size;
        feed_bare_call(reply, byte);
    } else {
        if (reply->held.size) release(reply);
        reply->phase = IN_CONTENT;
        feed_content(reply, byte);
    }
}

static void leave_start(struct reply *reply) {
    char seen[sizeof GRAMMAR_THINK_OPEN];
    size_t size = reply->held.size;
    memcpy(seen, buffer_span(&reply->held).data, size);
    reply->held.size = 0;
    reply->phase = first_phase_of_answer(reply);
    for (size_t i = 0; i < size; i++) feed(reply, seen[i]);
}

static void feed_start(struct reply *reply, char byte) {
    if (hold_space(reply, byte)) return;
    enum match match = hold_marker(reply, GRAMMAR_THINK_OPEN, byte);
    if (match == FULL_MATCH) drop(reply, IN_REASONING);
    if (match != NO_MATCH) return;
    leave_start(reply);
    feed(reply, byte);
}

static void feed(struct reply *reply, char byte) {
    switch (reply->phase) {
    case AT_START: feed_start(reply, byte); break;
    case IN_REASONING:
        if (feed_text(reply, GRAMMAR_THINK_CLOSE, byte)) drop(reply, first_phase_of_answer(reply));
        break;
    case IN_CONTENT: feed_content(reply, byte); break;
    case IN_TAGS: feed_tags(reply, byte); break;
    case AT_BARE_CALL: feed_before_bare_call(reply, byte); break;
    case IN_BARE_CALL: feed_bare_call(reply, byte); break;
    }
}

struct reply *reply_new(const struct reply_options *options) {
    struct reply *reply = xcalloc(1, sizeof *reply);
    reply->options = *options;
    json_incref(options->tools);
    if (json_array_size(options->tools) == 0) reply->options.style = REPLY_STYLE_NONE;
    if (options->reasoning == GRAMMAR_REASONING_OPEN) drop(reply, IN_REASONING);
    if (options->reasoning == GRAMMAR_REASONING_CHANNELS)
        reply->channels = channels_new(options->tools, &reply->out);
    return reply;
}

void reply_free(struct reply *reply) {
    if (!reply) return;
    json_decref(reply->options.tools);
    buffer_fini(&reply->space);
    buffer_fini(&reply->held);
    channels_free(reply->channels);
    deltas_fini(&reply->out);
    free(reply);
}

struct reply_piece reply_piece(const struct reply *reply, const struct tokenizer *tokenizer,
                               int32_t token) {
    static const char *const names[] = {GRAMMAR_THINK_OPEN, GRAMMAR_THINK_CLOSE, CALL_OPEN,
                                        CALL_CLOSE, CALL_PYTHON_TAG};
    struct span text = tokenizer_piece(tokenizer, token);
    if (reply->channels) {
        enum marker marker = tokenizer_marker(tokenizer, token);
        if (marker != MARKER_NONE) return (struct reply_piece){span_of(""), marker, false};
        return (struct reply_piece){text, MARKER_NONE, channels_in_content(reply->channels)};
    }
    for (size_t i = 0; i < ARRAY_SIZE(names) && text.size == 0; i++)
        if (span_equals(tokenizer_spelling(tokenizer, token), span_of(names[i])))
            text = span_of(names[i]);
    return (struct reply_piece){text, MARKER_NONE, true};
}

void reply_push(struct reply *reply, struct span text, enum marker marker) {
    deltas_recycle(&reply->out);
    if (reply->channels) {
        channels_push(reply->channels, text);
        if (marker != MARKER_NONE) channels_mark(reply->channels, marker);
    } else {
        for (size_t i = 0; i < text.size; i++) feed(reply, text.data[i]);
    }
}

void reply_finish(struct reply *reply) {
    if (reply->channels) {
        channels_finish(reply->channels);
        return;
    }
    /* A call that lacks only its closing tag is whole. */
    if (reply->phase == IN_TAGS && reply->body && end_call(reply, reply->held.size)) return;
    release(reply);
}

bool reply_next(struct reply *reply, struct reply_delta *delta) {
    return deltas_take(&reply->out, delta);
}
