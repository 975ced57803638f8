#include "frontend/text/prompt/conversation.h"

#include <errno.h>
#include <stdio.h>

#include "frontend/text/buffer.h"
#include "frontend/text/marker.h"
#include "frontend/text/prompt/harmony.h"
#include "shared/util.h"

enum role { ROLE_SYSTEM, ROLE_DEVELOPER, ROLE_USER, ROLE_ASSISTANT, ROLE_TOOL, ROLE_OTHER };

static const char *const role_names[ROLE_OTHER] = {"system", "developer", "user", "assistant",
                                                   "tool"};

/* One call of conversation_init. */
struct adapter {
    struct conversation *conversation;
    struct span source;
    struct dialect dialect;
    bool knows_developer, wants_thinking;
};

/* NULL if it is missing or null. */
static json_t *member(const json_t *object, const char *key) {
    json_t *value = json_object_get(object, key);
    return json_is_null(value) ? NULL : value;
}

static struct span text_of(const json_t *string) {
    if (!json_is_string(string)) return span_of("");
    return (struct span){json_string_value(string), json_string_length(string)};
}

static bool is_text(const json_t *string, const char *text) {
    return span_equals(text_of(string), span_of(text));
}

static bool quotes(struct span source, const char *word) {
    char single[64], twin[64];
    if (!*word || snprintf(single, sizeof single, "'%s'", word) >= (int)sizeof single) return false;
    snprintf(twin, sizeof twin, "\"%s\"", word);
    return span_contains(source, single) || span_contains(source, twin);
}

/* Passes if the member is absent. */
static int check_type(const json_t *object, const char *key, json_type type, struct err *err) {
    static const char *const names[] = {[JSON_OBJECT] = "an object",
                                        [JSON_ARRAY] = "a list",
                                        [JSON_STRING] = "a string",
                                        [JSON_TRUE] = "true or false"};
    const json_t *value = member(object, key);
    if (!value || (json_is_false(value) ? JSON_TRUE : json_typeof(value)) == type) return 0;
    return err_set(err, EINVAL, "%s must be %s", key, names[type]);
}

static int require_type(const json_t *object, const char *key, json_type type, struct err *err) {
    if (!member(object, key)) return err_set(err, EINVAL, "%s is missing", key);
    return check_type(object, key, type, err);
}

/* Clients send back every field of an answer, and templates ask `'tool_calls' in message`. */
static json_t *copy_without_nulls(json_t *message) {
    json_t *copy = json_object(), *value;
    const char *key;
    json_object_foreach(message, key, value) {
        bool no_calls =
            strcmp(key, "tool_calls") == 0 && json_is_array(value) && json_array_size(value) == 0;
        if (strcmp(key, "content") == 0 || !(json_is_null(value) || no_calls))
            json_object_set_nocheck(copy, key, value);
    }
    return copy;
}

static int adapt_role(struct adapter *adapter, json_t *message, enum role *role, struct err *err) {
    if (require_type(message, "role", JSON_STRING, err) < 0) return -1;
    const json_t *name = member(message, "role");
    for (*role = 0; *role < ROLE_OTHER && !is_text(name, role_names[*role]);) ++*role;
    if (*role == ROLE_OTHER) {
        if (quotes(adapter->source, json_string_value(name))) return 0;
        return err_set(err, EINVAL,
                       "the role \"%s\" is unknown; these are known: system, developer, user, "
                       "assistant, tool",
                       json_string_value(name));
    }
    if (*role == ROLE_DEVELOPER && !adapter->knows_developer) *role = ROLE_SYSTEM;
    /* Some templates build a control token from the role: '<|' + role + '|>'. */
    json_object_set(message, "role", json_array_get(adapter->conversation->trusted, *role));
    return 0;
}

static int append_part(struct buffer *text, const json_t *part, struct err *err) {
    if (require_type(part, "type", JSON_STRING, err) < 0) return -1;
    if (!is_text(member(part, "type"), "text"))
        return err_set(err, EINVAL, "a part of type \"%s\" is not supported; only text is",
                       json_string_value(member(part, "type")));
    if (require_type(part, "text", JSON_STRING, err) < 0) return -1;
    if (text->size) buffer_push(text, '\n');
    buffer_append(text, text_of(member(part, "text")));
    return 0;
}

static void set_content(json_t *message, struct buffer *text) {
    json_object_set_new(message, "content",
                        json_stringn_nocheck(buffer_span(text).data, text->size));
}

static int join_parts(json_t *message, const json_t *parts, struct err *err) {
    struct buffer text = {0};
    int status = 0;
    for (size_t i = 0; i < json_array_size(parts) && status == 0; i++)
        if (append_part(&text, json_array_get(parts, i), err) < 0)
            status = err_wrap(err, "content[%zu]", i);
    set_content(message, &text);
    buffer_fini(&text);
    return status;
}

static void adapt_empty_content(struct adapter *adapter, json_t *message) {
    enum empty_content form = CONTENT_EMPTY_STRING;
    if (member(message, "tool_calls")) {
        bool is_null = json_object_get(message, "content");
        adapter->conversation->has_null_content |= is_null;
        adapter->conversation->has_missing_content |= !is_null;
        form = adapter->dialect.empty_content;
    }
    if (form != CONTENT_AS_GIVEN)
        json_object_set_new(message, "content",
                            form == CONTENT_NULL ? json_null() : json_string(""));
}

static int adapt_content(struct adapter *adapter, json_t *message, enum role role,
                         struct err *err) {
    const json_t *content = member(message, "content");
    bool may_be_data = role >= ROLE_TOOL; /* in Hugging Face's form, a result can be any JSON */
    bool has_parts =
        json_is_array(content) && (!may_be_data || member(json_array_get(content, 0), "type"));
    if (has_parts) return join_parts(message, content, err);
    if (!content) adapt_empty_content(adapter, message);
    if (!content || json_is_string(content) || may_be_data) return 0;
    return err_set(err, EINVAL, "content must be a string, a list of parts or null");
}

/* What is not a JSON object stays a string: a model may have written it so. */
static void decode_arguments(json_t *function) {
    struct span text = text_of(member(function, "arguments"));
    json_t *decoded =
        text.size ? json_loadb(text.data, text.size, JSON_ALLOW_NUL, NULL) : json_object();
    if (json_is_object(decoded)) json_object_set(function, "arguments", decoded);
    json_decref(decoded);
}

static int adapt_call(struct adapter *adapter, json_t *call, struct err *err) {
    if (!json_is_object(call)) return err_set(err, EINVAL, "it must be an object");
    if (check_type(call, "function", JSON_OBJECT, err) < 0) return -1;
    json_t *function = call; /* Hugging Face's form may be flat */
    if (member(call, "function")) {
        function = json_copy(member(call, "function"));
        json_object_set_new(call, "function", function);
    }
    if (require_type(function, "name", JSON_STRING, err) < 0) return -1;
    const json_t *arguments = member(function, "arguments");
    if (arguments && !json_is_string(arguments)) {
        adapter->conversation->has_object_arguments = true;
        return 0;
    }
    adapter->conversation->has_string_arguments = true;
    if (!adapter->dialect.string_arguments) decode_arguments(function);
    return 0;
}

static int adapt_calls(struct adapter *adapter, json_t *message, struct err *err) {
    if (check_type(message, "tool_calls", JSON_ARRAY, err) < 0) return -1;
    if (!member(message, "tool_calls")) return 0;
    json_t *calls = json_copy(member(message, "tool_calls"));
    json_object_set_new(message, "tool_calls", calls);
    for (size_t i = 0; i < json_array_size(calls); i++) {
        json_array_set_new(calls, i, json_copy(json_array_get(calls, i)));
        if (adapt_call(adapter, json_array_get(calls, i), err) < 0)
            return err_wrap(err, "tool_calls[%zu]", i);
    }
    return 0;
}

static int adapt_reasoning(const struct adapter *adapter, json_t *message, struct err *err) {
    if (check_type(message, "reasoning_content", JSON_STRING, err) < 0) return -1;
    json_t *reasoning = member(message, "reasoning_content");
    if (!reasoning || !adapter->wants_thinking || member(message, "thinking")) return 0;
    struct span content = text_of(member(message, "content"));
    if (!member(message, "tool_calls") || content.size == 0) {
        json_object_set(message, "thinking", reasoning);
    } else if (text_of(reasoning).size) {
        /* Beside a call, such templates take the content for the reasoning, and refuse both. */
        struct buffer text = {0};
        buffer_append(&text, text_of(reasoning));
        buffer_append(&text, span_of("\n\n"));
        buffer_append(&text, content);
        set_content(message, &text);
        buffer_fini(&text);
    }
    return 0;
}

static void note_system_message(struct adapter *adapter, json_t *message, size_t index) {
    adapter->conversation->n_system_messages++;
    adapter->conversation->has_late_system_message |= index > 0;
    if (!adapter->dialect.system_mark) return;
    struct buffer text = {0};
    buffer_append(&text, text_of(member(message, "content")));
    buffer_append(&text, span_of(adapter->dialect.system_mark));
    set_content(message, &text);
    buffer_fini(&text);
}

static int add_message(struct adapter *adapter, json_t *messages, json_t *given, struct err *err) {
    if (!json_is_object(given)) return err_set(err, EINVAL, "it must be an object");
    json_t *message = copy_without_nulls(given);
    json_array_append_new(messages, message);
    enum role role;
    if (adapt_role(adapter, message, &role, err) < 0) return -1;
    if (adapt_content(adapter, message, role, err) < 0) return -1;
    if (adapt_calls(adapter, message, err) < 0) return -1;
    if (role <= ROLE_DEVELOPER)
        note_system_message(adapter, message, json_array_size(messages) - 1);
    return adapt_reasoning(adapter, message, err);
}

static int set_messages(struct adapter *adapter, const json_t *request, struct err *err) {
    if (require_type(request, "messages", JSON_ARRAY, err) < 0) return -1;
    const json_t *given = member(request, "messages");
    if (json_array_size(given) == 0) return err_set(err, EINVAL, "messages is empty");
    json_t *messages = json_array();
    json_object_set_new(adapter->conversation->variables, "messages", messages);
    for (size_t i = 0; i < json_array_size(given); i++)
        if (add_message(adapter, messages, json_array_get(given, i), err) < 0)
            return err_wrap(err, "messages[%zu]", i);
    return 0;
}

bool conversation_has_tools(const json_t *request) {
    return json_array_size(member(request, "tools")) > 0 &&
           !is_text(member(request, "tool_choice"), "none");
}

static int set_tools(json_t *variables, const json_t *request, struct err *err) {
    if (check_type(request, "tools", JSON_ARRAY, err) < 0) return -1;
    json_t *tools = member(request, "tools");
    for (size_t i = 0; i < json_array_size(tools); i++)
        if (!json_is_object(json_array_get(tools, i)))
            return err_set(err, EINVAL, "tools[%zu] must be an object", i);
    json_object_set(variables, "tools", conversation_has_tools(request) ? tools : json_null());
    return 0;
}

static int set_options(json_t *variables, const json_t *request, struct err *err) {
    if (check_type(request, "reasoning_effort", JSON_STRING, err) < 0) return -1;
    if (check_type(request, "chat_template_kwargs", JSON_OBJECT, err) < 0) return -1;
    if (check_type(request, "add_generation_prompt", JSON_TRUE, err) < 0) return -1;
    json_object_set_new(variables, "documents", json_null()); /* as Hugging Face does */
    json_object_set_new(variables, "add_generation_prompt",
                        json_boolean(!json_is_false(member(request, "add_generation_prompt"))));
    json_t *effort = member(request, "reasoning_effort");
    if (effort) json_object_set(variables, "reasoning_effort", effort);
    json_object_set_new(variables, "enable_thinking", json_boolean(!is_text(effort, "none")));
    json_t *kwargs = member(request, "chat_template_kwargs");
    if (kwargs) json_object_update(variables, kwargs);
    return 0;
}

int conversation_init(struct conversation *conversation, const json_t *request, struct span source,
                      struct dialect dialect, struct err *err) {
    *conversation = (struct conversation){.variables = json_object(), .trusted = json_array()};
    if (!json_is_object(request)) return err_set(err, EINVAL, "the request must be an object");
    for (size_t i = 0; i < ARRAY_SIZE(role_names); i++)
        json_array_append_new(conversation->trusted, json_string(role_names[i]));
    struct adapter adapter = {
        conversation,
        source,
        dialect,
        .knows_developer = quotes(source, "developer"),
        .wants_thinking =
            span_contains(source, ".thinking") && !span_contains(source, "reasoning_content"),
    };
    if (set_options(conversation->variables, request, err) < 0) return -1;
    if (set_tools(conversation->variables, request, err) < 0) return -1;
    if (set_messages(&adapter, request, err) < 0) return -1;
    if (!marker_is_in_template(source)) return 0;
    harmony_adapt_tools(conversation->variables);
    if (!conversation->has_object_arguments) harmony_split_calls(conversation->variables);
    return 0;
}

void conversation_fini(struct conversation *conversation) {
    json_decref(conversation->variables);
    json_decref(conversation->trusted);
}
