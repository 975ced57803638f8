#include "frontend/text/reply/parameters.h"

#include <ctype.h>

#include "frontend/text/grammar/rules.h"
#include "frontend/text/reply/ambiguity.h"
#include "frontend/text/reply/keys.h"
#include "frontend/text/reply/types.h"

enum phase { AT_START, AT_PARAMETER, IN_STRING, IN_JSON, AFTER_JSON, AT_HELD_VALUE };

#define TAG_STARTS "<\n\xFF" /* with the line break that may pad a value */
#define NO_QUOTE span_of("")

static bool sees_closer(const struct markup *markup, struct cursor *cursor) {
    return cursor_sees(cursor, markup->tags[TAG_CALL_CLOSE]) ||
           cursor_sees(cursor, markup->tags[TAG_CALLS_CLOSE]);
}

bool parameters_begin(const struct markup *markup, struct cursor *cursor) {
    return key_is_next(markup, cursor) || sees_closer(markup, cursor);
}

static bool is_given(const struct parameters *parameters, struct span key) {
    struct span keys = buffer_span(parameters->keys);
    for (size_t at = 0; at + key.size < keys.size; at++)
        if (keys.data[at] == '\n' && at + key.size + 1 < keys.size &&
            keys.data[at + key.size + 1] == '\n' &&
            memcmp(keys.data + at + 1, key.data, key.size) == 0)
            return true;
    return false;
}

/* Where a value ends. Most often the next tags settle that at once; only when a value has tags in
 * it, or has lost its closing one, do we have to wait for the rest of the call. */

/* Moves to the next place where a tag may begin. False at the end. */
static bool find_tag(struct cursor *cursor) {
    cursor_skip_to(cursor, "<\xFF");
    return cursor_peek(cursor) != CURSOR_END;
}

static bool sees_call(const struct markup *markup, struct cursor *cursor) {
    size_t start = cursor->at;
    bool is_there = false;
    if (!cursor_take_tag(cursor, markup->tags[TAG_CALL_OPEN])) return false;
    const char *name;
    json_t *function;
    json_object_foreach(markup->functions, name, function) {
        is_there = is_there || cursor_sees(cursor, span_of(name));
    }
    cursor->at = start;
    return is_there;
}

/* A closing tag that a parameter follows, or the end of the call, or the next call. */
static bool take_value_close(const struct markup *markup, struct cursor *cursor) {
    size_t start = cursor->at;
    if (!cursor_take_tag(cursor, markup->tags[TAG_VALUE_CLOSE])) return false;
    if (parameters_begin(markup, cursor) || key_begins_call(markup, cursor) ||
        cursor_sees_end(cursor))
        return true;
    cursor->at = start;
    return false;
}

/* After tags that would end the call: whether the value is closed once more before the next. */
static bool is_closed_later(const struct markup *markup, struct cursor *cursor) {
    for (; find_tag(cursor) && !sees_call(markup, cursor); cursor->at++)
        if (take_value_close(markup, cursor)) return true;
    return false;
}

/* At CALL_OPEN: the end of the examples of calls that the value has from here on, or 0 if its own
 * closing tag does not follow them. */
static size_t end_of_examples(const struct markup *markup, struct cursor *cursor) {
    size_t end = 0;
    for (int n_calls = 0, n_values = 0; n_calls >= 0 && n_values >= 0 && find_tag(cursor);) {
        if (cursor_take_tag(cursor, markup->tags[TAG_CALL_OPEN])) {
            n_calls++;
        } else if (cursor_take_tag(cursor, markup->tags[TAG_CALL_CLOSE])) {
            n_calls--;
            end = cursor->at;
        } else if (n_calls > 0 && cursor_take_tag(cursor, markup->tags[TAG_KEY_OPEN])) {
            n_values++;
        } else if (take_value_close(markup, cursor)) {
            if (n_calls == 0) return end;
            n_values--;
        } else {
            cursor->at++;
        }
    }
    return 0;
}

/* At a key's tag in a value: whether the value has lost its closing tag. So it has if the tool has
 * that parameter and the call gives it nowhere else. */
static bool begins_parameter(const struct parameters *parameters, struct cursor *cursor) {
    const struct markup *markup = parameters->markup;
    struct key_tag key, later;
    if (!key_take(markup, cursor, &key) || key.is_mended || is_given(parameters, key.text))
        return false;
    struct parameter known = types_of_parameter(parameters->schema, key.text);
    if (known.lists_some && !known.is_listed) return false;
    while (find_tag(cursor)) {
        if (!take_value_close(markup, cursor))
            cursor->at++;
        else if (!key_take(markup, cursor, &later))
            break;
        else if (span_equals(later.text, key.text))
            return false;
    }
    return true;
}

/* If the value ends here, moves past its padding and any closing tag. */
static bool take_end(struct parameters *parameters, struct cursor *cursor) {
    const struct markup *markup = parameters->markup;
    size_t start = cursor->at;
    if (start < parameters->literal_end) return false;
    bool has_break = cursor_take(cursor, span_of("\n"));
    size_t end = cursor->at;
    bool is_end = false;
    if (is_space(cursor_peek(cursor))) {
        /* More white space is a part of the value. */
    } else if (take_value_close(markup, cursor)) {
        end = cursor->at;
        is_end = (!has_break || markup->style->pads_values) &&
                 !(sees_closer(markup, cursor) && is_closed_later(markup, cursor));
    } else if (sees_closer(markup, cursor)) {
        is_end = !is_closed_later(markup, cursor) && !cursor->is_cut;
    } else if (!has_break && cursor_sees(cursor, markup->tags[TAG_CALL_OPEN])) {
        parameters->literal_end = end_of_examples(markup, cursor);
    } else {
        is_end = begins_parameter(parameters, cursor);
    }
    cursor->at = is_end ? end : start;
    return is_end;
}

/* Values */

/* For a string that ends at `end`, with the cursor past any padding and closing tag. */
static bool is_ambiguous(const struct parameters *parameters, const struct cursor *cursor,
                         size_t end) {
    struct written_parameter written = {
        parameters->markup, parameters->schema,
        .value = span_slice(cursor->text, parameters->value_start, end),
        .is_closed = space_trim(cursor_since(cursor, end)).size > 0};
    struct cursor at_key = {cursor->text, parameters->key_start, .is_final = true};
    key_take(parameters->markup, &at_key, &written.key);
    written.is_padded = at_key.at < parameters->value_start;
    return ambiguity_in_value(&written);
}

static enum progress read_string(struct parameters *parameters, struct cursor *cursor,
                                 struct buffer *out) {
    if (cursor_peek(cursor) == CURSOR_END) return PROGRESS_FAILED;
    size_t start = cursor->at;
    if (take_end(parameters, cursor)) {
        if (cursor->is_starved || is_ambiguous(parameters, cursor, start)) return PROGRESS_FAILED;
        buffer_push(out, '"');
        parameters->phase = AT_PARAMETER;
        return PROGRESS_MORE;
    }
    cursor->at++;
    cursor_skip_to(cursor, TAG_STARTS);
    loose_escape(cursor_since(cursor, start), out);
    return PROGRESS_MORE;
}

/* The type other than a string that a value might have, by how it begins. */
static unsigned apparent_type(struct cursor *cursor) {
    static const struct {
        const char *start;
        unsigned type;
    } starts[] = {{"{", TYPE_OBJECT},     {"[", TYPE_ARRAY},       {"true", TYPE_BOOLEAN},
                  {"True", TYPE_BOOLEAN}, {"false", TYPE_BOOLEAN}, {"False", TYPE_BOOLEAN},
                  {"null", TYPE_NULL},    {"None", TYPE_NULL},     {"-", TYPE_NUMBER}};
    for (size_t i = 0; i < sizeof starts / sizeof *starts; i++)
        if (cursor_sees(cursor, span_of(starts[i].start))) return starts[i].type;
    size_t start = cursor->at;
    cursor_skip_space(cursor);
    bool is_number = isdigit(cursor_peek(cursor));
    cursor->at = start;
    return is_number ? TYPE_NUMBER : 0;
}

/* A value that may be a string or not is JSON if all of it reads so. */
static enum progress read_held_value(struct parameters *parameters, struct cursor *cursor,
                                     struct buffer *out) {
    size_t start = cursor->at, out_size = out->size;
    if (loose_read(NO_QUOTE, cursor, out)) {
        while (!take_end(parameters, cursor) && is_space(cursor_peek(cursor))) cursor->at++;
        parameters->phase = AT_PARAMETER;
        if (parameters_begin(parameters->markup, cursor) ||
            key_begins_call(parameters->markup, cursor) || cursor_sees_end(cursor))
            return PROGRESS_MORE;
    }
    cursor->at = start;
    out->size = out_size;
    buffer_push(out, '"');
    parameters->phase = IN_STRING;
    return PROGRESS_MORE;
}

static void begin_value(struct parameters *parameters, struct cursor *cursor, unsigned types,
                        struct buffer *out) {
    if (parameters->markup->style->pads_values) cursor_take(cursor, span_of("\n"));
    parameters->value_start = cursor->at;
    bool may_be_string = !types || (types & TYPE_STRING);
    unsigned apparent = types == TYPE_STRING ? 0 : apparent_type(cursor);
    if (!may_be_string && (apparent & (TYPE_ARRAY | TYPE_OBJECT))) {
        parameters->json = (struct loose){.raw_quote = NO_QUOTE};
        parameters->phase = IN_JSON;
    } else if (apparent && (!types || !may_be_string || (apparent & types))) {
        parameters->phase = AT_HELD_VALUE;
    } else {
        buffer_push(out, '"');
        parameters->phase = IN_STRING;
    }
}

/* A parameter that is given twice has no one value. */
static enum progress read_key(struct parameters *parameters, struct cursor *cursor,
                              struct buffer *out) {
    struct key_tag key;
    parameters->key_start = cursor->at;
    if (!key_take(parameters->markup, cursor, &key)) {
        buffer_push(out, '}');
        bool is_whole = sees_closer(parameters->markup, cursor) ||
                        key_begins_call(parameters->markup, cursor) ||
                        (cursor_sees_end(cursor) && !cursor->is_cut);
        return is_whole ? PROGRESS_DONE : PROGRESS_FAILED;
    }
    if (is_given(parameters, key.text) || ambiguity_in_key(parameters->schema, key.text))
        return PROGRESS_FAILED;
    buffer_append(out, span_of(parameters->keys->size ? ", \"" : "\""));
    loose_escape(key.text, out);
    buffer_append(out, span_of("\": "));
    buffer_push(parameters->keys, '\n');
    buffer_append(parameters->keys, key.text);
    buffer_push(parameters->keys, '\n');
    begin_value(parameters, cursor,
                key.types ? key.types : types_of_parameter(parameters->schema, key.text).types,
                out);
    return PROGRESS_MORE;
}

enum progress parameters_step(struct parameters *parameters, struct cursor *cursor,
                              struct buffer *out) {
    switch (parameters->phase) {
    case AT_PARAMETER: return read_key(parameters, cursor, out);
    case IN_STRING: return read_string(parameters, cursor, out);
    case AT_HELD_VALUE: return read_held_value(parameters, cursor, out);
    case IN_JSON: {
        enum progress progress = loose_step(&parameters->json, cursor, out);
        if (progress != PROGRESS_DONE) return progress;
        parameters->phase = AFTER_JSON;
        return PROGRESS_MORE;
    }
    case AFTER_JSON: cursor_take_next(cursor, parameters->markup->tags[TAG_VALUE_CLOSE]); break;
    default: buffer_push(out, '{');
    }
    parameters->phase = AT_PARAMETER;
    return PROGRESS_MORE;
}
