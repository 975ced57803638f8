#include "frontend/text/reply/channels.h"

#include <stdlib.h>

#include "frontend/text/reply/calls.h"
#include "shared/util.h"

#define RECIPIENT "to="

enum phase {
    BEFORE_MESSAGE, /* where a prompt's <|start|>assistant, or an <|end|>, leaves the model */
    IN_HEADER,
    IN_CHANNEL, /* the part of a header that <|channel|> begins */
    IN_BODY,
};

struct channels {
    json_t *tools;
    struct deltas *out;
    bool has_said[REPLY_CALL]; /* any reasoning, any content */

    /* Of the present message */
    enum phase phase;
    struct buffer held;   /* a part of the header, or the arguments */
    enum reply_kind kind; /* of its text, if it turns out to be no call */
    const char *function; /* the offered tool that it is addressed to, or NULL */
    bool has_text;
};

/* Text passes unchanged, so that it gives the same tokens when it comes back in a prompt. */
static void say(struct channels *channels, struct span text) {
    if (text.size == 0) return;
    struct buffer *out = &channels->out->text;
    size_t start = out->size;
    if (!channels->has_text && channels->has_said[channels->kind])
        buffer_append(out, span_of("\n\n"));
    buffer_append(out, text);
    deltas_add(channels->out, channels->kind, start, NULL);
    channels->has_text = channels->has_said[channels->kind] = true;
}

/* A content type may follow the name, and a name may have spaces. */
static const char *find_function(json_t *tools, struct span part) {
    const struct span key = span_of(RECIPIENT "functions.");
    const char *found = memmem(part.data, part.size, key.data, key.size);
    if (!found) return NULL;
    part = span_slice(part, found + key.size - part.data, part.size);
    for (size_t size = part.size; size > 0; size--) {
        if (size < part.size && !call_is_space(part.data[size])) continue;
        json_t *function = call_find_function(tools, span_slice(part, 0, size));
        if (function) return json_string_value(json_object_get(function, "name"));
    }
    return NULL;
}

/* The recipient may follow the role or the channel. Of two channels, the later counts. */
static void end_header_part(struct channels *channels) {
    struct span part = call_trim(buffer_span(&channels->held));
    if (channels->phase == IN_CHANNEL)
        channels->kind =
            span_starts_with(part, span_of("analysis")) ? REPLY_REASONING : REPLY_CONTENT;
    if (!channels->function) channels->function = find_function(channels->tools, part);
    channels->held.size = 0;
}

static void end_call(struct channels *channels) {
    struct span arguments = call_trim(buffer_span(&channels->held));
    size_t start = channels->out->text.size;
    if (call_read_arguments(arguments, &channels->out->text)) {
        deltas_add(channels->out, REPLY_CALL, start, channels->function);
    } else {
        channels->out->text.size = start;
        say(channels, buffer_span(&channels->held));
    }
}

static void end_message(struct channels *channels) {
    if (channels->phase == IN_BODY && channels->function) end_call(channels);
    channels->phase = BEFORE_MESSAGE;
    channels->held.size = 0;
    channels->kind = REPLY_CONTENT;
    channels->function = NULL;
    channels->has_text = false;
}

/* The model has ended a message without <|message|>. What follows the usual word is its body. */
static void find_body_in_header(struct channels *channels) {
    static const char *const words[] = {"assistant", "analysis", "commentary", "final", "json"};
    struct span rest = call_trim(buffer_span(&channels->held));
    for (size_t i = 0; i < ARRAY_SIZE(words) && channels->phase != BEFORE_MESSAGE; i++) {
        if (!span_starts_with(rest, span_of(words[i]))) continue;
        rest = call_trim(span_slice(rest, strlen(words[i]), rest.size));
        break;
    }
    struct buffer body = {0};
    buffer_append(&body, rest);
    end_header_part(channels);
    channels->phase = IN_BODY;
    channels_push(channels, buffer_span(&body));
    buffer_fini(&body);
}

/* By the model's own choice, so nothing more was to come. */
static void close_message(struct channels *channels) {
    if (channels->phase != IN_BODY) find_body_in_header(channels);
    if (channels->function && call_trim(buffer_span(&channels->held)).size == 0)
        buffer_append(&channels->held, span_of("{}"));
    end_message(channels);
}

/* A model that leaves the header out is still answering. */
static void check_for_header(struct channels *channels) {
    struct span text = buffer_span(&channels->held), start = call_trim(text);
    if (span_starts_with(start, span_of(RECIPIENT)) || span_starts_with(span_of(RECIPIENT), start))
        return;
    channels->phase = IN_BODY;
    say(channels, text);
    channels->held.size = 0;
}

struct channels *channels_new(json_t *tools, struct deltas *out) {
    struct channels *channels = xcalloc(1, sizeof *channels);
    *channels = (struct channels){.tools = tools, .out = out, .kind = REPLY_CONTENT};
    return channels;
}

void channels_free(struct channels *channels) {
    if (!channels) return;
    buffer_fini(&channels->held);
    free(channels);
}

void channels_push(struct channels *channels, struct span text) {
    if (channels->phase == IN_BODY && !channels->function) {
        say(channels, text);
        return;
    }
    buffer_append(&channels->held, text);
    if (channels->phase == BEFORE_MESSAGE) check_for_header(channels);
}

void channels_mark(struct channels *channels, enum marker marker) {
    bool is_in_body = channels->phase == IN_BODY;
    /* These begin no header, so in a body they are strays. */
    if (is_in_body && (marker == MARKER_MESSAGE || marker == MARKER_CONSTRAIN)) return;
    if (is_in_body || marker == MARKER_START || marker == MARKER_END)
        close_message(channels);
    else
        end_header_part(channels);
    static const enum phase next[N_MARKERS] = {
        [MARKER_START] = IN_HEADER, [MARKER_CHANNEL] = IN_CHANNEL, [MARKER_CONSTRAIN] = IN_HEADER,
        [MARKER_MESSAGE] = IN_BODY, [MARKER_END] = BEFORE_MESSAGE,
    };
    channels->phase = next[marker];
}

void channels_finish(struct channels *channels) {
    end_message(channels);
}

bool channels_in_content(const struct channels *channels) {
    return channels->phase == IN_BODY && channels->kind == REPLY_CONTENT && !channels->function;
}
