#include "frontend/text/prompt/dialect.h"

#include "frontend/text/prompt/members.h"
#include "shared/util.h"

/* Of a message with calls. */
enum empty_content { CONTENT_AS_GIVEN, CONTENT_NULL, CONTENT_EMPTY_STRING };

struct call_dialect {
    enum empty_content empty_content;
    bool has_string_arguments;
};

/* Where a template looks for reasoning, besides reasoning_content. */
enum reasoning_place { IN_NO_OTHER, IN_THINKING, IN_REASONING, IN_PARTS };

static enum reasoning_place find_reasoning_place(struct span source) {
    if (span_contains(source, "reasoning_content")) return IN_NO_OTHER;
    if (span_contains(source, "[THINK]") && source_quotes(source, "thinking")) return IN_PARTS;
    if (span_contains(source, ".thinking") || source_quotes(source, "thinking")) return IN_THINKING;
    bool has_own = span_contains(source, ".reasoning") || source_quotes(source, "reasoning");
    return has_own ? IN_REASONING : IN_NO_OTHER;
}

static void place_reasoning(const struct messages *messages, json_t *message,
                            enum reasoning_place place, bool is_harmony) {
    json_t *reasoning = json_object_get(message, "reasoning_content");
    if (json_string_length(reasoning) == 0 || place == IN_NO_OTHER) return;
    json_t *content = json_incref(field_get(message, "content"));
    if (place == IN_PARTS) {
        json_object_set_new(message, "content",
                            json_pack("[{ss sO} {ss so}]", "type", "thinking", "thinking",
                                      reasoning, "type", "text", "text",
                                      content ? json_incref(content) : json_string("")));
    } else if (is_harmony && message_calls(message) && !content_is_empty(message)) {
        /* Beside a call, its template takes the content for the reasoning, and refuses both. */
        json_object_set(message, "content", reasoning);
        content_add_break(messages, message);
        content_add(messages, message, content);
    } else {
        json_object_set(message, place == IN_THINKING ? "thinking" : "reasoning", reasoning);
    }
    json_decref(content);
}

static json_t *call_in_dialect(json_t *given, struct call_dialect dialect) {
    json_t *call = json_copy(given);
    if (call_function(call) != call)
        json_object_set_new(call, "function", json_copy(call_function(call)));
    json_t *function = call_function(call);
    if (dialect.has_string_arguments)
        json_object_set(function, "arguments", json_object_get(function, MESSAGES_ARGUMENTS_TEXT));
    json_object_del(function, MESSAGES_ARGUMENTS_TEXT);
    return call;
}

static void adapt_calls(json_t *message, struct call_dialect dialect) {
    json_t *calls = json_array();
    for (size_t i = 0; i < json_array_size(message_calls(message)); i++)
        json_array_append_new(calls,
                              call_in_dialect(json_array_get(message_calls(message), i), dialect));
    json_object_set_new(message, "tool_calls", calls);
    if (!field_get(message, "content") && dialect.empty_content != CONTENT_AS_GIVEN)
        json_object_set_new(message, "content",
                            dialect.empty_content == CONTENT_NULL ? json_null() : json_string(""));
}

static int render(const struct template_input *input, struct call_dialect dialect,
                  struct jinja_output *output, struct err *err) {
    const struct messages *messages = input->messages;
    enum reasoning_place place = find_reasoning_place(input->source);
    bool is_harmony = span_contains(input->source, "<|channel|>");
    json_t *variables = json_copy(input->variables), *list = json_array();
    for (size_t i = 0; i < json_array_size(messages->list); i++) {
        json_t *message = json_copy(json_array_get(messages->list, i));
        if (message_calls(message)) adapt_calls(message, dialect);
        place_reasoning(messages, message, place, is_harmony);
        json_array_append_new(list, message);
    }
    json_object_set_new(variables, "messages", list);
    json_object_set(variables, "tools", input->tools ? input->tools : json_null());
    int status =
        jinja_render(input->jinja, variables, messages->trusted, input->sandbox, output, err);
    json_decref(variables);
    if (status == 0) return 0;
    if (err->code != ECANCELED) return err_wrap(err, "the chat template fails");
    err->code = EINVAL;
    return err_wrap(err, "the chat template refuses the conversation");
}

static size_t count_nones(const struct jinja_output *output) {
    struct span text = buffer_span(&output->text);
    const char *end = text.data + text.size;
    size_t count = 0;
    for (const char *at = text.data; (at = memmem(at, end - at, "None", 4)); at++) count++;
    return count;
}

/* A template may take null, and print it as Python does. */
static void avoid_nones(const struct template_input *input, struct call_dialect dialect,
                        struct jinja_output *output) {
    struct jinja_output other = {0};
    struct err ignored;
    if (dialect.empty_content == CONTENT_EMPTY_STRING || count_nones(output) == 0) return;
    dialect.empty_content = CONTENT_EMPTY_STRING;
    if (render(input, dialect, &other, &ignored) == 0 &&
        count_nones(&other) < count_nones(output)) {
        jinja_output_fini(output);
        *output = other;
    } else {
        jinja_output_fini(&other);
    }
}

/* OpenAI's calls have arguments in a string and no content. Most templates want an object and some
 * a string; some want null and others fail on it. Only trying tells. */
int dialect_render(const struct template_input *input, struct jinja_output *output,
                   struct err *err) {
    bool has_calls = false, has_empty = false, has_missing = false;
    for (size_t i = 0; i < json_array_size(input->messages->list); i++) {
        const json_t *message = json_array_get(input->messages->list, i);
        if (!message_calls(message) || input->is_as_given) continue;
        has_calls = true;
        has_empty |= !field_get(message, "content");
        has_missing |= !json_object_get(message, "content");
    }
    const struct {
        bool applies;
        struct call_dialect dialect;
    } ways[] = {
        {true, {CONTENT_AS_GIVEN, false}},          {has_calls, {CONTENT_AS_GIVEN, true}},
        {has_missing, {CONTENT_NULL, false}},       {has_missing, {CONTENT_NULL, true}},
        {has_empty, {CONTENT_EMPTY_STRING, false}}, {has_empty, {CONTENT_EMPTY_STRING, true}},
    };
    struct err ignored;
    for (size_t i = 0; i < ARRAY_SIZE(ways); i++) {
        struct call_dialect dialect = ways[i].dialect;
        if (!ways[i].applies) continue;
        if (render(input, dialect, output, dialect.has_string_arguments ? &ignored : err) == 0) {
            if (has_empty) avoid_nones(input, dialect, output);
            return 0;
        }
        if (err->code != EINVAL) break;
    }
    return -1;
}
