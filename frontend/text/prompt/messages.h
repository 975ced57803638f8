/* A request's messages, in one form that the rest of this folder can count on:
 *
 *   role               one of the strings in `trusted`, or a role that the template names
 *   content            a string; a result may be any JSON; null or absent only beside calls
 *   reasoning_content  a string, or absent
 *   tool_calls         absent, or a list that is not empty; each call's arguments are an object
 *
 * Each message and call is a copy that may be changed, but not the strings in it. */
#ifndef NTX_FRONTEND_TEXT_PROMPT_MESSAGES_H
#define NTX_FRONTEND_TEXT_PROMPT_MESSAGES_H

#include <jansson.h>
#include <stdbool.h>

#include "frontend/text/buffer.h"
#include "shared/err.h"

/* In a call's function: its arguments as JSON text. No template is shown it under this name. */
#define MESSAGES_ARGUMENTS_TEXT "arguments as text"

enum role { ROLE_SYSTEM, ROLE_DEVELOPER, ROLE_USER, ROLE_ASSISTANT, ROLE_TOOL, ROLE_OTHER };

struct messages {
    json_t *list;
    /* For jinja_render. It begins with the usual roles, since some templates build a control token
     * from one: '<|' + role + '|>'. */
    json_t *trusted;
    bool has_object_arguments; /* as Hugging Face gives them, and not in a string */
};

/* `source` is the template's, which shows the roles that it knows. Faults are EINVAL. `messages`
 * needs messages_fini even after a failure. */
int messages_init(struct messages *messages, const json_t *given, struct span source,
                  struct err *err);
void messages_fini(struct messages *messages);

/* Takes the new list over. */
void messages_replace(struct messages *messages, json_t *list);

/* Moves a given message's reasoning to reasoning_content, from whichever name its client has for
 * it. `from_parts` holds any that its content had, and is used as scratch. */
int message_read_reasoning(json_t *message, struct buffer *from_parts, struct err *err);

/* With empty content. */
json_t *message_new(const struct messages *messages, enum role role);
enum role message_role(const json_t *message);

static inline bool message_is_system(const json_t *message) {
    return message_role(message) <= ROLE_DEVELOPER;
}

static inline json_t *message_calls(const json_t *message) {
    return json_object_get(message, "tool_calls");
}

/* In Hugging Face's form a call may be flat. */
static inline json_t *call_function(json_t *call) {
    json_t *function = json_object_get(call, "function");
    return function ? function : call;
}

/* These add to a message's content, which may thereby become a list of pieces (jinja.h). */
bool content_is_empty(const json_t *message);
void content_add(const struct messages *messages, json_t *message, json_t *content);
void content_add_text(const struct messages *messages, json_t *message, struct span text);
void content_add_tag(const struct messages *messages, json_t *message, const char *tag);
void content_add_break(const struct messages *messages, json_t *message); /* unless it is empty */

/* Whether a template's source has the word as a string. */
bool source_quotes(struct span source, const char *word);

#endif
