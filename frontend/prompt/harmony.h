/* What gpt-oss's template would refuse or lose of a request in OpenAI's form. Both functions
 * replace members of the template's variables, and change nothing that those share with the
 * request. */
#ifndef NTX_FRONTEND_PROMPT_HARMONY_H
#define NTX_FRONTEND_PROMPT_HARMONY_H

#include <jansson.h>

/* It joins a tool's description, and some defaults, to other strings, so they must be strings. */
void harmony_adapt_tools(json_t *variables);

/* It writes only the first call of a message, and gives each result the name of the last call. So
 * each call gets a message of its own, which its result follows. */
void harmony_split_calls(json_t *variables);

#endif
