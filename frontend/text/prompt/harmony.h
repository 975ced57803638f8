/* What gpt-oss's template would refuse of a request in OpenAI's form. */
#ifndef NTX_FRONTEND_TEXT_PROMPT_HARMONY_H
#define NTX_FRONTEND_TEXT_PROMPT_HARMONY_H

#include <jansson.h>

#include "frontend/text/buffer.h"

/* It refuses an answer that spells out a header, so one that explains harmony would end its
 * conversation. Such text stays text here, and this turns the test off. */
void harmony_adapt_source(struct buffer *source);

/* It joins a tool's description, and some defaults, to other strings, so they must be strings.
 * Returns a copy, or NULL for NULL. */
json_t *harmony_adapt_tools(const json_t *given);

#endif
