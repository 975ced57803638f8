#include "frontend/text/reply/calls.h"

#include <stdlib.h>

#include "shared/util.h"

/* Integers as reals, because Jansson refuses one that is too large, and we only check the form. */
enum { LOAD_FLAGS = JSON_DECODE_ANY | JSON_DECODE_INT_AS_REAL | JSON_ALLOW_NUL };
enum { MAX_SCHEMAS_READ = 256 }; /* for the type of one parameter; $ref may go round in circles */

#define TYPE_BIT(json_type) (1u << (json_type))

static struct span after(struct span text, size_t n_bytes) {
    return span_slice(text, n_bytes, text.size);
}

static struct span skip_space(struct span text) {
    while (text.size && call_is_space(text.data[0])) text = after(text, 1);
    return text;
}

struct span call_trim(struct span text) {
    while (text.size && call_is_space(text.data[text.size - 1])) text.size--;
    return skip_space(text);
}

/* Moves past white space and `word`, if that is what comes. */
static bool take(struct span *text, const char *word) {
    struct span rest = skip_space(*text);
    if (!span_starts_with(rest, span_of(word))) return false;
    *text = after(rest, strlen(word));
    return true;
}

static bool take_until(struct span *text, const char *end, struct span *taken) {
    const char *found = memmem(text->data, text->size, end, strlen(end));
    if (!found) return false;
    *taken = span_slice(*text, 0, found - text->data);
    *text = after(*text, taken->size + strlen(end));
    return true;
}

static struct span span_of_json(const json_t *string) {
    if (!json_is_string(string)) return span_of("");
    return (struct span){json_string_value(string), json_string_length(string)};
}

json_t *call_find_function(json_t *tools, struct span name) {
    for (size_t i = 0; i < json_array_size(tools) && name.size; i++) {
        json_t *function = json_object_get(json_array_get(tools, i), "function");
        if (span_equals(span_of_json(json_object_get(function, "name")), name)) return function;
    }
    return NULL;
}

/* One bit of TYPE_BIT, or 0 if the text is not JSON. */
static unsigned type_of_text(struct span text) {
    json_t *value = json_loadb(text.data, text.size, LOAD_FLAGS, NULL);
    unsigned type = value ? TYPE_BIT(json_typeof(value)) : 0;
    json_decref(value);
    return type;
}

/* Takes one value, or one key, from the inside of an object that is known to be valid. */
static struct span take_json(struct span *text) {
    size_t size = 0;
    int depth = 0;
    for (bool quoted = false; size < text->size; size++) {
        char byte = text->data[size];
        if (byte == '"') quoted = !quoted;
        if (byte == '\\') size++;
        if (quoted) continue;
        if (depth == 0 && (byte == ',' || byte == ':' || byte == '}')) break;
        depth += (byte == '{' || byte == '[') - (byte == '}' || byte == ']');
    }
    struct span taken = call_trim(span_slice(*text, 0, size));
    *text = after(*text, size + 1);
    return taken;
}

/* Some models write the object inside a string, as OpenAI's API does. */
bool call_read_arguments(struct span text, struct buffer *arguments) {
    json_t *value = json_loadb(text.data, text.size, LOAD_FLAGS, NULL);
    if (json_is_string(value)) text = span_of_json(value);
    bool valid = type_of_text(text) == TYPE_BIT(JSON_OBJECT);
    buffer_append(arguments, text);
    json_decref(value);
    return valid;
}

const char *call_read_json(struct span text, json_t *tools, struct buffer *arguments) {
    json_t *call = json_loadb(text.data, text.size, LOAD_FLAGS, NULL);
    json_t *function = call_find_function(tools, span_of_json(json_object_get(call, "name")));
    json_decref(call);
    if (!function) return NULL;

    struct span given = span_of("{}");
    int n_given = 0;
    bool has_more = false;
    text = call_trim(text);
    for (text = after(text, 1); text.size;) {
        struct span key = take_json(&text), value = take_json(&text);
        if (span_equals(key, span_of("\"arguments\"")) ||
            span_equals(key, span_of("\"parameters\""))) {
            given = value;
            n_given++;
        } else if (!span_equals(key, span_of("\"name\"")) &&
                   !span_equals(key, span_of("\"type\""))) {
            has_more = true;
        }
    }
    /* Arguments that are given twice, or perhaps loose beside the name, would be lost. */
    if (n_given > 1 || (n_given == 0 && has_more) || !call_read_arguments(given, arguments))
        return NULL;
    return json_string_value(json_object_get(function, "name"));
}

static unsigned types_named(const json_t *name) {
    static const struct {
        const char *name;
        unsigned types;
    } known[] = {
        {"string", TYPE_BIT(JSON_STRING)}, {"integer", TYPE_BIT(JSON_REAL)},
        {"number", TYPE_BIT(JSON_REAL)},   {"boolean", TYPE_BIT(JSON_TRUE) | TYPE_BIT(JSON_FALSE)},
        {"null", TYPE_BIT(JSON_NULL)},     {"array", TYPE_BIT(JSON_ARRAY)},
        {"object", TYPE_BIT(JSON_OBJECT)},
    };
    for (size_t i = 0; i < ARRAY_SIZE(known); i++)
        if (span_equals(span_of_json(name), span_of(known[i].name))) return known[i].types;
    return 0;
}

static unsigned type_of_value(const json_t *value) {
    return !value ? 0 : TYPE_BIT(json_is_number(value) ? JSON_REAL : json_typeof(value));
}

static const json_t *follow_reference(const json_t *root, struct span reference) {
    if (!take(&reference, "#/")) return NULL;
    for (struct span part; take_until(&reference, "/", &part);)
        root = json_object_getn(root, part.data, part.size);
    return json_object_getn(root, reference.data, reference.size);
}

/* The types that a schema speaks of, or 0 if it speaks of none. */
static unsigned types_in(const json_t *schema, const json_t *root, int *n_read) {
    static const char *const choices[] = {"anyOf", "oneOf", "allOf"};
    if (!schema || ++*n_read > MAX_SCHEMAS_READ) return 0;
    const json_t *type = json_object_get(schema, "type"), *values = json_object_get(schema, "enum");
    unsigned types = types_named(type) | type_of_value(json_object_get(schema, "const"));
    for (size_t i = 0; i < json_array_size(type); i++)
        types |= types_named(json_array_get(type, i));
    for (size_t i = 0; i < json_array_size(values); i++)
        types |= type_of_value(json_array_get(values, i));
    for (size_t i = 0; i < ARRAY_SIZE(choices); i++) {
        const json_t *branches = json_object_get(schema, choices[i]);
        for (size_t j = 0; j < json_array_size(branches); j++)
            types |= types_in(json_array_get(branches, j), root, n_read);
    }
    struct span reference = span_of_json(json_object_get(schema, "$ref"));
    return types | types_in(follow_reference(root, reference), root, n_read);
}

static bool append_string(struct span text, struct buffer *out) {
    json_t *string = json_stringn(text.data, text.size);
    char *quoted = json_dumps(string, JSON_ENCODE_ANY);
    bool valid = quoted != NULL;
    if (valid) buffer_append(out, span_of(quoted));
    free(quoted);
    json_decref(string);
    return valid;
}

/* Templates write strings bare, and other scalars as Python prints them. A value is a string unless
 * it reads as another type that the parameter may have. */
static bool append_value(struct span text, unsigned types, struct buffer *out) {
    static const char *const words[][2] = {{"True", "true"}, {"False", "false"}, {"None", "null"}};
    struct span json = call_trim(text);
    for (size_t i = 0; i < ARRAY_SIZE(words); i++)
        if (span_equals(json, span_of(words[i][0]))) json = span_of(words[i][1]);
    if (!(types & TYPE_BIT(JSON_STRING))) types = ~0u;
    if (!(type_of_text(json) & types & ~TYPE_BIT(JSON_STRING))) return append_string(text, out);
    buffer_append(out, json);
    return true;
}

/* A value ends at the first </parameter> that another parameter or the function's end follows. */
static bool take_value(struct span *text, struct span *value) {
    const char *start = text->data;
    for (struct span part; take_until(text, "</parameter>", &part);) {
        struct span next = *text;
        if (!take(&next, "<parameter=") && !take(&next, "</function>")) continue;
        *value = (struct span){start, part.data + part.size - start};
        if (value->size && value->data[0] == '\n') *value = after(*value, 1);
        if (value->size && value->data[value->size - 1] == '\n') value->size--;
        return true;
    }
    return false;
}

const char *call_read_xml(struct span text, json_t *tools, struct buffer *arguments) {
    struct span name, key, value;
    if (!take(&text, "<function=") || !take_until(&text, ">", &name)) return NULL;
    json_t *function = call_find_function(tools, name);
    if (!function) return NULL;
    const json_t *root = json_object_get(function, "parameters");

    buffer_push(arguments, '{');
    for (const char *comma = ""; take(&text, "<parameter="); comma = ", ") {
        if (!take_until(&text, ">", &key) || !take_value(&text, &value)) return NULL;
        const json_t *schema =
            json_object_getn(json_object_get(root, "properties"), key.data, key.size);
        buffer_append(arguments, span_of(comma));
        if (!append_string(key, arguments)) return NULL;
        buffer_append(arguments, span_of(": "));
        if (!append_value(value, types_in(schema, root, &(int){0}), arguments)) return NULL;
    }
    buffer_push(arguments, '}');
    if (!take(&text, "</function>") || skip_space(text).size) return NULL;
    return json_string_value(json_object_get(function, "name"));
}
