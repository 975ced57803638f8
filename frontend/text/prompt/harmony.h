/* What gpt-oss's template would refuse or lose of a request in OpenAI's form. Nothing that the
 * template's variables share with the request is changed. */
#ifndef NTX_FRONTEND_TEXT_PROMPT_HARMONY_H
#define NTX_FRONTEND_TEXT_PROMPT_HARMONY_H

#include <jansson.h>

#include "frontend/text/buffer.h"

/* It refuses an answer that spells out a header, so one that explains harmony would end its
 * conversation. Such text stays text here, and this turns the test off. */
void harmony_adapt_source(struct buffer *source);

/* It joins a tool's description, and some defaults, to other strings, so they must be strings. */
void harmony_adapt_tools(json_t *variables);

/* It writes only the first call of a message, and gives each result the name of the last call. So
 * each call gets a message of its own, which its result follows. */
void harmony_split_calls(json_t *variables);

#endif
