/* Asks the worker and the tokenizer, which alone know what they support, about a model's headers.
 */
#ifndef NTX_FRONTEND_LAUNCHER_VET_H
#define NTX_FRONTEND_LAUNCHER_VET_H

#include "frontend/hub/hub.h"

/* Fails only for what this ntx can never run, and not for lack of memory or of a GPU. */
int vet_model(const struct hub_files *stubs, struct err *err);

/* The same for a model's stubs or its files, with just the reason as the error. */
int vet_support(const struct hub_files *stubs, struct err *err);

#endif
