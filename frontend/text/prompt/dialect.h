/* Templates disagree on how an assistant's message should look. This renders a conversation in
 * the first way that a template takes. */
#ifndef NTX_FRONTEND_TEXT_PROMPT_DIALECT_H
#define NTX_FRONTEND_TEXT_PROMPT_DIALECT_H

#include <jansson.h>
#include <stdbool.h>

#include "frontend/text/jinja/jinja.h"
#include "frontend/text/prompt/messages.h"

struct template_input {
    const struct jinja *jinja;
    struct span source;
    enum jinja_sandbox sandbox;
    json_t *variables; /* all but the messages and the tools */
    const struct messages *messages;
    json_t *tools;    /* or NULL */
    bool is_as_given; /* try no other form of calls */
};

/* Fails as jinja_render, but with EINVAL if the template raises an error. */
int dialect_render(const struct template_input *input, struct jinja_output *output,
                   struct err *err);

#endif
