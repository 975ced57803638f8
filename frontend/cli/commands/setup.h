/* What several commands derive from the options and the model before they start. */
#ifndef NTX_FRONTEND_CLI_COMMANDS_SETUP_H
#define NTX_FRONTEND_CLI_COMMANDS_SETUP_H

#include <stdint.h>

#include "frontend/cli/options.h"
#include "frontend/engine/client.h"
#include "frontend/engine/sampler.h"
#include "frontend/text/tokenizer/tokenizer.h"
#include "shared/err.h"

/* The tokenizer of the worker's model. */
struct tokenizer *setup_tokenizer(const struct client *client, const struct gguf *header,
                                  struct err *err);

/* Each value comes from its option, else the model's header, else the default. */
int setup_sampling(const struct options *options, const struct gguf *header,
                   struct sampler_params *params, struct err *err);

/* Fails unless the context holds `n_tokens`. The error continues the sentence that `need` begins,
 * and gives the cure. */
int setup_check_context(const struct client *client, const struct options *options,
                        uint64_t n_tokens, const char *need, struct err *err);

#endif
