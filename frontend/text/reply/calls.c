#include "frontend/text/reply/calls.h"

#include <ctype.h>

#include "frontend/text/field.h"
#include "frontend/text/json.h"
#include "shared/util.h"

enum { MAX_ID_BYTES = 64 };

enum phase {
    IN_JSON,
    IN_TAGS,
    AT_STRING,  /* that holds the object, as in OpenAI's API */
    AT_NOTHING, /* no arguments are written */
    AFTER_JSON,
};

/* The members of a call that is one JSON object. */
enum member { MEMBER_UNKNOWN, MEMBER_NAME, MEMBER_FUNCTION, MEMBER_ARGUMENTS, MEMBER_NOTE };

static struct span tag(const struct call *call, enum tag which) {
    return call->markup->tags[which];
}

static bool sees_closer(const struct call *call, struct cursor *cursor) {
    return cursor_sees(cursor, tag(call, TAG_CALL_CLOSE)) ||
           cursor_sees(cursor, tag(call, TAG_CALLS_CLOSE)) ||
           cursor_sees(cursor, tag(call, TAG_MESSAGE_CLOSE));
}

static bool begin(struct call *call, json_t *function, enum phase phase) {
    call->function = function;
    call->phase = phase;
    call->json = (struct loose){.raw_quote = tag(call, TAG_QUOTE)};
    call->parameters = (struct parameters){.markup = call->markup,
                                           .schema = json_object_get(function, "parameters"),
                                           .keys = &call->text->keys};
    return true;
}

static bool begin_json(struct call *call, json_t *function, struct cursor *cursor) {
    if (cursor_sees(cursor, span_of("{"))) return begin(call, function, IN_JSON);
    return cursor_sees(cursor, span_of("\"{")) && begin(call, function, AT_STRING);
}

bool call_begin_arguments(struct call *call, json_t *function, struct cursor *cursor) {
    call->n_braces = 0;
    if (call->markup->style->syntax == SYNTAX_TAGS)
        return parameters_begin(call->markup, cursor) ? begin(call, function, IN_TAGS)
                                                      : begin_json(call, function, cursor);
    if (begin_json(call, function, cursor)) return true;
    bool has_none = sees_closer(call, cursor) || (cursor_sees_end(cursor) && !cursor->is_cut);
    return has_none && begin(call, function, AT_NOTHING);
}

/* A name between tags */

static bool take_name(struct call *call, const char *name, struct cursor *cursor) {
    bool is_quoted = cursor_take(cursor, span_of("\""));
    if (!cursor_take(cursor, span_of(name)) || (is_quoted && !cursor_take(cursor, span_of("\""))))
        return false;
    if (cursor_take_next(cursor, tag(call, TAG_ID_OPEN))) {
        size_t start = cursor->at;
        while (cursor->at - start < MAX_ID_BYTES && isalnum(cursor_peek(cursor))) cursor->at++;
    }
    return space_trim(tag(call, TAG_NAME_CLOSE)).size == 0 ||
           cursor_take_next(cursor, tag(call, TAG_NAME_CLOSE));
}

static bool begin_named(struct call *call, struct cursor *cursor) {
    cursor_take_next(cursor, tag(call, TAG_NAME_PREFIX));
    cursor_skip_space(cursor);
    size_t start = cursor->at;
    const char *name;
    json_t *function;
    json_object_foreach(call->markup->functions, name, function) {
        if (take_name(call, name, cursor) && call_begin_arguments(call, function, cursor))
            return true;
        cursor->at = start;
    }
    return false;
}

/* A name in a JSON object */

static enum member take_member(struct cursor *cursor) {
    static const struct {
        const char *key;
        enum member member;
    } members[] = {{"name", MEMBER_NAME},           {"function", MEMBER_FUNCTION},
                   {"arguments", MEMBER_ARGUMENTS}, {"parameters", MEMBER_ARGUMENTS},
                   {"args", MEMBER_ARGUMENTS},      {"input", MEMBER_ARGUMENTS},
                   {"type", MEMBER_NOTE},           {"id", MEMBER_NOTE}};
    const char *quote = cursor_sees(cursor, span_of("'")) ? "'" : "\"";
    if (!cursor_take_word(cursor, quote)) return MEMBER_UNKNOWN;
    for (size_t i = 0; i < ARRAY_SIZE(members); i++) {
        if (!cursor_take(cursor, span_of(members[i].key))) continue;
        bool is_key = cursor_take(cursor, span_of(quote)) && cursor_take_word(cursor, ":");
        return is_key ? members[i].member : MEMBER_UNKNOWN;
    }
    return MEMBER_UNKNOWN;
}

/* NULL if it is malformed. */
static json_t *take_value(struct cursor *cursor) {
    struct buffer text = {0};
    json_t *value = NULL;
    if (loose_read(span_of(""), cursor, &text)) value = json_read(buffer_span(&text), 0, NULL);
    buffer_fini(&text);
    return value;
}

static bool skip_value(struct cursor *cursor) {
    struct buffer text = {0};
    bool is_valid = loose_read(span_of(""), cursor, &text);
    buffer_fini(&text);
    return is_valid;
}

static json_t *take_function(const struct call *call, struct cursor *cursor) {
    json_t *value = take_value(cursor);
    struct span name = field_span(value);
    json_t *function =
        strlen(name.data) == name.size ? json_object_get(call->markup->functions, name.data) : NULL;
    json_decref(value);
    return function;
}

/* The arguments may come before the name, and are then read twice. Any other member may be an
 * argument that has strayed, or show that this is a tool's definition. */
static bool begin_object(struct call *call, struct cursor *cursor) {
    json_t *function = NULL;
    size_t arguments_at = 0;
    if (!cursor_take_word(cursor, "{")) return false;
    uint8_t n_outer = 1 + cursor_take_word(cursor, "{"); /* as early Qwen 2.5 templates show */
    call->n_braces = n_outer;
    do {
        enum member member = take_member(cursor);
        if (member == MEMBER_FUNCTION && !arguments_at && cursor_take_word(cursor, "{")) {
            call->n_braces = n_outer + 1;
            member = take_member(cursor);
        }
        if (member == MEMBER_UNKNOWN || (member == MEMBER_ARGUMENTS && arguments_at)) return false;
        if (member == MEMBER_ARGUMENTS) arguments_at = cursor->at;
        if (member == MEMBER_NAME || member == MEMBER_FUNCTION) {
            function = take_function(call, cursor);
            if (!function) return false;
        } else if (!(function && arguments_at) && !skip_value(cursor)) {
            return false;
        }
    } while (!(function && arguments_at) && cursor_take_word(cursor, ","));

    if (!function) return false;
    if (!arguments_at)
        return cursor_sees(cursor, span_of("}")) && begin(call, function, AT_NOTHING);
    cursor->at = arguments_at;
    if (cursor_take_word(cursor, "null")) return begin(call, function, AT_NOTHING);
    return begin_json(call, function, cursor);
}

static enum progress end_object(struct call *call, struct cursor *cursor) {
    /* Where JSON stands for parameters in tags, more of those may follow. */
    if (call->n_braces == 0 && call->markup->style->syntax == SYNTAX_TAGS)
        return sees_closer(call, cursor) ? PROGRESS_DONE : PROGRESS_FAILED;
    for (; call->n_braces > 0; call->n_braces--) {
        while (cursor_take_word(cursor, ",") && !cursor_sees(cursor, span_of("}"))) {
            enum member member = take_member(cursor);
            if (member == MEMBER_UNKNOWN || member == MEMBER_ARGUMENTS || !skip_value(cursor))
                return PROGRESS_FAILED;
        }
        if (!cursor_take_word(cursor, "}") && !sees_closer(call, cursor) &&
            !cursor_sees(cursor, span_of("]")) && !cursor_sees_end(cursor))
            return PROGRESS_FAILED;
    }
    /* A brace too many may have shut further arguments out. */
    while (cursor_take_word(cursor, "}")) continue;
    return cursor_sees(cursor, span_of(", \"")) ? PROGRESS_FAILED : PROGRESS_DONE;
}

/* Beginnings */

static bool begin_objects(struct call *call, struct cursor *cursor) {
    /* Besides Markdown's, those that Qwen2.5-Coder writes in place of its template's tags. */
    static const char *const fences[][2] = {{"```json", "```"},
                                            {"```xml", "```"},
                                            {"```", "```"},
                                            {"<tools>", "</tools>"},
                                            {"<function>", "</function>"},
                                            {"<function_call>", "</function_call>"}};
    for (size_t i = 0; i < ARRAY_SIZE(fences) && !call->fence_end; i++)
        if (cursor_take_word(cursor, fences[i][0])) call->fence_end = fences[i][1];
    call->in_list |= cursor_take_word(cursor, "[");
    return begin_object(call, cursor);
}

static bool begin_after_tags(struct call *call, struct cursor *cursor) {
    bool has_own_tag = cursor_take_next(cursor, tag(call, TAG_CALL_OPEN));
    bool needs_none = tag(call, TAG_CALL_OPEN).size == 0 && tag(call, TAG_NAME_CLOSE).size > 0;
    if (!has_own_tag && !call->in_section) return false;
    size_t start = cursor->at;
    if ((has_own_tag || needs_none) && begin_named(call, cursor)) return true;
    cursor->at = start;
    return begin_objects(call, cursor);
}

/* Tries one way to begin, and leaves all as it was if that fails. */
static bool attempt(bool (*way)(struct call *, struct cursor *), struct call *call,
                    struct cursor *cursor) {
    struct call tried = *call;
    size_t start = cursor->at;
    if (json_object_size(call->markup->functions) > 0 && way(&tried, cursor)) {
        *call = tried;
        return true;
    }
    cursor->at = start;
    return false;
}

static bool begin_tagged(struct call *call, struct cursor *cursor) {
    call->in_list = false;
    call->fence_end = NULL;
    call->in_section = cursor_take_tag(cursor, tag(call, TAG_CALLS_OPEN)) ||
                       cursor_take_tag(cursor, tag(call, TAG_OTHER_CALL_OPEN));
    return begin_after_tags(call, cursor);
}

static bool begin_bare(struct call *call, struct cursor *cursor) {
    call->in_section = true;
    return begin_objects(call, cursor);
}

static bool begin_in_section(struct call *call, struct cursor *cursor) {
    if (!cursor_take_word(cursor, ",")) cursor_take_word(cursor, ";");
    return begin_after_tags(call, cursor);
}

static bool begin_after_space(struct call *call, struct cursor *cursor) {
    cursor_skip_space(cursor);
    return begin_tagged(call, cursor);
}

bool call_begin(struct call *call, struct cursor *cursor) {
    return attempt(begin_tagged, call, cursor);
}

bool call_begin_bare(struct call *call, struct cursor *cursor) {
    return attempt(begin_bare, call, cursor);
}

bool call_begin_next(struct call *call, struct cursor *cursor) {
    return (call->in_section && attempt(begin_in_section, call, cursor)) ||
           attempt(begin_after_space, call, cursor);
}

/* Arguments */

static bool read_quoted_object(struct cursor *cursor, struct buffer *out) {
    json_t *string = take_value(cursor);
    struct cursor inner = {.text = field_span(string), .is_final = true};
    bool is_object = loose_read(span_of(""), &inner, out) && cursor_sees_end(&inner);
    json_decref(string);
    return is_object;
}

enum progress call_step(struct call *call, struct cursor *cursor) {
    struct buffer *out = &call->text->arguments;
    enum progress progress = PROGRESS_DONE;
    switch (call->phase) {
    case IN_TAGS: return parameters_step(&call->parameters, cursor, out);
    case AFTER_JSON: return end_object(call, cursor);
    case IN_JSON: progress = loose_step(&call->json, cursor, out); break;
    case AT_STRING: progress = read_quoted_object(cursor, out) ? progress : PROGRESS_FAILED; break;
    default: buffer_append(out, span_of("{}"));
    }
    if (progress != PROGRESS_DONE) return progress;
    call->phase = AFTER_JSON;
    return PROGRESS_MORE;
}

size_t call_shown_size(const struct call *call) {
    return call->text->arguments.size - (call->phase == AFTER_JSON);
}

void call_close(struct call *call, struct cursor *cursor) {
    if (call->in_list && cursor_take_word(cursor, "]")) call->in_list = false;
    if (call->fence_end && cursor_take_word(cursor, call->fence_end)) call->fence_end = NULL;
    cursor_take_next(cursor, tag(call, TAG_CALL_CLOSE));
    if (cursor_take_next(cursor, tag(call, TAG_CALLS_CLOSE))) call->in_section = false;
}

/* Looking ahead */

/* Moves past the arguments of a call that has just begun, if they are whole. */
static bool skip_arguments(struct call call, struct cursor *cursor) {
    struct call_text text = {0};
    call.text = &text;
    call.parameters.keys = &text.keys;
    enum progress progress;
    do progress = call_step(&call, cursor);
    while (progress == PROGRESS_MORE && !cursor->is_starved);
    call_text_fini(&text);
    return progress == PROGRESS_DONE;
}

bool call_ends_answer(const struct call *call, struct cursor *cursor, size_t *reach) {
    struct call trial = *call;
    size_t start = cursor->at;
    bool is_whole;
    do {
        is_whole = skip_arguments(trial, cursor);
        if (is_whole) call_close(&trial, cursor);
    } while (is_whole && call_begin_next(&trial, cursor));
    bool is_all = is_whole && cursor_sees_end(cursor);
    *reach = cursor->at;
    cursor->at = start;
    return is_all;
}

/* Whether it follows a key or a bracket, as the arguments of a call that could not be read do. */
static bool is_within_json(const struct cursor *cursor) {
    struct span before = space_trim(cursor_since(cursor, 0));
    if (before.size < 2) return false;
    const char *end = before.data + before.size;
    if (end[-1] == ':') return end[-2] == '"' || end[-2] == '\'';
    return end[-1] == '[' || (end[-1] == ',' && end[-2] == '}');
}

bool call_begin_unopened(struct call *call, struct cursor *cursor, size_t *reach) {
    struct call trial = *call;
    size_t start = cursor->at;
    if (!call->markup->style->arguments_key || !tag(call, TAG_CALLS_CLOSE).size ||
        !json_object_size(call->markup->functions) || cursor_peek(cursor) != '{' ||
        is_within_json(cursor) || !call_begin_bare(&trial, cursor))
        return false;
    size_t arguments_at = cursor->at;
    bool is_closed =
        skip_arguments(trial, cursor) && cursor_sees(cursor, tag(call, TAG_CALLS_CLOSE));
    if (is_closed)
        *call = trial;
    else
        *reach = cursor->at;
    cursor->at = is_closed ? arguments_at : start;
    return is_closed;
}

void call_text_fini(struct call_text *text) {
    buffer_fini(&text->arguments);
    buffer_fini(&text->keys);
}
