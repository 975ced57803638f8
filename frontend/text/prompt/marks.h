/* Where the messages of a prompt begin. A later prompt is likely to part from it at such a place,
 * so a model with a recurrent state keeps a checkpoint there. */
#ifndef NTX_FRONTEND_TEXT_PROMPT_MARKS_H
#define NTX_FRONTEND_TEXT_PROMPT_MARKS_H

#include "frontend/text/prompt/template.h"

/* The first tokens that a template writes for a message, such as <|im_start|> and "user". */
struct opener {
    int32_t ids[2];
    uint32_t count; /* 0 if the template writes none */
};

struct openers {
    struct opener user, answer;
};

/* By rendering a short conversation. */
struct openers marks_find_openers(const struct template *template,
                                  const struct tokenizer *tokenizer);

/* Lengths of starts of `prompt`, rising: up to the first user's message, up to as many of the
 * latest as fit in `capacity`, which is at least 2, and up to the answer. Returns how many. */
uint32_t marks_find(const struct openers *openers, const struct tokens *prompt, uint32_t *marks,
                    uint32_t capacity);

#endif
