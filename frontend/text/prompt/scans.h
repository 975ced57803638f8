/* For each call, gpt-oss's and Gemma 4's templates go through all other messages to find one. So an
 * agent's conversation takes quadratic time, and passes the limit of steps at 2,000 rounds. */
#ifndef NTX_FRONTEND_TEXT_PROMPT_SCANS_H
#define NTX_FRONTEND_TEXT_PROMPT_SCANS_H

#include "frontend/text/buffer.h"

/* Changes those loops in a template's source to look only where that message can be. The template
 * writes the same text, and its lines keep their numbers. */
void scans_shorten(struct buffer *source);

#endif
