/* An OpenAI chat request as the variables that chat templates expect. */
#ifndef NTX_FRONTEND_TEXT_PROMPT_CONVERSATION_H
#define NTX_FRONTEND_TEXT_PROMPT_CONVERSATION_H

#include <jansson.h>
#include <stdbool.h>
#include <stddef.h>

#include "frontend/text/span.h"
#include "shared/err.h"

/* Templates disagree on how an assistant's message with tool calls should look. */
enum empty_content { CONTENT_AS_GIVEN, CONTENT_NULL, CONTENT_EMPTY_STRING };

struct dialect {
    enum empty_content empty_content;
    bool string_arguments;
    const char *system_mark; /* added to each system message, to trace it; or NULL */
};

struct conversation {
    json_t *variables;
    json_t *trusted; /* the strings among the variables that no user chose: the usual roles */
    size_t n_system_messages;
    bool has_late_system_message;
    bool has_missing_content, has_null_content, has_string_arguments, has_object_arguments;
};

bool conversation_has_tools(const json_t *request);

/* `source` is the template's, which shows the roles and fields that it knows. Faults are EINVAL.
 * `conversation` needs conversation_fini even after a failure. */
int conversation_init(struct conversation *conversation, const json_t *request, struct span source,
                      struct dialect dialect, struct err *err);
void conversation_fini(struct conversation *conversation);

#endif
