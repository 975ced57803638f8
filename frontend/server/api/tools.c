#include "frontend/server/api/tools.h"

#include <stdlib.h>

#include "frontend/server/api/fields.h"

const char *tools_name_of(const json_t *tool) {
    const char *name = field_text(field_get(field_get(tool, "function"), "name"));
    return name && *name && field_is(field_get(tool, "type"), "function") ? name : NULL;
}

int tools_add(json_t *tools, size_t index, json_t *name, json_t *description, json_t *parameters,
              bool is_strict, struct api_error *error) {
    if (!field_text(name) || json_string_length(name) == 0)
        return api_refuse(error, "tools", "tools[%zu] needs a name", index);
    if (description && !json_is_string(description))
        return api_refuse(error, "tools", "the description of tools[%zu] must be a string", index);
    if (parameters && !json_is_object(parameters))
        return api_refuse(error, "tools", "the schema of tools[%zu] must be an object", index);
    /* Templates read both without asking whether they are there. */
    json_t *function =
        json_pack("{s:O,s:o,s:o}", "name", name, "description",
                  description ? json_incref(description) : json_string(""), "parameters",
                  parameters ? json_incref(parameters)
                             : json_pack("{s:s,s:{}}", "type", "object", "properties"));
    if (is_strict) json_object_set_new(function, "strict", json_true());
    json_array_append_new(tools, json_pack("{s:s,s:o}", "type", "function", "function", function));
    return 0;
}

int tools_allow(struct turn_form *form, const char *name, struct api_error *error) {
    if (!name)
        return api_refuse(error, "tool_choice",
                          "tool_choice must be \"auto\", \"none\" or \"required\", or name tools "
                          "that are functions");
    if (!form->callable) form->callable = json_object();
    json_object_set_new(form->callable, name, json_true());
    return 0;
}

int tools_check_choice(const struct turn_form *form, const json_t *tools, struct api_error *error) {
    if (form->must_call && json_array_size(tools) == 0)
        return api_refuse(error, "tool_choice", "tool_choice asks for a call, but of no tools");
    json_t *missing = json_copy(form->callable);
    for (size_t i = 0; missing && i < json_array_size(tools); i++)
        json_object_del(missing, tools_name_of(json_array_get(tools, i)));
    const char *name = json_object_iter_key(json_object_iter(missing));
    int status = name
                     ? api_refuse(error, "tool_choice",
                                  "tool_choice names \"%.64s\", which is not among the tools", name)
                     : 0;
    json_decref(missing);
    return status;
}

static int allow_named(struct turn_form *form, char *name, struct api_error *error) {
    int status = tools_allow(form, name, error);
    free(name);
    return status;
}

static int read_allowed(struct turn_form *form, const json_t *choice,
                        char *(*name_of)(const json_t *pointer), struct api_error *error) {
    const json_t *nested = field_get(choice, "allowed_tools"), *set = nested ? nested : choice;
    const json_t *mode = field_get(set, "mode"), *list = field_get(set, "tools");
    form->must_call = field_is(mode, "required");
    if (!json_is_array(list) || (mode && !form->must_call && !field_is(mode, "auto")))
        return api_refuse(error, "tool_choice",
                          "allowed_tools needs a list of tools, and a mode of \"auto\" or "
                          "\"required\"");
    form->callable = json_object();
    for (size_t i = 0; i < json_array_size(list); i++) {
        char *name = name_of(json_array_get(list, i)); /* or it is one that was left out */
        if (name && allow_named(form, name, error) < 0) return -1;
    }
    return 0;
}

int tools_read_choice(struct turn_form *form, const json_t *body, const json_t *tools,
                      char *(*name_of)(const json_t *pointer), struct api_error *error) {
    bool allows_many = true;
    if (field_bool(body, "parallel_tool_calls", &allows_many, error) < 0) return -1;
    form->allows_one_call = !allows_many;
    const json_t *choice = field_get(body, "tool_choice");
    if (!choice || field_is(choice, "auto") || field_is(choice, "none")) return 0;
    form->must_call = true;
    if (field_is(field_get(choice, "type"), "allowed_tools")) {
        if (read_allowed(form, choice, name_of, error) < 0) return -1;
    } else if (!field_is(choice, "required")) {
        if (allow_named(form, name_of(choice), error) < 0) return -1;
        form->allows_one_call = true;
    }
    return tools_check_choice(form, tools, error);
}
