/* What a template tells about answers, and the grammar of a forced call. */
#include <errno.h>

#include "frontend/text/reply/calls.h"
#include "frontend/text/reply/reply.h"
#include "shared/util.h"

static bool ends_with(struct span text, const char *word) {
    size_t size = strlen(word);
    return text.size >= size && memcmp(text.data + text.size - size, word, size) == 0;
}

enum reply_style reply_style_of(struct span template_source) {
    if (marker_is_in_template(template_source)) return REPLY_STYLE_HARMONY;
    if (span_contains(template_source, CALL_OPEN)) {
        if (span_contains(template_source, "<function=")) return REPLY_STYLE_XML;
        /* GLM has the same tags around a format of its own. */
        return span_contains(template_source, "<arg_key>") ? REPLY_STYLE_NONE : REPLY_STYLE_HERMES;
    }
    bool llama = span_contains(template_source, "<|start_header_id|>") &&
                 span_contains(template_source, "\"parameters\"");
    return llama ? REPLY_STYLE_LLAMA3 : REPLY_STYLE_NONE;
}

enum grammar_reasoning reply_reasoning_of(struct span template_source, struct span prompt) {
    if (marker_is_in_template(template_source)) return GRAMMAR_REASONING_CHANNELS;
    prompt = call_trim(prompt);
    if (ends_with(prompt, GRAMMAR_THINK_OPEN)) return GRAMMAR_REASONING_OPEN;
    if (ends_with(prompt, GRAMMAR_THINK_CLOSE) ||
        !span_contains(template_source, GRAMMAR_THINK_CLOSE))
        return GRAMMAR_REASONING_NONE;
    return GRAMMAR_REASONING_OPTIONAL;
}

/* The "$id" makes "#/$defs/..." mean the same inside the call's schema as it did alone. A function
 * without parameters takes none. */
static json_t *arguments_schema(json_t *function) {
    json_t *parameters = json_object_get(function, "parameters");
    json_t *own =
        json_is_object(parameters) ? json_copy(parameters) : json_pack("{s{}}", "properties");
    json_object_set_new(own, "$id", json_string("arguments"));
    return json_pack("{ss s[o]}", "type", "object", "allOf", own);
}

static json_t *call_schema(const char *name, const char *arguments_key, json_t *arguments) {
    return json_pack("{ss s{s{ss} sO} s[ss]}", "type", "object", "properties", "name", "const",
                     name, arguments_key, arguments, "required", "name", arguments_key);
}

/* The XML style is forced as JSON between its tags too: bare values cannot be held to a schema. */
static struct grammar *grammar_of_calls(const struct reply_options *options, json_t *functions,
                                        struct err *err) {
    struct grammar_spec spec = {.reasoning = options->reasoning, .functions = functions};
    if (options->style == REPLY_STYLE_HARMONY) return grammar_new(&spec, err);

    bool bare = options->style == REPLY_STYLE_LLAMA3;
    json_t *calls = json_array(), *arguments;
    const char *name;
    json_object_foreach(functions, name, arguments) {
        json_array_append_new(calls,
                              call_schema(name, bare ? "parameters" : "arguments", arguments));
    }
    spec = (struct grammar_spec){.schema = json_pack("{so}", "anyOf", calls),
                                 .prefix = bare ? "" : CALL_OPEN "\n",
                                 .suffix = bare ? "" : "\n" CALL_CLOSE,
                                 .reasoning = options->reasoning};
    struct grammar *grammar = grammar_new(&spec, err);
    json_decref(spec.schema);
    return grammar;
}

struct grammar *reply_call_grammar(const struct reply_options *options, const char *name,
                                   struct err *err) {
    if (options->style == REPLY_STYLE_NONE) {
        err_format(err, EINVAL, "the chat template has no known style of tool calls");
        return NULL;
    }
    json_t *functions = json_object();
    for (size_t i = 0; i < json_array_size(options->tools); i++) {
        json_t *function = json_object_get(json_array_get(options->tools, i), "function");
        const char *own_name = json_string_value(json_object_get(function, "name"));
        if (own_name && (!name || strcmp(own_name, name) == 0))
            json_object_set_new(functions, own_name, arguments_schema(function));
    }
    struct grammar *grammar = NULL;
    if (json_object_size(functions))
        grammar = grammar_of_calls(options, functions, err);
    else if (name)
        err_format(err, EINVAL, "no tool is named \"%.100s\"", name);
    else
        err_format(err, EINVAL, "a call is required, but there are no tools");
    json_decref(functions);
    return grammar;
}
