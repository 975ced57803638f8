/* Reads a request to /v1/chat/completions. Its messages are nearly what templates take, and may
 * have members that only a template knows, so they are passed on with few changes. */
#include "frontend/server/api/request.h"
#include "frontend/server/api/tools.h"
#include "frontend/server/api/transcript.h"
#include "shared/util.h"

/* Each client has its own name for it, and some send it under two. */
static void add_reasoning(struct transcript *transcript, const json_t *message) {
    static const char *const names[] = {"reasoning", "reasoning_text", "thinking"};
    static const char *const lists[] = {"reasoning_details", "thinking_blocks"};
    for (size_t i = 0; i < ARRAY_SIZE(names) && !transcript->reasoning.size; i++)
        transcript_add_reasoning(transcript, field_span(field_get(message, names[i])));
    for (size_t i = 0; i < ARRAY_SIZE(lists) && !transcript->reasoning.size; i++) {
        const json_t *list = field_get(message, lists[i]);
        for (size_t j = 0; j < json_array_size(list); j++) {
            const json_t *item = json_array_get(list, j), *text = field_get(item, "text");
            transcript_add_reasoning(transcript,
                                     field_span(text ? text : field_get(item, "thinking")));
        }
    }
}

static void move_text(json_t *message, const char *key, struct buffer *text) {
    json_object_set_new(message, key, json_stringn_nocheck(buffer_span(text).data, text->size));
    text->size = 0;
}

/* The template's own checks name what else may be wrong with it. */
static int add_message(struct transcript *transcript, json_t *given, bool is_new, struct err *err) {
    json_t *message = json_copy(given);
    json_array_append_new(transcript->messages, message);
    const json_t *content = field_get(message, "content");
    bool is_data = field_is(field_get(message, "role"), "tool") && !transcript_is_parts(content);
    if (!is_data && field_get(json_array_get(content, 0), "type")) {
        if (transcript_add_content(transcript, content, is_new, err) < 0) return -1;
        move_text(message, "content", &transcript->text);
    }
    add_reasoning(transcript, message);
    if (transcript->reasoning.size && !json_string_length(field_get(message, "reasoning_content")))
        move_text(message, "reasoning_content", &transcript->reasoning);
    transcript->reasoning.size = 0;
    return 0;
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

static char *name_of(const json_t *tool) {
    return tools_name_of(tool) ? xstrdup(tools_name_of(tool)) : NULL;
}

static int read_tools(struct api_request *request, const json_t *body, json_t **tools,
                      struct api_error *error) {
    if (field_typed(body, "tools", JSON_ARRAY, tools, error) < 0) return -1;
    for (size_t i = 0; i < json_array_size(*tools); i++) {
        const json_t *tool = json_array_get(*tools, i);
        if (!tools_name_of(tool))
            return api_refuse(
                error, "tools",
                "tools[%zu] must be {\"type\": \"function\", \"function\": {\"name\": ...}}", i);
        const json_t *parameters = field_get(field_get(tool, "function"), "parameters");
        if (parameters && !json_is_object(parameters))
            return api_refuse(error, "tools", "tools[%zu].function.parameters must be an object",
                              i);
    }
    if (tools_read_choice(&request->form, body, *tools, name_of, error) < 0) return -1;
    if (field_is(field_get(body, "tool_choice"), "none")) *tools = NULL;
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
    struct turn_chat chat = {.messages = transcript.messages};
    int status = read_tools(request, body, &chat.tools, error);
    if (status == 0) status = read_ending(body, &chat.ending, error);
    if (status == 0) status = read_messages(&transcript, body, error);
    if (status == 0) status = request_add_chat(request, body, chat, "messages", error);
    transcript_fini(&transcript);
    return status;
}
