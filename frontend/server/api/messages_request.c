/* Reads a request to Anthropic's /v1/messages. */
#include <errno.h>

#include "frontend/server/api/request.h"
#include "frontend/server/api/tools.h"
#include "frontend/server/api/transcript.h"
#include "frontend/text/json.h"

/* Claude Code begins its system prompt with "x-anthropic-billing-header: KEY=VALUE; KEY=VALUE;".
 * That changes with each request, and means nothing to a model. */
static struct span without_billing(struct span text) {
    struct span name = span_of("x-anthropic-billing-header:");
    if (!span_starts_with(text, name)) return text;
    const char *at = text.data + name.size, *end = text.data + text.size; /* a NUL is there */
    for (;;) {
        const char *key = at + strspn(at, " "), *stop = key + strcspn(key, "; \r\n");
        if (!memchr(key, '=', (size_t)(stop - key))) break;
        at = stop + (*stop == ';');
    }
    at += strspn(at, " \r\n");
    return (struct span){at, (size_t)(end - at)};
}

static int read_system(struct transcript *transcript, const json_t *body, struct api_error *error) {
    const json_t *system = field_get(body, "system");
    if (system && !json_is_string(system) && !json_is_array(system))
        return api_refuse(error, "system", "system must be a string or a list of text blocks");
    transcript_add_text(transcript, without_billing(field_span(system)));
    for (size_t i = 0; i < json_array_size(system); i++) {
        const json_t *text = field_get(json_array_get(system, i), "text");
        if (!json_is_string(text)) return api_refuse(error, "system", "system[%zu] has no text", i);
        transcript_add_text(transcript, without_billing(field_span(text)));
    }
    if (transcript->text.size) transcript_begin(transcript, "system");
    return 0;
}

/* One with a type is defined or run by Anthropic, such as its web search, and is left out. */
static int add_tool(json_t *tools, size_t index, const json_t *tool, struct api_error *error) {
    const json_t *type = field_get(tool, "type");
    if (field_is(type, "function"))
        return api_refuse(error, "tools",
                          "tools[%zu] is in OpenAI's form; give its name and input_schema", index);
    if (type && !field_is(type, "custom")) return 0;
    return tools_add(tools, index, field_get(tool, "name"), field_get(tool, "description"),
                     field_get(tool, "input_schema"), json_is_true(field_get(tool, "strict")),
                     error);
}

static void add_call(struct transcript *transcript, const json_t *block) {
    const json_t *input = field_get(block, "input");
    transcript_add_call(transcript, field_get(block, "id"), field_span(field_get(block, "name")),
                        input ? json_to_text(input) : json_string("{}"));
}

static int add_result(struct transcript *transcript, const json_t *block, struct err *err) {
    transcript_begin_result(transcript, field_get(block, "tool_use_id"));
    if (json_is_true(field_get(block, "is_error")))
        transcript_add_text(transcript, span_of("[Error]"));
    return transcript_add_result(transcript, field_get(block, "content"), err);
}

static bool is_result(const json_t *block) {
    return field_is(field_get(block, "type"), "tool_result");
}

/* Claude Code sends its own notes beside a result. As a turn of the user's, one would make many
 * templates drop the reasoning of every step so far, and all those steps would be read again. */
static bool is_note_on_result(const struct transcript *transcript, const json_t *block) {
    return transcript->call_id &&
           span_starts_with(field_span(field_get(block, "text")), span_of("<system-reminder>"));
}

/* Templates want the results right after their calls, so they go ahead of the user's own words. */
static int add_blocks(struct transcript *transcript, const char *role, const json_t *blocks,
                      bool is_new, struct err *err) {
    for (size_t i = 0; i < json_array_size(blocks); i++)
        if (is_result(json_array_get(blocks, i)) &&
            add_result(transcript, json_array_get(blocks, i), err) < 0)
            return err_wrap(err, "content[%zu]", i);
    for (size_t i = 0; i < json_array_size(blocks); i++) {
        const json_t *block = json_array_get(blocks, i), *type = field_get(block, "type");
        if (is_result(block) || field_is(type, "tool_addition") || field_is(type, "tool_removal"))
            continue;
        if (!is_note_on_result(transcript, block)) transcript_continue(transcript, role);
        if (field_is(type, "tool_use"))
            add_call(transcript, block);
        else if (transcript_add_part(transcript, block, is_new, err) < 0)
            return err_wrap(err, "content[%zu]", i);
    }
    return 0;
}

/* Messages of one role in a row are one message, as Anthropic has it. */
static int add_message(struct transcript *transcript, const json_t *message, bool is_new,
                       struct err *err) {
    static const char *const roles[] = {"user", "assistant", "system", NULL};
    const char *const *role = roles;
    while (*role && !field_is(field_get(message, "role"), *role)) role++;
    if (!*role) return err_set(err, EINVAL, "its role must be user, assistant or system");
    const json_t *content = field_get(message, "content");
    if (json_array_size(content)) return add_blocks(transcript, *role, content, is_new, err);
    if (!content && strcmp(*role, "system") == 0) return 0; /* it has only settings */
    if (transcript_require_content(message, err) < 0) return -1;
    transcript_continue(transcript, *role);
    return transcript_add_content(transcript, content, is_new, err);
}

static int read_messages(struct transcript *transcript, const json_t *body,
                         struct api_error *error) {
    const json_t *messages = field_get(body, "messages");
    if (json_array_size(messages) == 0)
        return api_refuse(error, "messages", "messages must be a list, and not empty");
    size_t new_index = transcript_find_new(messages);
    for (size_t i = 0; i < json_array_size(messages); i++) {
        if (add_message(transcript, json_array_get(messages, i), i == new_index, &error->err) == 0)
            continue;
        err_prefix(&error->err, "messages[%zu]", i);
        return api_error_mark(error, API_BAD_REQUEST, "invalid_value", "messages");
    }
    transcript_end(transcript);
    return 0;
}

/* A message may bring a tool's definition too. */
static int read_tools(json_t *tools, const json_t *body, struct api_error *error) {
    json_t *given = NULL;
    if (field_typed(body, "tools", JSON_ARRAY, &given, error) < 0) return -1;
    for (size_t i = 0; i < json_array_size(given); i++)
        if (add_tool(tools, i, json_array_get(given, i), error) < 0) return -1;
    const json_t *messages = field_get(body, "messages");
    for (size_t i = 0; i < json_array_size(messages); i++) {
        const json_t *blocks = field_get(json_array_get(messages, i), "content");
        for (size_t j = 0; j < json_array_size(blocks); j++) {
            const json_t *block = json_array_get(blocks, j);
            const json_t *tool = field_get(field_get(block, "tool"), "definition");
            if (tool && field_is(field_get(block, "type"), "tool_addition") &&
                add_tool(tools, json_array_size(tools), tool, error) < 0)
                return -1;
        }
    }
    return 0;
}

static int read_choice(struct turn_form *form, const json_t *body, json_t *tools,
                       struct api_error *error) {
    const json_t *choice = field_get(body, "tool_choice"), *type = field_get(choice, "type");
    const char *name = field_text(field_get(choice, "name"));
    form->allows_one_call = json_is_false(field_get(body, "parallel_tool_calls"));
    if (field_bool(choice, "disable_parallel_tool_use", &form->allows_one_call, error) < 0)
        return -1;
    if (field_is(type, "none")) json_array_clear(tools);
    if (!choice || field_is(type, "auto") || field_is(type, "none")) return 0;
    form->must_call = true;
    form->allows_one_call |= field_is(type, "tool");
    if (field_is(type, "tool") && name)
        tools_allow(form, name, error);
    else if (!field_is(type, "any"))
        return api_refuse(error, "tool_choice",
                          "tool_choice.type must be \"auto\", \"any\", \"none\", or \"tool\" with "
                          "a name");
    return tools_check_choice(form, tools, error);
}

static int read_all(struct api_request *request, const json_t *body, struct transcript *transcript,
                    json_t *tools, struct api_error *error) {
    const json_t *format = field_get(field_get(body, "output_config"), "format");
    if (request_read_format(request, format, "output_config.format", error) < 0 ||
        request_read_format(request, field_get(body, "output_format"), "output_format", error) <
            0 ||
        read_tools(tools, body, error) < 0 || read_choice(&request->form, body, tools, error) < 0 ||
        read_system(transcript, body, error) < 0 || read_messages(transcript, body, error) < 0)
        return -1;
    struct turn_chat chat = {.messages = transcript->messages, .tools = tools};
    return request_add_chat(request, body, chat, "messages", error);
}

int messages_read(struct api_request *request, const json_t *body, struct api_error *error) {
    struct transcript transcript = {.messages = json_array()};
    json_t *tools = json_array();
    int status = read_all(request, body, &transcript, tools, error);
    json_decref(tools);
    transcript_fini(&transcript);
    return status;
}
