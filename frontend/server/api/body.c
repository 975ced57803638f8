/* A request's text to JSON, within limits that bound the stack and the heap. */
#include <stdlib.h>

#include "frontend/server/api/api.h"
#include "frontend/text/field.h"
#include "frontend/text/json.h"
#include "shared/util.h"

#define refuse_body(error, ...) api_fail(error, API_BAD_REQUEST, "invalid_json", NULL, __VA_ARGS__)

/* Runs before the parser, which would allocate it all first. Bad syntax is left to the parser. */
static int check_limits(struct span text, struct api_error *error) {
    long depth = 0, n_values = 0;
    bool is_in_string = false;
    for (size_t i = 0; i < text.size; i++) {
        char byte = text.data[i];
        if (byte == '"') is_in_string = !is_in_string;
        if (is_in_string) {
            i += byte == '\\';
            continue;
        }
        bool opens = byte == '[' || byte == '{';
        depth += opens - (byte == ']' || byte == '}');
        n_values += opens || byte == ',';
        if (depth > API_MAX_DEPTH)
            return refuse_body(error, "the request is nested more than %d levels deep",
                               API_MAX_DEPTH);
        if (n_values > API_MAX_VALUES)
            return refuse_body(error, "the request holds more than %d values", API_MAX_VALUES);
    }
    return 0;
}

json_t *api_parse(struct span text, struct api_error *error) {
    struct span byte_order_mark = span_of("\xEF\xBB\xBF"); /* as in `curl -d @FILE` from Windows */
    if (span_starts_with(text, byte_order_mark))
        text = span_slice(text, byte_order_mark.size, text.size);
    if (check_limits(text, error) < 0) return NULL;

    json_error_t fault;
    json_t *body = json_read(text, 0, &fault);
    if (json_is_object(body)) return body;
    if (body)
        refuse_body(error, "the request must be a JSON object");
    else
        refuse_body(error, "the request is not valid JSON: %s, at byte %d", fault.text,
                    fault.position);
    json_decref(body);
    return NULL;
}

int api_read_model(const json_t *body, char **name, struct api_error *error) {
    const json_t *model = field_get(body, "model");
    if (!model) return 0;
    if (!field_text(model)) return api_refuse(error, "model", "model must be a string without NUL");
    free(*name);
    *name = xstrdup(field_text(model));
    return 0;
}
