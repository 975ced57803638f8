#include "frontend/server/api/custom.h"

#include <stdlib.h>

#include "frontend/server/api/fields.h"
#include "frontend/text/json.h"

#define PARAMETER "input"

/* Its grammar is shown to the model, and not enforced. */
json_t *custom_parameters(const json_t *tool) {
    const json_t *format = field_get(tool, "format");
    if (field_get(format, "grammar")) format = field_get(format, "grammar");
    const char *syntax = field_text(field_get(format, "syntax"));
    const char *grammar = field_text(field_get(format, "definition"));
    json_t *description = syntax && grammar
                              ? json_sprintf("Raw text, in this %s grammar:\n%s", syntax, grammar)
                              : json_string("Raw text.");
    return json_pack("{s:s,s:{s:{s:s,s:o}},s:[s]}", "type", "object", "properties", PARAMETER,
                     "type", "string", "description", description, "required", PARAMETER);
}

json_t *custom_arguments(const json_t *call) {
    json_t *object = json_pack("{s:O*}", PARAMETER, field_get(call, "input"));
    char *text = json_dumps(object, 0);
    json_t *arguments = json_string(text ? text : "{}");
    free(text);
    json_decref(object);
    return arguments;
}

json_t *custom_input(struct span arguments) {
    json_t *object = json_read(arguments, 0, NULL), *input = field_get(object, PARAMETER);
    json_t *text = json_is_string(input) ? json_incref(input) : field_of_bytes(arguments);
    json_decref(object);
    return text;
}
