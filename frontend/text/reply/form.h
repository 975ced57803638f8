/* The form that an answer is to take: where its prompt leaves the model, the tools that it may
 * call, and a schema for its content. A form gives each answer its parser (reply.h) and, if
 * anything has to be enforced, a grammar. It never changes, so answers may share it. */
#ifndef NTX_FRONTEND_TEXT_REPLY_FORM_H
#define NTX_FRONTEND_TEXT_REPLY_FORM_H

#include <jansson.h>
#include <stdbool.h>
#include <stdint.h>

#include "frontend/text/grammar/grammar.h"
#include "frontend/text/reply/style.h"
#include "frontend/text/tokenizer/tokenizer.h"
#include "shared/err.h"

struct markup;
struct replay;

/* What template_render says of the answer to its prompt. {0} is for a prompt that is no chat. */
struct reply_start {
    const struct style *style;
    enum reply_opening opening;
    /* Where an answer with calls is kept, and the prompt that it is kept under (replay.h). */
    struct replay *replay;
    uint64_t prompt_hash;
    size_t prompt_bytes;
};

/* Start from {0}. The form takes references to the JSON, and does not change it. */
struct reply_spec {
    const struct tokenizer *tokenizer; /* it and the template must outlive the form */
    struct reply_start start;

    /* OpenAI's list of {"function": {"name", "parameters", "strict"}}. With NULL nothing is a call.
     * The arguments of a strict tool always fit its parameters. */
    json_t *tools;
    json_t *allowed; /* a list of the names that may be called, or NULL for all */
    bool must_call;  /* the answer is one call and nothing else, held as a strict one is */
    bool one_call;   /* the answer ends where a second call would begin */

    /* The content is a value that fits this, unless the model calls a tool instead; or NULL. */
    json_t *schema;
};

enum reply_fault { REPLY_FAULT_TOOLS, REPLY_FAULT_SCHEMA };

struct reply_form;

/* Fails with EINVAL if a schema that has to be enforced cannot be, or if a call is required and no
 * tool is allowed. `fault`, unless NULL, then says which part of the spec is to blame. Without
 * tools and a schema it never fails. */
struct reply_form *reply_form_new(const struct reply_spec *spec, enum reply_fault *fault,
                                  struct err *err);
void reply_form_free(struct reply_form *form); /* accepts NULL */

/* For the generation, as long as the form lives. NULL if the model writes freely. */
const struct grammar *reply_form_grammar(const struct reply_form *form);

/* For the parser. */
const struct reply_spec *reply_form_spec(const struct reply_form *form);
const struct markup *reply_form_markup(const struct reply_form *form);

/* False if the tool is strict and the arguments do not fit. The grammar holds a call that begins as
 * its style says; one that was read more forgivingly has only this check. */
bool reply_form_accepts(const struct reply_form *form, const json_t *function,
                        struct span arguments);

#endif
