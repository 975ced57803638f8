/* A conversation to tokens, through a model's chat template. What users wrote never becomes a
 * control token, whatever the template does to it. Threads may share a template. */
#ifndef NTX_FRONTEND_TEXT_PROMPT_TEMPLATE_H
#define NTX_FRONTEND_TEXT_PROMPT_TEMPLATE_H

#include <jansson.h>
#include <stdbool.h>

#include "frontend/text/buffer.h"
#include "frontend/text/reply/form.h"
#include "frontend/text/span.h"
#include "frontend/text/tokenizer/tokenizer.h"
#include "frontend/text/tokens.h"
#include "shared/err.h"
#include "shared/model/gguf.h"

struct template;

/* Compiles the file at `path`, or if that is NULL the template in `gguf`. A model without one is
 * ENOENT, with a text that names --template. `gguf` may be freed afterwards; `tokenizer` must
 * outlive the result. With a path both may be NULL, and then only text can be rendered. */
struct template *template_new(const struct gguf *gguf, const struct tokenizer *tokenizer,
                              const char *path, struct err *err);
void template_free(struct template *template); /* accepts NULL */

struct span template_source(const struct template *template);

struct chat_prompt {
    struct buffer text;       /* what the template wrote, with nothing added */
    struct tokens tokens;     /* with exactly one BOS if the template or the vocabulary wants one */
    struct reply_start start; /* for the form of its answer */
};

/* `request` is the body of an OpenAI chat request, which is not changed. These keys are read and
 * checked, and the rest ignored; null counts as absent:
 *   messages                required
 *   tools                   left out if the list is empty or tool_choice is "none"
 *   chat_template_kwargs    more variables for the template
 *   reasoning_effort        passed on; "none" makes enable_thinking false, which is otherwise true
 *   add_generation_prompt   true unless given
 *   continue_final_message  the prompt ends within the last message (continuation.h)
 *   cache_salt              answers are replayed (replay.h) only to requests with the same
 * What the template would refuse or lose is put another way (history.h, writer.h). A fault of
 * the request, one that the template raises even so included, is EINVAL; a prompt past the limits
 * is E2BIG. `prompt` starts as {0}, and a failure leaves it so. */
int template_render(const struct template *template, const json_t *request,
                    struct chat_prompt *prompt, struct err *err);
void chat_prompt_fini(struct chat_prompt *prompt);

/* Appends only the text, in which no answer is replayed. */
int template_render_text(const struct template *template, const json_t *request,
                         struct buffer *text, struct err *err);

/* The same without putting anything another way, to show what the template itself does. */
int template_render_as_given(const struct template *template, const json_t *request,
                             struct buffer *text, struct err *err);

#endif
