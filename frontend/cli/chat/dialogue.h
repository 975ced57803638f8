/* A conversation at the terminal: messages, answers and the commands that start with a slash. */
#ifndef NTX_FRONTEND_CLI_CHAT_DIALOGUE_H
#define NTX_FRONTEND_CLI_CHAT_DIALOGUE_H

#include <jansson.h>

#include "frontend/cli/chat/answer.h"
#include "shared/err.h"

/* Goes on with `messages` until the user ends it. Fails only if nothing more can be answered. */
int dialogue_run(struct answerer *answerer, json_t *messages, struct err *err);

#endif
