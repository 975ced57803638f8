/* Reads a request to /v1/chat/completions. Its messages are nearly what templates take, and may
 * have members that only a template knows, so they are passed on with few changes. */
#include "frontend/server/api/custom.h"
#include "frontend/server/api/request.h"
#include "frontend/server/api/tools.h"
#include "frontend/server/api/transcript.h"
#include "frontend/text/json.h"
#include "frontend/text/prompt/messages.h"
#include "shared/util.h"

static void translate_custom_calls(json_t *message) {
    if (json_array_size(field_get(message, "tool_calls")) == 0) return;
    json_t *calls = json_copy(field_get(message, "tool_calls"));
    for (size_t i = 0; i < json_array_size(calls); i++) {
        const json_t *call = json_array_get(calls, i), *custom = field_get(call, "custom");
        if (!custom) continue;
        json_array_set_new(calls, i,
                           json_pack("{s:O*,s:s,s:{s:O*,s:o}}", "id", field_get(call, "id"), "type",
                                     "function", "function", "name", field_get(custom, "name"),
                                     "arguments", custom_arguments(custom)));
    }
    json_object_set_new(message, "tool_calls", calls);
}

/* The template's own checks name what else may be wrong with it. */
static int add_message(struct transcript *transcript, json_t *given, bool is_new, struct err *err) {
    if (transcript_require_content(given, err) < 0) return -1;
    json_t *message = json_copy(given);
    json_array_append_new(transcript->messages, message);
    const json_t *content = field_get(message, "content");
    bool is_data = field_is(field_get(message, "role"), "tool") && !transcript_is_parts(content);
    const json_t *first_type = field_get(json_array_get(content, 0), "type");
    if (!is_data && first_type) {
        if (transcript_add_content(transcript, content, is_new, err) < 0) return -1;
        json_object_set_new(message, "content", field_of_bytes(buffer_span(&transcript->text)));
    } else if (field_is(first_type, "text")) { /* data that a template would take for parts */
        json_object_set_new(message, "content", json_to_text(content));
    }
    translate_custom_calls(message);
    int status = message_read_reasoning(message, &transcript->reasoning, err);
    transcript->text.size = transcript->reasoning.size = 0;
    return status;
}

static int read_messages(struct transcript *transcript, const json_t *body,
                         struct api_error *error) {
    const json_t *messages = field_get(body, "messages");
    if (!json_is_array(messages))
        return api_refuse(error, "messages", "messages %s",
                          messages ? "must be a list" : "is missing");
    size_t new_index = transcript_find_new(messages);
    for (size_t i = 0; i < json_array_size(messages); i++) {
        if (add_message(transcript, json_array_get(messages, i), i == new_index, &error->err) == 0)
            continue;
        err_prefix(&error->err, "messages[%zu]", i);
        return api_error_mark(error, API_BAD_REQUEST, "invalid_value", "messages");
    }
    return 0;
}

static bool is_custom(const json_t *tool) {
    return field_is(field_get(tool, "type"), "custom");
}

static char *name_of(const json_t *tool) {
    const char *name = is_custom(tool) ? field_text(field_get(field_get(tool, "custom"), "name"))
                                       : tools_name_of(tool);
    return name ? xstrdup(name) : NULL;
}

static int add_custom(struct api_request *request, json_t *tools, size_t index,
                      const json_t *custom, struct api_error *error) {
    json_t *name = field_get(custom, "name"), *parameters = custom_parameters(custom);
    int status =
        tools_add(tools, index, name, field_get(custom, "description"), parameters, false, error);
    if (status == 0) status = custom_hold(&request->form, field_text(name), custom, error);
    if (status == 0)
        json_object_set_new(request->aliases, field_text(name),
                            json_pack("{s:s}", "type", "custom"));
    json_decref(parameters);
    return status;
}

static int add_function(json_t *tools, size_t index, json_t *tool, struct api_error *error) {
    if (!tools_name_of(tool))
        return api_refuse(
            error, "tools",
            "tools[%zu] must be {\"type\": \"function\", \"function\": {\"name\": ...}}", index);
    const json_t *parameters = field_get(field_get(tool, "function"), "parameters");
    if (parameters && !json_is_object(parameters))
        return api_refuse(error, "tools", "tools[%zu].function.parameters must be an object",
                          index);
    return json_array_append(tools, tool);
}

static int read_tools(struct api_request *request, const json_t *body, json_t *tools,
                      struct api_error *error) {
    json_t *given = NULL;
    if (field_typed(body, "tools", JSON_ARRAY, &given, error) < 0) return -1;
    for (size_t i = 0; i < json_array_size(given); i++) {
        json_t *tool = json_array_get(given, i);
        int status = is_custom(tool)
                         ? add_custom(request, tools, i, field_get(tool, "custom"), error)
                         : add_function(tools, i, tool, error);
        if (status < 0) return -1;
    }
    if (tools_read_choice(&request->form, body, tools, name_of, error) < 0) return -1;
    if (field_is(field_get(body, "tool_choice"), "none")) json_array_clear(tools);
    return 0;
}

/* Unless the request says otherwise, a last message from the assistant is continued. */
static int read_ending(const json_t *body, enum chat_ending *ending, struct api_error *error) {
    bool opens_answer = true, continues = false;
    if (field_bool(body, "add_generation_prompt", &opens_answer, error) < 0 ||
        field_bool(body, "continue_final_message", &continues, error) < 0)
        return -1;
    bool is_opening_given = field_get(body, "add_generation_prompt");
    if (continues && is_opening_given && opens_answer)
        return api_refuse(error, "continue_final_message",
                          "continue_final_message and add_generation_prompt cannot both be true");
    if (continues)
        *ending = CHAT_CONTINUED;
    else if (is_opening_given || field_get(body, "continue_final_message"))
        *ending = opens_answer ? CHAT_ANSWER : CHAT_BARE;
    return 0;
}

int chat_read(struct api_request *request, const json_t *body, struct api_error *error) {
    struct transcript transcript = {.messages = json_array()};
    struct turn_chat chat = {.messages = transcript.messages, .tools = json_array()};
    int status = read_tools(request, body, chat.tools, error);
    if (status == 0) status = read_ending(body, &chat.ending, error);
    if (status == 0) status = read_messages(&transcript, body, error);
    if (status == 0) status = request_add_chat(request, body, chat, "messages", error);
    json_decref(chat.tools);
    transcript_fini(&transcript);
    return status;
}
