#include "frontend/server/api/transcript.h"

#include <errno.h>

#include "frontend/text/json.h"
#include "shared/util.h"

static json_t *take_string(struct buffer *text) {
    json_t *string = json_stringn_nocheck(buffer_span(text).data, text->size);
    text->size = 0;
    return string;
}

void transcript_end(struct transcript *transcript) {
    if (!transcript->role) return;
    json_t *reasoning = transcript->reasoning.size ? take_string(&transcript->reasoning) : NULL;
    json_array_append_new(transcript->messages,
                          json_pack("{s:s,s:o,s:o*,s:o*,s:o*}", "role", transcript->role, "content",
                                    take_string(&transcript->text), "reasoning_content", reasoning,
                                    "tool_calls", transcript->calls, "tool_call_id",
                                    transcript->call_id));
    transcript->role = NULL;
    transcript->calls = transcript->call_id = NULL;
}

void transcript_begin(struct transcript *transcript, const char *role) {
    transcript_end(transcript);
    transcript->role = role;
}

void transcript_begin_result(struct transcript *transcript, json_t *call_id) {
    transcript_begin(transcript, "tool");
    transcript->call_id = json_is_string(call_id) ? json_incref(call_id) : json_string("");
}

void transcript_continue(struct transcript *transcript, const char *role) {
    if (!transcript->role || strcmp(transcript->role, role) != 0)
        transcript_begin(transcript, role);
}

void transcript_fini(struct transcript *transcript) {
    json_decref(transcript->calls);
    json_decref(transcript->call_id);
    buffer_fini(&transcript->reasoning);
    buffer_fini(&transcript->text);
    json_decref(transcript->messages);
}

static void add_line(struct buffer *lines, struct span text) {
    if (lines->size && text.size) buffer_push(lines, '\n');
    buffer_append(lines, text);
}

void transcript_add_text(struct transcript *transcript, struct span text) {
    add_line(&transcript->text, text);
}

void transcript_add_reasoning(struct transcript *transcript, struct span text) {
    add_line(&transcript->reasoning, text);
}

void transcript_add_call(struct transcript *transcript, json_t *id, struct span name,
                         json_t *arguments) {
    if (!transcript->calls) transcript->calls = json_array();
    json_array_append_new(transcript->calls,
                          json_pack("{s:o,s:s,s:{s:s%,s:o}}", "id",
                                    json_is_string(id) ? json_incref(id) : json_string(""), "type",
                                    "function", "function", "name", name.data, name.size,
                                    "arguments", arguments));
}

/* Parts */

static const char *const text_types[] = {"text", "input_text", "output_text", NULL};

static bool is_any(const json_t *value, const char *const *words) {
    while (*words && !field_is(value, *words)) words++;
    return *words;
}

static int leave_out(struct transcript *transcript, const json_t *type, bool is_new,
                     struct err *err) {
    if (is_new)
        return err_set(err, EINVAL, "a part of type \"%.40s\" is not supported; only text is",
                       json_string_value(type));
    const char *note = span_contains(field_span(type), "image")
                           ? "[An image was left out: this model cannot see images.]"
                           : "[An attachment was left out: this model reads only text.]";
    transcript_add_text(transcript, span_of(note));
    return 0;
}

/* Mistral nests parts of text in it. */
static void add_thinking(struct transcript *transcript, const json_t *thinking) {
    transcript_add_reasoning(transcript, field_span(thinking));
    for (size_t i = 0; i < json_array_size(thinking); i++)
        transcript_add_reasoning(transcript,
                                 field_span(field_get(json_array_get(thinking, i), "text")));
}

/* Anthropic's documents and search results may be plain text. */
static int add_document(struct transcript *transcript, const json_t *part, bool is_new,
                        struct err *err) {
    const json_t *source = field_get(part, "source"), *kind = field_get(source, "type");
    const json_t *content = field_is(kind, "text")      ? field_get(source, "data")
                            : field_is(kind, "content") ? field_get(source, "content")
                                                        : field_get(part, "content");
    if (!content) return leave_out(transcript, field_get(part, "type"), is_new, err);
    transcript_add_text(transcript, field_span(field_get(part, "title")));
    transcript_add_text(transcript, field_span(source));
    return transcript_add_content(transcript, content, is_new, err);
}

int transcript_add_part(struct transcript *transcript, const json_t *part, bool is_new,
                        struct err *err) {
    static const char *const thoughts[] = {"thinking", "reasoning", "reasoning_text", NULL};
    static const char *const documents[] = {"document", "search_result", NULL};
    const json_t *type = field_get(part, "type"), *text = field_get(part, "text");
    if (!json_is_string(type)) return err_set(err, EINVAL, "a part needs a type");
    if (is_any(type, text_types)) {
        if (!json_is_string(text)) return err_set(err, EINVAL, "text must be a string");
        transcript_add_text(transcript, field_span(text));
    } else if (field_is(type, "refusal")) {
        transcript_add_text(transcript, field_span(field_get(part, "refusal")));
    } else if (field_is(type, "tool_reference")) { /* the tool itself is among the request's */
        transcript_add_text(transcript, field_span(field_get(part, "tool_name")));
    } else if (is_any(type, thoughts)) {
        add_thinking(transcript, text ? text : field_get(part, json_string_value(type)));
    } else if (is_any(type, documents)) {
        return add_document(transcript, part, is_new, err);
    } else if (!field_is(type, "redacted_thinking")) {
        return leave_out(transcript, type, is_new, err);
    }
    return 0;
}

int transcript_add_content(struct transcript *transcript, const json_t *content, bool is_new,
                           struct err *err) {
    if (content && !json_is_string(content) && !json_is_array(content))
        return err_set(err, EINVAL, "content must be a string, a list of parts or null");
    transcript_add_text(transcript, field_span(content));
    for (size_t i = 0; i < json_array_size(content); i++)
        if (transcript_add_part(transcript, json_array_get(content, i), is_new, err) < 0)
            return err_wrap(err, "content[%zu]", i);
    return 0;
}

static bool is_from_client(const json_t *message) {
    static const char *const roles[] = {"user", "system", "developer", NULL};
    return is_any(field_get(message, "role"), roles);
}

int transcript_require_content(const json_t *message, struct err *err) {
    if (json_object_get(message, "content") || !is_from_client(message)) return 0;
    return err_set(err, EINVAL, "content is missing");
}

static bool is_well_formed(const json_t *part) {
    const json_t *type = field_get(part, "type");
    return is_any(type, text_types) ? json_is_string(field_get(part, "text"))
                                    : json_is_string(type);
}

bool transcript_is_parts(const json_t *result) {
    static const char *const payloads[] = {"text", "source", "data", "tool_name"};
    const json_t *first = json_array_get(result, 0);
    struct span type = field_span(field_get(first, "type"));
    bool is_parts = field_get(first, type.data) || span_contains(type, "image") ||
                    span_starts_with(type, span_of("input_"));
    for (size_t i = 0; i < ARRAY_SIZE(payloads); i++)
        is_parts |= field_get(first, payloads[i]) != NULL;
    for (size_t i = 0; i < json_array_size(result); i++)
        is_parts &= is_well_formed(json_array_get(result, i));
    return type.size && is_parts;
}

int transcript_add_result(struct transcript *transcript, const json_t *result, struct err *err) {
    bool is_empty = !result || (json_is_array(result) && json_array_size(result) == 0);
    if (is_empty || json_is_string(result) || transcript_is_parts(result))
        return transcript_add_content(transcript, result, false, err);
    json_t *text = json_to_text(result);
    transcript_add_text(transcript, field_span(text));
    json_decref(text);
    return 0;
}

/* A result in any of the APIs, or a message that begins with one. */
static bool is_result(const json_t *item) {
    static const char *const types[] = {"function_call_output", "custom_tool_call_output", NULL};
    const json_t *first = json_array_get(field_get(item, "content"), 0);
    return field_is(field_get(item, "role"), "tool") || is_any(field_get(item, "type"), types) ||
           field_is(field_get(first, "type"), "tool_result");
}

/* A tool's message can hold no image in OpenAI's chat API, so agents put it in one of the user's
 * after the result, with words of their own or none. */
static bool speaks_for_tool(const json_t *messages, size_t index) {
    const json_t *item = json_array_get(messages, index);
    while (!is_result(item) && is_from_client(item)) item = json_array_get(messages, --index);
    return is_result(item);
}

size_t transcript_find_new(const json_t *messages) {
    static const char *const instructions[] = {"system", "developer", NULL};
    size_t count = json_array_size(messages);
    for (size_t i = count; i-- > 0;) {
        const json_t *role = field_get(json_array_get(messages, i), "role");
        if (field_is(role, "user")) return speaks_for_tool(messages, i) ? count : i;
        if (!is_any(role, instructions) && !(i + 1 == count && field_is(role, "assistant"))) break;
    }
    return count;
}
