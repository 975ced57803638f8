#include "frontend/text/prompt/harmony.h"

#include <stdbool.h>
#include <string.h>

#include "frontend/text/json.h"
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
        json_object_set_new(property, "default", json_to_text(value));
    }
}

json_t *harmony_adapt_tools(const json_t *given) {
    json_t *tools = json_deep_copy(given);
    for (size_t i = 0; i < json_array_size(tools); i++)
        adapt_function(json_object_get(json_array_get(tools, i), "function"));
    return tools;
}
