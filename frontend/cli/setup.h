/* What several commands derive from the options and the model before they start. */
#ifndef NTX_FRONTEND_CLI_SETUP_H
#define NTX_FRONTEND_CLI_SETUP_H

#include <stdint.h>

#include "frontend/cli/options.h"
#include "frontend/engine/model.h"
#include "frontend/server/models/instance.h"
#include "shared/err.h"

/* The worker's model, with the options as its defaults. They must outlive it. */
struct model *setup_model(struct client *client, const struct options *options, struct err *err);

/* The same for one of several. Its context is the options. */
instance_open_fn setup_listed_model;

/* Between turns: changes those of the model's defaults for which `options` has a value. */
int setup_change(struct model *model, const struct options *options, struct err *err);

/* For the template, from --chat-template-kwargs and the options for reasoning: an object, which the
 * caller releases. Fails with OUTCOME_USAGE. */
json_t *setup_variables(const struct options *options, struct err *err);

struct spec_settings setup_speculation(const struct options *options);

/* Each value comes from its option, else the model's header, else the default. */
int setup_sampling(const struct options *options, const struct gguf *header,
                   struct sampler_params *params, struct err *err);

/* Fails unless the context holds `n_tokens`. The error continues the sentence that `need` begins,
 * and gives the cure. */
int setup_check_context(const struct client *client, const struct options *options,
                        uint64_t n_tokens, const char *need, struct err *err);

#endif
