#include "frontend/text/reply/form.h"

#include <errno.h>
#include <stdlib.h>

#include "frontend/text/json.h"
#include "frontend/text/reply/constraint.h"
#include "frontend/text/reply/markup.h"
#include "shared/util.h"

struct reply_form {
    struct reply_spec spec;
    struct markup markup;
    struct grammar *grammar;
    struct buffer strict_tools;
};

static int constrain(struct reply_form *form, enum reply_fault *fault, struct err *err) {
    const struct reply_spec *spec = &form->spec;
    *fault = spec->must_call ? REPLY_FAULT_TOOLS : REPLY_FAULT_SCHEMA;
    if (spec->must_call && json_object_size(form->markup.functions) == 0)
        return err_set(err, EINVAL, "a call is required, but of no tool that is offered");
    if (spec->start.opening == REPLY_CONTINUES && (spec->must_call || spec->schema))
        return err_set(err, EINVAL,
                       "an answer that the request has begun cannot be held to %s; leave the last "
                       "assistant message out",
                       spec->must_call ? "a call" : "a schema");
    if (!constraint_is_needed(spec, &form->markup)) return 0;
    struct graph graph;
    graph_init(&graph);
    if (constraint_build(&graph, &form->strict_tools, spec, &form->markup, fault, err) == 0)
        form->grammar = grammar_new(&graph, &form->markup.markers);
    else
        graph_fini(&graph);
    return form->grammar ? 0 : -1;
}

struct reply_form *reply_form_new(const struct reply_spec *spec, enum reply_fault *fault,
                                  struct err *err) {
    struct reply_form *form = xcalloc(1, sizeof *form);
    form->spec = *spec;
    json_incref(spec->tools);
    json_incref(spec->allowed);
    json_incref(spec->schema);
    markup_init(&form->markup, spec->start.style ? spec->start.style : &STYLE_GENERIC,
                spec->tokenizer, spec->tools, spec->allowed);
    if (constrain(form, fault ? fault : &(enum reply_fault){0}, err) == 0) return form;
    reply_form_free(form);
    return NULL;
}

void reply_form_free(struct reply_form *form) {
    if (!form) return;
    grammar_free(form->grammar);
    buffer_fini(&form->strict_tools);
    markup_fini(&form->markup);
    json_decref(form->spec.tools);
    json_decref(form->spec.allowed);
    json_decref(form->spec.schema);
    free(form);
}

const struct grammar *reply_form_grammar(const struct reply_form *form) {
    return form->grammar;
}

const struct reply_spec *reply_form_spec(const struct reply_form *form) {
    return &form->spec;
}

const struct markup *reply_form_markup(const struct reply_form *form) {
    return &form->markup;
}

bool reply_form_accepts(const struct reply_form *form, const json_t *function,
                        struct span arguments) {
    for (size_t i = 0; i < LIST_COUNT(&form->strict_tools, struct strict_tool); i++) {
        const struct strict_tool *tool = &LIST_ITEMS(&form->strict_tools, struct strict_tool)[i];
        if (tool->function != function) continue;
        struct arena arena = {0};
        json_t *value = json_read(arguments, 0, NULL);
        bool fits = value && rule_accepts(tool->rule, value, &arena);
        json_decref(value);
        arena_fini(&arena);
        return fits;
    }
    return true;
}
