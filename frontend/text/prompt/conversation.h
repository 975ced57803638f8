/* A chat request through one template. */
#ifndef NTX_FRONTEND_TEXT_PROMPT_CONVERSATION_H
#define NTX_FRONTEND_TEXT_PROMPT_CONVERSATION_H

#include <jansson.h>
#include <stdbool.h>

#include "frontend/text/jinja/jinja.h"
#include "frontend/text/reply/style.h"
#include "shared/err.h"

struct conversation {
    const struct jinja *jinja;
    struct span source;
    const json_t *request; /* as for template_render */
    json_t *tokens;        /* more variables, which are strings and count as the template's own */
    bool is_as_given;      /* nothing is done about what the template refuses or loses */

    /* What conversation_render adds. */
    struct jinja_output output;
    const struct style *style; /* in which the model has been told to write calls */
    enum reply_opening opening;
};

/* The tools that the model is shown, or NULL. */
json_t *conversation_tools(const json_t *request);

/* Faults of the request, and errors that the template raises, are EINVAL. */
int conversation_render(struct conversation *conversation, struct err *err);

#endif
