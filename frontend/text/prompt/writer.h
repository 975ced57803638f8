/* Writes tools and calls into the content of messages, in a style, for a template that does not.
 * The style's tags count as the template's own text, and nothing else does. Not for a style that
 * frames its messages. */
#ifndef NTX_FRONTEND_TEXT_PROMPT_WRITER_H
#define NTX_FRONTEND_TEXT_PROMPT_WRITER_H

#include <jansson.h>

#include "frontend/text/prompt/messages.h"
#include "frontend/text/reply/style.h"

/* Lists the tools, and shows how to call one, at the end of the leading system message. */
void writer_add_tools(struct messages *messages, const struct style *style, const json_t *tools);

void writer_add_calls(struct messages *messages, const struct style *style);

#endif
