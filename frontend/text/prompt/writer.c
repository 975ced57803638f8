#include "frontend/text/prompt/writer.h"

#include <stdio.h>

#include "frontend/text/field.h"
#include "frontend/text/json.h"

struct call_writer {
    const struct messages *messages;
    const struct style *style;
    json_t *message;
    size_t n_calls; /* in the conversation so far */
};

static void put_tag(const struct call_writer *w, enum tag tag) {
    content_add_tag(w->messages, w->message, style_tag(w->style, tag));
}

static void put_text(const struct call_writer *w, const char *text) {
    content_add_text(w->messages, w->message, span_of(text));
}

static void put_json(const struct call_writer *w, const json_t *value) {
    struct span digits = field_span(value), mark = JSON_DIGITS_MARK;
    json_t *text = json_to_text(value);
    put_text(w, span_starts_with(digits, mark) ? digits.data + mark.size : field_span(text).data);
    json_decref(text);
}

static void put_parameters(const struct call_writer *w, json_t *arguments) {
    const char *key, *padding = w->style->pads_values ? "\n" : "";
    json_t *value;
    json_object_foreach(arguments, key, value) {
        bool is_string =
            json_is_string(value) && !span_starts_with(field_span(value), JSON_DIGITS_MARK);
        put_tag(w, TAG_KEY_OPEN);
        put_text(w, key);
        put_tag(w, is_string && w->style->tags[TAG_STRING_KEY_CLOSE] ? TAG_STRING_KEY_CLOSE
                                                                     : TAG_KEY_CLOSE);
        put_text(w, padding);
        if (is_string)
            content_add(w->messages, w->message, value);
        else
            put_json(w, value);
        put_text(w, padding);
        put_tag(w, TAG_VALUE_CLOSE);
    }
}

static void put_call(struct call_writer *w, const json_t *function) {
    json_t *name = json_object_get(function, "name");
    json_t *text = json_object_get(function, MESSAGES_ARGUMENTS_TEXT);
    if (w->style->arguments_key) {
        put_text(w, "{\"name\": ");
        put_json(w, name);
        put_text(w, ", \"");
        put_text(w, w->style->arguments_key);
        put_text(w, "\": ");
        content_add(w->messages, w->message, text);
        put_text(w, "}");
        return;
    }
    put_tag(w, TAG_CALL_OPEN);
    put_tag(w, TAG_NAME_PREFIX);
    content_add(w->messages, w->message, name);
    if (w->style->ids == IDS_NUMBERED) {
        char number[24];
        snprintf(number, sizeof number, "%zu", w->n_calls++);
        put_tag(w, TAG_ID_OPEN);
        put_text(w, number);
    }
    put_tag(w, TAG_NAME_CLOSE);
    if (w->style->syntax == SYNTAX_TAGS)
        put_parameters(w, json_object_get(function, "arguments"));
    else
        content_add(w->messages, w->message, text);
    put_tag(w, TAG_CALL_CLOSE);
}

static void put_calls(struct call_writer *w, const json_t *calls) {
    bool has_one_section = w->style->tags[TAG_BETWEEN_CALLS];
    size_t count = json_array_size(calls);
    for (size_t i = 0; i < count; i++) {
        if (i > 0 && has_one_section) {
            put_tag(w, TAG_BETWEEN_CALLS);
        } else {
            if (!has_one_section && !content_is_empty(w->message)) put_text(w, "\n");
            put_tag(w, TAG_CALLS_OPEN);
            if (w->style->is_list) put_text(w, "[");
        }
        put_call(w, call_function(json_array_get(calls, i)));
        if (i + 1 < count && has_one_section) continue;
        if (w->style->is_list) put_text(w, "]");
        put_tag(w, TAG_CALLS_CLOSE);
    }
}

void writer_add_calls(struct messages *messages, const struct style *style) {
    struct call_writer w = {.messages = messages, .style = style};
    for (size_t i = 0; (w.message = json_array_get(messages->list, i)); i++) {
        put_calls(&w, message_calls(w.message));
        json_object_del(w.message, "tool_calls");
    }
}

void writer_add_tools(struct messages *messages, const struct style *style, const json_t *tools) {
    if (!message_is_system(json_array_get(messages->list, 0)))
        json_array_insert_new(messages->list, 0, message_new(messages, ROLE_SYSTEM));
    struct call_writer w = {messages, style, json_array_get(messages->list, 0), 0};
    content_add_break(messages, w.message);
    put_text(&w, "You can call these functions:\n");
    for (size_t i = 0; i < json_array_size(tools); i++) {
        put_text(&w, "\n");
        put_json(&w, call_function(json_array_get(tools, i)));
    }
    put_text(&w, "\n\nTo call one, answer in this form, and then wait for its result:\n");
    json_t *example = json_pack("[{ss s{ss} ss}]", "name", "NAME", "arguments", "PARAMETER",
                                "VALUE", MESSAGES_ARGUMENTS_TEXT, "{\"PARAMETER\": \"VALUE\"}");
    put_calls(&w, example);
    json_decref(example);
    put_text(&w, "\n\nIf you need no function, or have the results that you need, just answer.");
}
