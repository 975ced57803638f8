/* The form that an answer is to take: its tools, tool_choice and response_format. */
#ifndef NTX_FRONTEND_SERVER_API_FORM_H
#define NTX_FRONTEND_SERVER_API_FORM_H

#include "frontend/server/api/error.h"
#include "frontend/text/prompt/template.h"
#include "frontend/text/reply/reply.h"

struct form {
    struct reply_form *reply;
};

/* `form` starts as {0}, and needs form_fini even after a failure. */
int form_read(struct form *form, const struct tokenizer *tokenizer, struct reply_start start,
              const json_t *body, struct openai_error *error);
void form_fini(struct form *form);

/* The part of form_read's checks that must come before rendering, which would blame the
 * messages for a bad tool. */
int form_check_tools(const json_t *body, struct openai_error *error);

#endif
