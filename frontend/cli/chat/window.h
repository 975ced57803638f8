/* The part of a conversation that the model sees: the system message, and the latest turns that fit
 * the context. The conversation itself stays whole. */
#ifndef NTX_FRONTEND_CLI_CHAT_WINDOW_H
#define NTX_FRONTEND_CLI_CHAT_WINDOW_H

#include "frontend/cli/chat/answer.h"

/* Start from {0}, and again whenever earlier messages are removed or replaced. */
struct window {
    size_t n_left_out; /* of the oldest messages after the system message */
};

/* Leaves out more turns if there is little room for an answer, or if `needs_room`, and says so.
 * Otherwise as answerer_prepare; a failure leaves the window as it was. */
int window_prepare(struct window *window, const struct answerer *answerer, json_t *messages,
                   bool needs_room, struct turn_prompt *prompt, struct err *err);

/* Fails unless the template takes these messages, and their system message leaves room for more. */
int window_check(const struct answerer *answerer, json_t *messages, struct err *err);

#endif
