#include "frontend/server/api/form.h"

#include "frontend/server/api/fields.h"

static const char *function_name(const json_t *tool) {
    const char *name = field_text(field_get(field_get(tool, "function"), "name"));
    return name && *name && field_is(field_get(tool, "type"), "function") ? name : NULL;
}

static bool offers(const json_t *tools, const char *name) {
    for (size_t i = 0; i < json_array_size(tools); i++)
        if (strcmp(function_name(json_array_get(tools, i)), name) == 0) return true;
    return false;
}

static int check_tool(const json_t *tool, size_t index, struct openai_error *error) {
    if (!function_name(tool))
        return openai_refuse(
            error, "tools",
            "tools[%zu] must be {\"type\": \"function\", \"function\": {\"name\": ...}}", index);
    const json_t *parameters = field_get(field_get(tool, "function"), "parameters");
    if (parameters && !json_is_object(parameters))
        return openai_refuse(error, "tools", "tools[%zu].function.parameters must be an object",
                             index);
    return 0;
}

static int check_tool_choice(const json_t *choice, const json_t *tools,
                             struct openai_error *error) {
    if (!choice || field_is(choice, "auto") || field_is(choice, "none")) return 0;
    const char *name = function_name(choice);
    if (!name && !field_is(choice, "required"))
        return openai_refuse(error, "tool_choice",
                             "tool_choice must be \"auto\", \"none\", \"required\" or "
                             "{\"type\": \"function\", \"function\": {\"name\": ...}}");
    if (json_array_size(tools) == 0)
        return openai_refuse(error, "tool_choice", "tool_choice asks for a call, but of no tools");
    if (name && !offers(tools, name))
        return openai_refuse(error, "tool_choice",
                             "tool_choice names \"%.64s\", which is not among the tools", name);
    return 0;
}

int form_check_tools(const json_t *body, struct openai_error *error) {
    const json_t *tools = field_get(body, "tools");
    if (tools && !json_is_array(tools))
        return openai_refuse(error, "tools", "tools must be a list");
    for (size_t i = 0; i < json_array_size(tools); i++)
        if (check_tool(json_array_get(tools, i), i, error) < 0) return -1;
    return check_tool_choice(field_get(body, "tool_choice"), tools, error);
}

static int read_response_format(struct reply_spec *spec, const json_t *body,
                                struct openai_error *error) {
    static const char param[] = "response_format";
    const json_t *format = field_get(body, param), *type = field_get(format, "type");
    if (!format || field_is(type, "text")) return 0;

    if (field_is(type, "json_schema")) {
        spec->schema = json_incref(field_get(field_get(format, "json_schema"), "schema"));
        if (!spec->schema)
            return openai_refuse(error, param, "response_format.json_schema.schema is missing");
    } else if (field_is(type, "json_object")) {
        json_t *schema = field_get(format, "schema"); /* where llama.cpp's clients put one */
        bool is_empty = !schema || (json_is_object(schema) && json_object_size(schema) == 0);
        spec->schema = is_empty ? json_pack("{ss}", "type", "object") : json_incref(schema);
    } else {
        return openai_refuse(
            error, param,
            "response_format.type must be \"text\", \"json_object\" or \"json_schema\"");
    }
    return 0;
}

int form_read(struct form *form, const struct tokenizer *tokenizer, struct reply_start start,
              const json_t *body, struct openai_error *error) {
    json_t *tools = field_get(body, "tools"), *choice = field_get(body, "tool_choice");
    struct reply_spec spec = {.tokenizer = tokenizer, .start = start};
    bool allows_many_calls = true;
    if (field_bool(body, "parallel_tool_calls", &allows_many_calls, error) < 0 ||
        read_response_format(&spec, body, error) < 0)
        return -1;
    if (json_array_size(tools) > 0 && !field_is(choice, "none")) {
        spec.tools = tools;
        spec.must_call = choice && !field_is(choice, "auto");
        if (function_name(choice)) spec.allowed = json_pack("[s]", function_name(choice));
        spec.one_call = !allows_many_calls || spec.allowed;
    }
    enum reply_fault fault;
    form->reply = reply_form_new(&spec, &fault, &error->err);
    json_decref(spec.allowed);
    json_decref(spec.schema);
    if (form->reply) return 0;
    const char *param = fault == REPLY_FAULT_TOOLS ? "tools" : "response_format";
    err_prefix(&error->err, "%s", param);
    return openai_error_mark(error, OPENAI_BAD_REQUEST, "invalid_json_schema", param);
}

void form_fini(struct form *form) {
    reply_form_free(form->reply);
}
