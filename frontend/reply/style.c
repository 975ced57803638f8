/* What a template and a vocabulary tell about answers, and the grammar of a forced call. */
#include <errno.h>

#include "frontend/reply/calls.h"
#include "frontend/reply/reply.h"
#include "shared/util.h"

static bool contains(struct span text, const char *word) {
    return memmem(text.data, text.size, word, strlen(word)) != NULL;
}

static bool ends_with(struct span text, const char *word) {
    size_t size = strlen(word);
    return text.size >= size && memcmp(text.data + text.size - size, word, size) == 0;
}

enum reply_style reply_style_of(struct span template_source) {
    if (contains(template_source, CALL_OPEN)) {
        if (contains(template_source, "<function=")) return REPLY_STYLE_XML;
        /* GLM has the same tags around a format of its own. */
        return contains(template_source, "<arg_key>") ? REPLY_STYLE_NONE : REPLY_STYLE_HERMES;
    }
    bool llama = contains(template_source, "<|start_header_id|>") &&
                 contains(template_source, "\"parameters\"");
    return llama ? REPLY_STYLE_LLAMA3 : REPLY_STYLE_NONE;
}

enum grammar_reasoning reply_reasoning_of(struct span template_source, struct span prompt) {
    prompt = call_trim(prompt);
    if (ends_with(prompt, GRAMMAR_THINK_OPEN)) return GRAMMAR_REASONING_OPEN;
    if (ends_with(prompt, GRAMMAR_THINK_CLOSE) || !contains(template_source, GRAMMAR_THINK_CLOSE))
        return GRAMMAR_REASONING_NONE;
    return GRAMMAR_REASONING_OPTIONAL;
}

struct span reply_token_text(const struct tokenizer *tokenizer, int32_t token) {
    static const char *const markers[] = {GRAMMAR_THINK_OPEN, GRAMMAR_THINK_CLOSE, CALL_OPEN,
                                          CALL_CLOSE, CALL_PYTHON_TAG};
    struct span piece = tokenizer_piece(tokenizer, token);
    if (piece.size) return piece;
    struct span name = tokenizer_spelling(tokenizer, token);
    for (size_t i = 0; i < ARRAY_SIZE(markers); i++)
        if (span_equals(name, span_of(markers[i]))) return name;
    return piece;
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

static json_t *call_schema(json_t *function, const char *arguments_key) {
    return json_pack("{ss s{s{sO} so} s[ss]}", "type", "object", "properties", "name", "const",
                     json_object_get(function, "name"), arguments_key, arguments_schema(function),
                     "required", "name", arguments_key);
}

/* The XML style is forced as JSON between its tags too: bare values cannot be held to a schema. */
struct grammar *reply_call_grammar(const struct reply_options *options, const char *name,
                                   struct err *err) {
    if (options->style == REPLY_STYLE_NONE) {
        err_format(err, EINVAL, "the chat template has no known style of tool calls");
        return NULL;
    }
    bool bare = options->style == REPLY_STYLE_LLAMA3;
    json_t *calls = json_array();
    for (size_t i = 0; i < json_array_size(options->tools); i++) {
        json_t *function = json_object_get(json_array_get(options->tools, i), "function");
        const char *own_name = json_string_value(json_object_get(function, "name"));
        if (own_name && (!name || strcmp(own_name, name) == 0))
            json_array_append_new(calls, call_schema(function, bare ? "parameters" : "arguments"));
    }
    struct grammar_spec spec = {json_pack("{so}", "anyOf", calls), bare ? "" : CALL_OPEN "\n",
                                bare ? "" : "\n" CALL_CLOSE, options->reasoning};
    struct grammar *grammar = NULL;
    if (json_array_size(calls))
        grammar = grammar_new(&spec, err);
    else if (name)
        err_format(err, EINVAL, "no tool is named \"%.100s\"", name);
    else
        err_format(err, EINVAL, "a call is required, but there are no tools");
    json_decref(spec.schema);
    return grammar;
}
