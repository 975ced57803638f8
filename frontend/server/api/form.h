/* The form that an answer is to take: its tools, tool_choice and response_format. */
#ifndef NTX_FRONTEND_SERVER_API_FORM_H
#define NTX_FRONTEND_SERVER_API_FORM_H

#include "frontend/server/api/error.h"
#include "frontend/text/prompt/template.h"
#include "frontend/text/reply/reply.h"

struct form {
    struct reply_options reply; /* holds a reference to the tools, if any may be called */
    bool allows_many_calls;
    struct grammar *grammar; /* or NULL for free text */
};

/* For both, `form` starts as {0}, and needs form_fini even after a failure. `prompt` is what the
 * template made of `body`. */
int form_read_chat(struct form *form, const struct template *template, struct span prompt,
                   const json_t *body, struct openai_error *error);
int form_read_text(struct form *form, const json_t *body, struct openai_error *error);
void form_fini(struct form *form);

/* The part of form_read_chat's checks that must come before rendering, which would blame the
 * messages for a bad tool. */
int form_check_tools(const json_t *body, struct openai_error *error);

#endif
