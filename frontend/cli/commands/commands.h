/* The frontend's commands. Each prints its own results, and leaves its failure to main. */
#ifndef NTX_FRONTEND_CLI_COMMANDS_COMMANDS_H
#define NTX_FRONTEND_CLI_COMMANDS_COMMANDS_H

#include "frontend/cli/options.h"
#include "frontend/cli/session.h"
#include "shared/err.h"

/* One that a signal interrupts may still succeed, by printing what it has. */
typedef int command_fn(struct session *session, const struct options *options, struct err *err);

command_fn command_run, command_chat, command_serve, command_batch;
command_fn command_bench, command_perplexity, command_tokenize, command_template;
command_fn command_status, command_top, command_plan, command_replan;

/* The frontend's part of `ntx up`: waits for the weights and says where they are. */
command_fn command_up;

#endif
