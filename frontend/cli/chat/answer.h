/* Has the model answer a conversation, and shows the answer as it comes: its text on standard
 * output, and its reasoning and speed on standard error. With --json it prints one object. */
#ifndef NTX_FRONTEND_CLI_CHAT_ANSWER_H
#define NTX_FRONTEND_CLI_CHAT_ANSWER_H

#include <jansson.h>
#include <stdbool.h>

#include "frontend/cli/options.h"
#include "frontend/cli/session.h"
#include "frontend/engine/turn/turn.h"
#include "shared/err.h"

/* The model's side of the conversation. */
struct answerer {
    struct session *session;
    const struct options *options;
    struct model *model;
    uint32_t n_answers;
    bool is_context_full; /* the last answer ended there */

    bool is_interrupted;  /* the loop's callbacks set it to end the answer under way */
    bool has_lost_output; /* standard output has failed, so there is no going on */
};

/* Connects, but does not wait for the weights. Call answerer_fini either way. */
int answerer_init(struct answerer *answerer, struct session *session, const struct options *options,
                  struct err *err);
void answerer_fini(struct answerer *answerer);

/* Fails with E2BIG, and both numbers, if the prompt leaves no room in the context. Call
 * turn_prompt_fini either way. */
int answerer_prepare(const struct answerer *answerer, json_t *messages, struct turn_prompt *prompt,
                     struct err *err);

/* Fails as that would if even the shortest message followed these. */
int answerer_check(const struct answerer *answerer, json_t *messages, struct err *err);

/* Appends the answer to `messages`, even if it fails midway, unless it ends before a word is said.
 * An interruption is no failure. */
int answerer_answer(struct answerer *answerer, const struct turn_prompt *prompt, json_t *messages,
                    struct err *err);

#endif
