/* The form that an answer must take, and the grammar that holds it to that. */
#ifndef NTX_FRONTEND_ENGINE_TURN_FORM_H
#define NTX_FRONTEND_ENGINE_TURN_FORM_H

#include "frontend/engine/turn/prompt.h"

/* Start from {0}, which is free text with any number of calls. It owns its references. */
struct turn_form {
    bool is_json;
    json_t *schema; /* of that JSON; NULL for any object */

    bool must_call, allows_one_call;
    json_t
        *callable; /* an object whose keys name the only tools that may be called; NULL for all */
    /* Or NULL. By name, schemas that hold tools as if strict, in place of those in the prompt. */
    json_t *held;

    struct reply_form *compiled; /* or NULL */
    bool are_tools_at_fault;     /* after compiling has failed; else the schema is */
};

/* Any thread may run it, and it may take long. Fails with EINVAL, or with ENOTSUP for a combination
 * that cannot be had. */
int turn_form_compile(struct turn_form *form, const struct model *model,
                      const struct turn_prompt *prompt, struct err *err);

/* A grammar may take megabytes. This frees it, for a turn that will have to wait: compile again. */
void turn_form_shed(struct turn_form *form);
void turn_form_fini(struct turn_form *form);

#endif
