#include "frontend/server/api/custom.h"

#include <errno.h>

#include "frontend/server/api/fields.h"
#include "frontend/text/grammar/lark.h"
#include "frontend/text/json.h"

#define PARAMETER "input"

enum { MAX_GRAMMARS = 64 }; /* in a request; each may grow to 64 KiB */

static const json_t *grammar_of(const json_t *tool) {
    const json_t *format = field_get(tool, "format"), *nested = field_get(format, "grammar");
    return nested ? nested : format;
}

/* Takes over `value`, which is that of the string's `keyword`. */
static json_t *schema_with(const char *keyword, json_t *value) {
    return json_pack("{s:s,s:{s:{s:s,s:o}},s:[s]}", "type", "object", "properties", PARAMETER,
                     "type", "string", keyword, value, "required", PARAMETER);
}

json_t *custom_parameters(const json_t *tool) {
    const char *syntax = field_text(field_get(grammar_of(tool), "syntax"));
    const char *grammar = field_text(field_get(grammar_of(tool), "definition"));
    return schema_with("description",
                       syntax && grammar
                           ? json_sprintf("Raw text, in this %s grammar:\n%s", syntax, grammar)
                           : json_string("Raw text."));
}

static int to_pattern(const json_t *grammar, struct buffer *pattern, struct err *err) {
    const json_t *syntax = field_get(grammar, "syntax");
    const char *definition = field_text(field_get(grammar, "definition"));
    if (!definition || (!field_is(syntax, "lark") && !field_is(syntax, "regex")))
        return err_set(err, EINVAL, "it needs a definition, and a syntax of \"lark\" or \"regex\"");
    if (field_is(syntax, "lark")) return lark_to_regex(span_of(definition), pattern, err);
    lark_whole_regex(span_of(definition), pattern);
    return 0;
}

int custom_hold(struct turn_form *form, const char *name, const json_t *tool,
                struct api_error *error) {
    const json_t *format = field_get(tool, "format");
    if (!format || field_is(field_get(format, "type"), "text")) return 0;
    if (!form->held) form->held = json_object();
    if (json_object_size(form->held) == MAX_GRAMMARS || json_object_get(form->held, name))
        return api_refuse(error, "tools",
                          "at most %d tools may have a grammar, each under a name of its own",
                          MAX_GRAMMARS);
    struct buffer pattern = {0};
    struct err err;
    int status = to_pattern(grammar_of(tool), &pattern, &err);
    if (status == 0)
        json_object_set_new(form->held, name,
                            schema_with("pattern", field_of_bytes(buffer_span(&pattern))));
    buffer_fini(&pattern);
    return status == 0 ? 0 : api_refuse(error, "tools", "the grammar of %.64s: %s", name, err.text);
}

json_t *custom_arguments(const json_t *call) {
    json_t *object = json_pack("{s:O*}", PARAMETER, field_get(call, "input"));
    json_t *arguments = json_to_text(object);
    json_decref(object);
    return arguments;
}

json_t *custom_input(struct span arguments) {
    json_t *object = json_read(arguments, 0, NULL), *input = field_get(object, PARAMETER);
    json_t *text = json_is_string(input) ? json_incref(input) : field_of_bytes(arguments);
    json_decref(object);
    return text;
}
