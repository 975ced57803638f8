/* Reads a request to OpenAI's /v1/responses. */
#include <errno.h>
#include <stdlib.h>

#include "frontend/server/api/custom.h"
#include "frontend/server/api/request.h"
#include "frontend/server/api/responses.h"
#include "frontend/server/api/tools.h"
#include "frontend/server/api/transcript.h"
#include "frontend/text/json.h"
#include "shared/util.h"

enum { MAX_NAMESPACE_BYTES = 256 }; /* it is repeated in the name of each of its tools */

/* Templates know no namespaces, so the model calls a tool of one NAMESPACE__NAME. */
static char *flat_name(const json_t *space, const json_t *name) {
    const char *outer = field_text(space), *inner = field_text(name);
    if (!inner) return NULL;
    if (!outer || !*outer) return xstrdup(inner);
    return xasprintf("%s%s%s", outer, outer[strlen(outer) - 1] == '_' ? "" : "__", inner);
}

static char *name_of(const json_t *pointer) {
    return flat_name(field_get(pointer, "namespace"), field_get(pointer, "name"));
}

/* Tools */

static int add_callable(struct api_request *request, json_t *tools, size_t index,
                        const json_t *tool, json_t *space, struct api_error *error) {
    bool is_custom = field_is(field_get(tool, "type"), "custom");
    char *flat = flat_name(space, field_get(tool, "name"));
    json_t *name = flat ? json_string(flat) : NULL;
    json_t *parameters =
        is_custom ? custom_parameters(tool) : json_incref(field_get(tool, "parameters"));
    int status = tools_add(tools, index, name, field_get(tool, "description"), parameters,
                           json_is_true(field_get(tool, "strict")), error);
    if (status == 0 && is_custom) status = custom_hold(&request->form, flat, tool, error);
    if (status == 0 && (is_custom || space))
        json_object_set_new(request->aliases, flat,
                            json_pack("{s:s,s:O,s:O*}", "type",
                                      is_custom ? "custom_tool_call" : "function_call", "name",
                                      field_get(tool, "name"), "namespace", space));
    json_decref(parameters);
    json_decref(name);
    free(flat);
    return status;
}

/* Those that OpenAI defines or runs itself, such as web_search, are left out. */
static int add_tools(struct api_request *request, json_t *tools, const json_t *given, json_t *space,
                     struct api_error *error) {
    for (size_t i = 0; i < json_array_size(given); i++) {
        const json_t *tool = json_array_get(given, i), *type = field_get(tool, "type");
        json_t *name = field_get(tool, "name");
        int status = 0;
        if (field_is(type, "function") || field_is(type, "custom"))
            status = add_callable(request, tools, i, tool, space, error);
        else if (!json_is_string(type))
            status = api_refuse(error, "tools", "tools[%zu] needs a type", i);
        else if (!field_is(type, "namespace"))
            continue;
        else if (space || !field_text(name) || json_string_length(name) > MAX_NAMESPACE_BYTES)
            status =
                api_refuse(error, "tools",
                           "a namespace needs a name of at most %d bytes, and cannot hold another",
                           MAX_NAMESPACE_BYTES);
        else
            status = add_tools(request, tools, field_get(tool, "tools"), name, error);
        if (status < 0) return -1;
    }
    return 0;
}

/* An item of the input may bring more. */
static int read_tools(struct api_request *request, json_t *tools, const json_t *body,
                      struct api_error *error) {
    json_t *given = NULL;
    if (field_typed(body, "tools", JSON_ARRAY, &given, error) < 0 ||
        add_tools(request, tools, given, NULL, error) < 0)
        return -1;
    const json_t *items = field_get(body, "input");
    for (size_t i = 0; i < json_array_size(items); i++) {
        const json_t *item = json_array_get(items, i), *type = field_get(item, "type");
        if ((field_is(type, "additional_tools") || field_is(type, "tool_search_output")) &&
            add_tools(request, tools, field_get(item, "tools"), NULL, error) < 0)
            return -1;
    }
    if (tools_read_choice(&request->form, body, tools, name_of, error) < 0) return -1;
    if (field_is(field_get(body, "tool_choice"), "none")) json_array_clear(tools);
    return 0;
}

/* Items. The reasoning, text and calls of one answer are several, and make one message. */

static void add_texts(struct transcript *transcript, const json_t *parts) {
    for (size_t i = 0; i < json_array_size(parts); i++)
        transcript_add_reasoning(transcript,
                                 field_span(field_get(json_array_get(parts, i), "text")));
}

static void add_reasoning(struct transcript *transcript, const json_t *item) {
    transcript_continue(transcript, "assistant");
    size_t size = transcript->reasoning.size;
    add_texts(transcript, field_get(item, "content"));
    struct span sealed = field_span(field_get(item, "encrypted_content"));
    struct span mark = span_of(RESPONSES_REASONING_MARK);
    if (transcript->reasoning.size == size && span_starts_with(sealed, mark))
        transcript_add_reasoning(transcript, span_slice(sealed, mark.size, sealed.size));
    if (transcript->reasoning.size == size) add_texts(transcript, field_get(item, "summary"));
}

static json_t *arguments_of(const json_t *item) {
    json_t *given = field_get(item, "arguments");
    if (json_is_string(given)) return json_incref(given);
    return given ? json_to_text(given) : json_string("{}");
}

static int add_call(struct transcript *transcript, const json_t *item, bool is_custom,
                    struct err *err) {
    char *name = name_of(item);
    if (!name) return err_set(err, EINVAL, "a call needs a name");
    transcript_continue(transcript, "assistant");
    transcript_add_call(transcript, field_get(item, "call_id"), span_of(name),
                        is_custom ? custom_arguments(item) : arguments_of(item));
    free(name);
    return 0;
}

static int add_message(struct transcript *transcript, const json_t *item, bool is_new,
                       struct err *err) {
    const json_t *role = field_get(item, "role");
    if (transcript_require_content(item, err) < 0) return -1;
    if (field_is(role, "user"))
        transcript_begin(transcript, "user");
    else if (field_is(role, "assistant"))
        transcript_continue(transcript, "assistant");
    else if (field_is(role, "system") || field_is(role, "developer"))
        transcript_continue(transcript, "system");
    else
        return err_set(err, EINVAL, "its role must be user, assistant, system or developer");
    return transcript_add_content(transcript, field_get(item, "content"), is_new, err);
}

/* Any other item records what a tool of OpenAI's did, or is sealed by it, and is left out. */
static int add_item(struct transcript *transcript, const json_t *item, bool is_new,
                    struct err *err) {
    const json_t *type = field_get(item, "type");
    if (field_is(type, "item_reference") ||
        (!type && !field_get(item, "role") && field_get(item, "id")))
        return err_set(
            err, EINVAL,
            "ntx stores no items to refer to; send the item itself, as with store: false");
    if (!type || field_is(type, "message")) return add_message(transcript, item, is_new, err);
    if (field_is(type, "function_call")) return add_call(transcript, item, false, err);
    if (field_is(type, "custom_tool_call")) return add_call(transcript, item, true, err);
    if (field_is(type, "function_call_output") || field_is(type, "custom_tool_call_output")) {
        transcript_begin_result(transcript, field_get(item, "call_id"));
        return transcript_add_result(transcript, field_get(item, "output"), err);
    }
    if (field_is(type, "reasoning")) add_reasoning(transcript, item);
    return 0;
}

static int read_input(struct transcript *transcript, const json_t *body, struct api_error *error) {
    json_t *instructions = NULL;
    if (field_typed(body, "instructions", JSON_STRING, &instructions, error) < 0) return -1;
    if (json_string_length(instructions)) {
        transcript_begin(transcript, "system");
        transcript_add_text(transcript, field_span(instructions));
    }
    const json_t *input = field_get(body, "input");
    if (json_is_string(input)) {
        transcript_begin(transcript, "user");
        transcript_add_text(transcript, field_span(input));
    } else if (!json_is_array(input)) {
        return api_refuse(error, "input", "input must be a string or a list of items");
    }
    size_t new_index = transcript_find_new(input);
    for (size_t i = 0; i < json_array_size(input); i++) {
        if (add_item(transcript, json_array_get(input, i), i == new_index, &error->err) == 0)
            continue;
        err_prefix(&error->err, "input[%zu]", i);
        return api_error_mark(error, API_BAD_REQUEST, "invalid_value", "input");
    }
    transcript_end(transcript);
    return 0;
}

/* The rest */

static int read_include(struct api_request *request, const json_t *body, struct api_error *error) {
    json_t *extras = NULL;
    if (field_typed(body, "include", JSON_ARRAY, &extras, error) < 0) return -1;
    for (size_t i = 0; i < json_array_size(extras); i++) {
        const json_t *extra = json_array_get(extras, i);
        request->wants_encrypted_reasoning |= field_is(extra, "reasoning.encrypted_content");
        if (field_is(extra, "message.output_text.logprobs"))
            return api_unsupported(error, "include", "logprobs belong to /v1/chat/completions");
    }
    return 0;
}

static void write_settings(struct api_request *request, const json_t *body) {
    static const char *const repeated[] = {
        "tools", "tool_choice",       "instructions", "text",    "temperature",
        "top_p", "max_output_tokens", "reasoning",    "metadata"};
    json_t *settings =
        json_pack("{s:[],s:s,s:b,s:b,s:s}", "tools", "tool_choice", "auto", "parallel_tool_calls",
                  !request->form.allows_one_call, "store", false, "truncation", "disabled");
    for (size_t i = 0; i < ARRAY_SIZE(repeated); i++)
        if (field_get(body, repeated[i]))
            json_object_set(settings, repeated[i], field_get(body, repeated[i]));
    field_write(&request->result, settings);
}

static int read_all(struct api_request *request, const json_t *body, struct transcript *transcript,
                    json_t *tools, struct api_error *error) {
    json_t *text = NULL;
    if (field_typed(body, "text", JSON_OBJECT, &text, error) < 0 ||
        request_read_format(request, field_get(text, "format"), "text.format", error) < 0 ||
        read_include(request, body, error) < 0 || read_tools(request, tools, body, error) < 0 ||
        read_input(transcript, body, error) < 0)
        return -1;
    struct turn_chat chat = {
        .messages = transcript->messages, .tools = tools, .ending = CHAT_ANSWER};
    if (request_add_chat(request, body, chat, "input", error) < 0) {
        /* Codex compacts a conversation only if a stream fails with this code, as OpenAI's do. */
        if (!api_request_is_streamed(request) || error->err.code != E2BIG) return -1;
        request->refusal = xcalloc(1, sizeof *request->refusal);
        *request->refusal = *error;
    }
    if (request->route == API_RESPONSES) write_settings(request, body);
    return 0;
}

int responses_read(struct api_request *request, const json_t *body, struct api_error *error) {
    struct transcript transcript = {.messages = json_array()};
    json_t *tools = json_array();
    int status = read_all(request, body, &transcript, tools, error);
    json_decref(tools);
    transcript_fini(&transcript);
    return status;
}
