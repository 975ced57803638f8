/* gpt-oss and Inkling answer in a series of messages, each with a header that says what it is:
 *
 *   <|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>{}<|call|>
 *   <|message_model|>f<|content_invoke_tool_json|>{"name":"f","args":{}}<|end_message|>
 */
#ifndef NTX_FRONTEND_TEXT_REPLY_HEADERS_H
#define NTX_FRONTEND_TEXT_REPLY_HEADERS_H

#include "frontend/text/reply/calls.h"
#include "frontend/text/reply/cursor.h"
#include "frontend/text/reply/reply.h"

/* Moves past a header, if there is one, and returns REPLY_REASONING, REPLY_CONTENT or, with `call`
 * begun, REPLY_CALL. A header that was cut off is dropped. */
enum reply_kind header_read(struct call *call, struct cursor *cursor);

/* In a message's body: whether the next one begins here. Moves past a tag that ends the body, or
 * that means nothing in it. */
bool header_is_next(const struct markup *markup, struct cursor *cursor);

#endif
