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

static int read_response_format(struct form *form, const json_t *body, struct openai_error *error) {
    static const char param[] = "response_format";
    const json_t *format = field_get(body, param), *type = field_get(format, "type");
    if (!format || field_is(type, "text")) return 0;

    struct grammar_spec spec = {.reasoning = form->reply.reasoning};
    if (field_is(type, "json_schema")) {
        spec.schema = field_get(field_get(format, "json_schema"), "schema");
        if (!spec.schema)
            return openai_refuse(error, param, "response_format.json_schema.schema is missing");
    } else if (field_is(type, "json_object")) {
        json_t *schema = field_get(format, "schema"); /* where llama.cpp's clients put one */
        bool is_empty = json_is_object(schema) && json_object_size(schema) == 0;
        spec.schema = is_empty ? NULL : schema;
    } else {
        return openai_refuse(
            error, param,
            "response_format.type must be \"text\", \"json_object\" or \"json_schema\"");
    }
    form->grammar = grammar_new(&spec, &error->err);
    if (form->grammar) return 0;
    err_prefix(&error->err, "%s", param);
    return openai_error_mark(error, OPENAI_BAD_REQUEST, "invalid_json_schema", param);
}

/* A call that is forced leaves no content for a response_format to apply to. */
static int force_call(struct form *form, const char *name, struct openai_error *error) {
    grammar_free(form->grammar);
    form->grammar = reply_call_grammar(&form->reply, name, &error->err);
    if (form->grammar) return 0;
    err_prefix(&error->err, "tools");
    return openai_error_mark(error, OPENAI_BAD_REQUEST, "invalid_json_schema", "tools");
}

int form_read_chat(struct form *form, const struct template *template, struct span prompt,
                   const json_t *body, struct openai_error *error) {
    json_t *tools = field_get(body, "tools"), *choice = field_get(body, "tool_choice");
    bool has_tools = json_array_size(tools) > 0 && !field_is(choice, "none");
    struct span source = template_source(template, has_tools);
    form->reply.reasoning = reply_reasoning_of(source, prompt);
    form->allows_many_calls = true;
    if (field_bool(body, "parallel_tool_calls", &form->allows_many_calls, error) < 0 ||
        read_response_format(form, body, error) < 0)
        return -1;
    if (!has_tools) return 0;

    form->reply.tools = json_incref(tools);
    form->reply.style = reply_style_of(source);
    if (form->reply.style == REPLY_STYLE_NONE)
        return openai_unsupported(error, "tools",
                                  "the chat template has no tool calls in a style that ntx reads; "
                                  "give --template FILE with one that has");
    if (choice && !field_is(choice, "auto")) return force_call(form, function_name(choice), error);
    if (form->grammar)
        return openai_unsupported(error, "response_format",
                                  "response_format would rule out every tool call; set tool_choice "
                                  "to \"none\" or \"required\"");
    return 0;
}

int form_read_text(struct form *form, const json_t *body, struct openai_error *error) {
    return read_response_format(form, body, error);
}

void form_fini(struct form *form) {
    grammar_free(form->grammar);
    json_decref(form->reply.tools);
}
