/* Lark's grammars, as OpenAI's custom tools have them. One in which no rule leads back to itself
 * describes a regular language, so it becomes a regular expression (regex.h) by putting each rule's
 * definition in place of its name. */
#ifndef NTX_FRONTEND_TEXT_GRAMMAR_LARK_H
#define NTX_FRONTEND_TEXT_GRAMMAR_LARK_H

#include "frontend/text/buffer.h"
#include "shared/err.h"

/* Appends an expression that matches just the whole texts of the rule `start`. Fails with EINVAL,
 * naming the line. A fault within one of its /expressions/ shows only when the result is parsed. */
int lark_to_regex(struct span grammar, struct buffer *out, struct err *err);

/* The same for a lone expression in Lark's dialect. */
void lark_whole_regex(struct span expression, struct buffer *out);

#endif
