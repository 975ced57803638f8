#include "frontend/text/prompt/harmony.h"

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "shared/util.h"

void harmony_adapt_source(struct buffer *source) {
    static const char *const tests[] = {"\"<|channel|>analysis<|message|>\" in ",
                                        "\"<|channel|>final<|message|>\" in "};
    const struct span never = span_of("\"\" not in"); /* false of any string */
    for (size_t i = 0; i < ARRAY_SIZE(tests) && source->size; i++) {
        size_t size = strlen(tests[i]);
        for (char *test; (test = memmem(source->data, source->size, tests[i], size));) {
            memset(test, ' ', size);
            memcpy(test, never.data, never.size);
        }
    }
}

static void adapt_function(json_t *function) {
    if (!json_is_string(json_object_get(function, "description")))
        json_object_set_new(function, "description", json_string(""));
    json_t *properties = json_object_get(json_object_get(function, "parameters"), "properties");
    const char *name;
    json_t *property;
    json_object_foreach(properties, name, property) {
        const json_t *value = json_object_get(property, "default");
        bool is_joined = json_object_get(property, "enum") || json_object_get(property, "oneOf");
        if (!value || json_is_string(value) || !is_joined) continue;
        char *text = json_dumps(value, JSON_ENCODE_ANY);
        json_object_set_new(property, "default", json_string(text));
        free(text);
    }
}

void harmony_adapt_tools(json_t *variables) {
    json_t *tools = json_deep_copy(json_object_get(variables, "tools"));
    for (size_t i = 0; i < json_array_size(tools); i++)
        adapt_function(json_object_get(json_array_get(tools, i), "function"));
    json_object_set_new(variables, "tools", tools);
}

/* The first of them keeps what the message said. */
static json_t *message_for_call(json_t *message, size_t index) {
    json_t *own = index == 0 ? json_copy(message)
                             : json_pack("{sO}", "role", json_object_get(message, "role"));
    json_t *call = json_array_get(json_object_get(message, "tool_calls"), index);
    json_object_set_new(own, "tool_calls", json_pack("[O]", call));
    return own;
}

static const char *text_in(const json_t *object, const char *key) {
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

/* Results may come in any order. One whose id names no call belongs to the call in its place. */
static size_t call_of_result(const json_t *result, const json_t *places, size_t place,
                             size_t n_calls) {
    const json_t *found = json_object_get(places, text_in(result, "tool_call_id"));
    if (json_is_integer(found)) return (size_t)json_integer_value(found);
    return place < n_calls ? place : n_calls - 1;
}

/* Adds the calls of messages[index] and their results, and returns how many results there were. */
static size_t add_calls(json_t *out, const json_t *messages, size_t index) {
    json_t *message = json_array_get(messages, index);
    const json_t *calls = json_object_get(message, "tool_calls");
    json_t *groups = json_array(), *places = json_object();
    size_t n_calls = json_array_size(calls), n_results = 0;
    for (size_t i = 0; i < n_calls; i++) {
        json_array_append_new(groups, json_pack("[o]", message_for_call(message, i)));
        const char *id = text_in(json_array_get(calls, i), "id");
        bool is_repeated = json_object_get(places, id);
        json_object_set_new(places, id, is_repeated ? json_null() : json_integer((json_int_t)i));
    }
    for (;; n_results++) {
        json_t *result = json_array_get(messages, index + 1 + n_results);
        if (strcmp(text_in(result, "role"), "tool") != 0) break;
        size_t call = call_of_result(result, places, n_results, n_calls);
        json_array_append(json_array_get(groups, call), result);
    }
    for (size_t i = 0; i < n_calls; i++) json_array_extend(out, json_array_get(groups, i));
    json_decref(places);
    json_decref(groups);
    return n_results;
}

void harmony_split_calls(json_t *variables) {
    const json_t *messages = json_object_get(variables, "messages");
    json_t *out = json_array();
    for (size_t i = 0; i < json_array_size(messages); i++) {
        json_t *message = json_array_get(messages, i);
        if (json_array_size(json_object_get(message, "tool_calls")) > 1)
            i += add_calls(out, messages, i);
        else
            json_array_append(out, message);
    }
    json_object_set_new(variables, "messages", out);
}
