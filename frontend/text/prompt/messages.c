#include "frontend/text/prompt/messages.h"

#include <errno.h>
#include <stdio.h>

#include "frontend/text/field.h"
#include "frontend/text/json.h"
#include "frontend/text/prompt/members.h"
#include "shared/util.h"

static const char *const role_names[ROLE_OTHER] = {"system", "developer", "user", "assistant",
                                                   "tool"};

static json_t *string_of(const struct buffer *text) {
    return json_stringn_nocheck(buffer_span(text).data, text->size);
}

static void add_line(struct buffer *text, struct span line) {
    if (text->size && line.size) buffer_push(text, '\n');
    buffer_append(text, line);
}

bool source_quotes(struct span source, const char *word) {
    char single[64], twin[64];
    if (!*word || snprintf(single, sizeof single, "'%s'", word) >= (int)sizeof single) return false;
    snprintf(twin, sizeof twin, "\"%s\"", word);
    return span_contains(source, single) || span_contains(source, twin);
}

enum role message_role(const json_t *message) {
    enum role role = 0;
    while (role < ROLE_OTHER && !member_is(message, "role", role_names[role])) role++;
    return role;
}

json_t *message_new(const struct messages *messages, enum role role) {
    return json_pack("{sO ss}", "role", json_array_get(messages->trusted, role), "content", "");
}

/* Reading */

/* Clients send back every field of an answer, and templates ask `'tool_calls' in message`. */
static json_t *copy_without_nulls(json_t *message) {
    json_t *copy = json_object(), *value;
    const char *key;
    json_object_foreach(message, key, value) {
        bool no_calls =
            strcmp(key, "tool_calls") == 0 && json_is_array(value) && json_array_size(value) == 0;
        if (strcmp(key, "content") == 0 || !(json_is_null(value) || no_calls))
            json_object_set_nocheck(copy, key, value);
    }
    return copy;
}

/* "function" is what OpenAI once called "tool". */
static int read_role(const struct messages *messages, json_t *message, struct span source,
                     struct err *err) {
    if (member_require(message, "role", JSON_STRING, err) < 0) return -1;
    const char *name = json_string_value(field_get(message, "role"));
    enum role role = message_role(message);
    if (role == ROLE_OTHER && source_quotes(source, name) && strcmp(name, "function") != 0)
        return 0;
    if (role == ROLE_OTHER && member_is(message, "role", "function")) role = ROLE_TOOL;
    if (role == ROLE_OTHER)
        return err_set(err, EINVAL,
                       "the role \"%s\" is unknown; these are known: system, developer, user, "
                       "assistant, tool",
                       name);
    if (role == ROLE_DEVELOPER && !source_quotes(source, "developer")) role = ROLE_SYSTEM;
    json_object_set(message, "role", json_array_get(messages->trusted, role));
    return 0;
}

/* Reasoning comes as a string, or as parts that have one under a name of their own. */
static void gather_reasoning(const json_t *value, struct buffer *text) {
    static const char *const keys[] = {"text", "thinking", "reasoning", "summary"};
    add_line(text, field_span(value));
    for (size_t i = 0; i < json_array_size(value); i++)
        gather_reasoning(json_array_get(value, i), text);
    for (size_t i = 0; i < ARRAY_SIZE(keys) && json_is_object(value); i++)
        gather_reasoning(json_object_get(value, keys[i]), text);
}

static int add_part(const json_t *part, struct buffer *text, struct buffer *reasoning,
                    struct err *err) {
    if (json_is_string(part)) {
        add_line(text, field_span(part));
        return 0;
    }
    if (member_require(part, "type", JSON_STRING, err) < 0) return -1;
    if (member_is(part, "type", "thinking") || member_is(part, "type", "reasoning")) {
        gather_reasoning(part, reasoning);
        return 0;
    }
    const char *key = member_is(part, "type", "refusal") ? "refusal" : "text";
    if (!member_is(part, "type", key))
        return err_set(err, EINVAL, "a part of type \"%s\" is not supported; only text is",
                       json_string_value(field_get(part, "type")));
    if (member_require(part, key, JSON_STRING, err) < 0) return -1;
    add_line(text, field_span(field_get(part, key)));
    return 0;
}

static int join_parts(json_t *message, const json_t *parts, struct buffer *reasoning,
                      struct err *err) {
    struct buffer text = {0};
    int status = 0;
    for (size_t i = 0; i < json_array_size(parts) && status == 0; i++)
        if (add_part(json_array_get(parts, i), &text, reasoning, err) < 0)
            status = err_wrap(err, "content[%zu]", i);
    json_object_set_new(message, "content", string_of(&text));
    buffer_fini(&text);
    return status;
}

/* In Hugging Face's form a result can be any JSON, even a list of things that have a type. */
static int read_content(json_t *message, struct buffer *reasoning, struct err *err) {
    const json_t *content = field_get(message, "content");
    bool may_be_data = message_role(message) >= ROLE_TOOL;
    if (json_is_array(content) && (!may_be_data || json_array_size(content) == 0 ||
                                   member_is(json_array_get(content, 0), "type", "text")))
        return join_parts(message, content, reasoning, err);
    if (!content && !message_calls(message))
        json_object_set_new(message, "content", json_string(""));
    if (!content || json_is_string(content) || may_be_data) return 0;
    return err_set(err, EINVAL, "content must be a string, a list of parts or null");
}

/* Some clients send it under two names at once, so the first that has any counts. */
int message_read_reasoning(json_t *message, struct buffer *from_parts, struct err *err) {
    static const char *const names[] = {"reasoning", "thinking", "reasoning_text",
                                        "reasoning_details", "thinking_blocks"};
    if (member_check(message, "reasoning_content", JSON_STRING, err) < 0) return -1;
    for (size_t i = 0; i < ARRAY_SIZE(names); i++) {
        if (from_parts->size == 0) gather_reasoning(field_get(message, names[i]), from_parts);
        json_object_del(message, names[i]);
    }
    if (from_parts->size && json_string_length(field_get(message, "reasoning_content")) == 0)
        json_object_set_new(message, "reasoning_content", string_of(from_parts));
    return 0;
}

/* A model may have written anything, and templates can show only an object. So what is no object
 * stands for no arguments if it is empty, and is otherwise shown as the mistake that it was. */
static void read_arguments(struct messages *messages, json_t *given, json_t *function) {
    messages->has_object_arguments |= json_is_object(given);
    json_t *text = json_is_string(given) ? json_incref(given) : json_to_text(given);
    json_t *value = json_is_string(given) ? json_read(field_span(text), JSON_READ_DIGITS, NULL)
                                          : json_incref(given);
    if (json_is_string(value) && json_string_value(value)[0] == '{') { /* encoded twice */
        json_decref(text);
        text = value;
        value = json_read(field_span(text), JSON_READ_DIGITS, NULL);
    }
    if (!json_is_object(value)) {
        bool is_empty = json_string_length(text) == 0 || json_is_null(value) ||
                        (json_is_array(value) && json_array_size(value) == 0);
        json_decref(value);
        value = is_empty ? json_object() : json_pack("{sO}", "invalid_arguments", text);
        json_decref(text);
        text = json_to_text(value);
    }
    json_object_set_new(function, "arguments", value);
    json_object_set_new(function, MESSAGES_ARGUMENTS_TEXT, text);
}

/* Some templates write the function as it is, so it gets only these two, in the usual order. */
static int read_call(struct messages *messages, json_t *call, struct err *err) {
    if (!json_is_object(call)) return err_set(err, EINVAL, "it must be an object");
    if (member_check(call, "function", JSON_OBJECT, err) < 0) return -1;
    if (!field_get(call, "function")) json_object_del(call, "function");
    json_t *given = call_function(call);
    if (member_require(given, "name", JSON_STRING, err) < 0) return -1;
    json_t *function = given == call ? call : json_pack("{sO}", "name", field_get(given, "name"));
    read_arguments(messages, field_get(given, "arguments"), function);
    if (function != call) json_object_set_new(call, "function", function);
    return 0;
}

static int read_calls(struct messages *messages, json_t *message, struct err *err) {
    if (member_check(message, "tool_calls", JSON_ARRAY, err) < 0) return -1;
    if (!message_calls(message)) return 0;
    json_t *calls = json_copy(message_calls(message));
    json_object_set_new(message, "tool_calls", calls);
    for (size_t i = 0; i < json_array_size(calls); i++) {
        json_array_set_new(calls, i, json_copy(json_array_get(calls, i)));
        if (read_call(messages, json_array_get(calls, i), err) < 0)
            return err_wrap(err, "tool_calls[%zu]", i);
    }
    return 0;
}

static int add_message(struct messages *messages, json_t *given, struct span source,
                       struct err *err) {
    if (!json_is_object(given)) return err_set(err, EINVAL, "it must be an object");
    json_t *message = copy_without_nulls(given);
    json_array_append_new(messages->list, message);
    struct buffer reasoning = {0};
    int status = read_role(messages, message, source, err);
    if (status == 0) status = read_content(message, &reasoning, err);
    if (status == 0) status = message_read_reasoning(message, &reasoning, err);
    buffer_fini(&reasoning);
    return status < 0 ? -1 : read_calls(messages, message, err);
}

int messages_init(struct messages *messages, const json_t *given, struct span source,
                  struct err *err) {
    *messages = (struct messages){json_array(), json_array(), false};
    for (size_t i = 0; i < ARRAY_SIZE(role_names); i++)
        json_array_append_new(messages->trusted, json_string(role_names[i]));
    if (json_array_size(given) == 0) return err_set(err, EINVAL, "messages is empty");
    for (size_t i = 0; i < json_array_size(given); i++)
        if (add_message(messages, json_array_get(given, i), source, err) < 0)
            return err_wrap(err, "messages[%zu]", i);
    return 0;
}

void messages_fini(struct messages *messages) {
    json_decref(messages->list);
    json_decref(messages->trusted);
}

void messages_replace(struct messages *messages, json_t *list) {
    json_decref(messages->list);
    messages->list = list;
}

/* Content in pieces */

static bool is_pieces(const struct messages *messages, const json_t *content) {
    return json_array_get(content, 0) == messages->trusted;
}

bool content_is_empty(const json_t *message) {
    const json_t *content = field_get(message, "content");
    return !content || (json_is_string(content) && json_string_length(content) == 0);
}

static void add_piece(const struct messages *messages, json_t *message, json_t *piece) {
    json_t *content = json_incref(json_object_get(message, "content"));
    if (!is_pieces(messages, content)) {
        json_object_set_new(message, "content", json_pack("[O]", messages->trusted));
        content_add(messages, message, content);
    }
    json_decref(content);
    json_array_append_new(json_object_get(message, "content"), piece);
}

void content_add(const struct messages *messages, json_t *message, json_t *content) {
    if (is_pieces(messages, content)) {
        for (size_t i = 1; i < json_array_size(content); i++)
            add_piece(messages, message, json_incref(json_array_get(content, i)));
    } else if (json_is_string(content)) {
        if (json_string_length(content)) add_piece(messages, message, json_incref(content));
    } else if (content && !json_is_null(content)) {
        add_piece(messages, message, json_to_text(content));
    }
}

void content_add_text(const struct messages *messages, json_t *message, struct span text) {
    add_piece(messages, message, json_stringn_nocheck(text.data, text.size));
}

void content_add_tag(const struct messages *messages, json_t *message, const char *tag) {
    if (*tag) add_piece(messages, message, json_pack("[s]", tag));
}

void content_add_break(const struct messages *messages, json_t *message) {
    if (!content_is_empty(message)) content_add_text(messages, message, span_of("\n\n"));
}
