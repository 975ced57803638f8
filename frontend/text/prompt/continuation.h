/* A last message that the model is to go on with. The template renders it as a finished one, with a
 * mark after its text, and the output is cut at the mark. So the message is opened, and its
 * reasoning closed, in whatever way the template does that. */
#ifndef NTX_FRONTEND_TEXT_PROMPT_CONTINUATION_H
#define NTX_FRONTEND_TEXT_PROMPT_CONTINUATION_H

#include <jansson.h>

#include "frontend/text/jinja/jinja.h"
#include "frontend/text/reply/style.h"

/* NULL unless the request has continue_final_message; else the request to render in its place,
 * which the caller releases. A message that has only reasoning is continued there, as `opening`
 * tells. */
json_t *continuation_mark(const json_t *request, enum reply_opening *opening);

/* Fails with EINVAL if the template has left the mark out. */
int continuation_cut(struct jinja_output *output, struct err *err);

#endif
