#include "frontend/engine/turn/form.h"

#include <errno.h>

static json_t *list_keys(json_t *object) {
    json_t *keys = object ? json_array() : NULL, *unused;
    const char *key;
    json_object_foreach(object, key, unused) json_array_append_new(keys, json_string(key));
    return keys;
}

static json_t *hold_tools(json_t *tools, const json_t *held) {
    json_t *copy = held ? json_copy(tools) : json_incref(tools);
    for (size_t i = 0; held && i < json_array_size(copy); i++) {
        const json_t *function = json_object_get(json_array_get(copy, i), "function");
        const char *name = json_string_value(json_object_get(function, "name"));
        json_t *schema = name ? json_object_get(held, name) : NULL;
        if (schema)
            json_array_set_new(copy, i,
                               json_pack("{s:{s:s,s:O,s:b}}", "function", "name", name,
                                         "parameters", schema, "strict", true));
    }
    return copy;
}

int turn_form_compile(struct turn_form *form, const struct model *model,
                      const struct turn_prompt *prompt, struct err *err) {
    form->are_tools_at_fault = form->must_call;
    if (prompt->is_continued && (form->must_call || form->is_json))
        return err_set(err, ENOTSUP,
                       "an answer that has been begun cannot be held to a format or to a call");
    struct reply_spec spec = {
        .tokenizer = model->tokenizer,
        .start = prompt->start,
        .tools = hold_tools(prompt->tools, form->held),
        .allowed = list_keys(form->callable),
        .must_call = form->must_call,
        .one_call = form->allows_one_call,
        .schema = form->is_json && !form->schema ? json_pack("{s:s}", "type", "object")
                                                 : json_incref(form->schema),
    };
    enum reply_fault fault;
    form->compiled = reply_form_new(&spec, &fault, err);
    json_decref(spec.schema);
    json_decref(spec.allowed);
    json_decref(spec.tools);
    if (!form->compiled) {
        form->are_tools_at_fault = fault == REPLY_FAULT_TOOLS;
        return -1;
    }
    if (model->generator && reply_form_grammar(form->compiled))
        generator_prepare_for_grammars(model->generator);
    return 0;
}

void turn_form_shed(struct turn_form *form) {
    reply_form_free(form->compiled);
    form->compiled = NULL;
}

void turn_form_fini(struct turn_form *form) {
    turn_form_shed(form);
    json_decref(form->callable);
    json_decref(form->held);
    json_decref(form->schema);
}
