/* /set: the options that can change between two answers. */
#ifndef NTX_FRONTEND_CLI_CHAT_SETTINGS_H
#define NTX_FRONTEND_CLI_CHAT_SETTINGS_H

#include "frontend/cli/chat/answer.h"

int settings_show(const struct model *model, struct err *err);

/* `text` is "NAME VALUE", with an option's name or Ollama's. A failure changes nothing. */
int settings_change(struct answerer *answerer, struct span text, struct err *err);

#endif
