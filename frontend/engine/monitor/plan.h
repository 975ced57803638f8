/* The worker's plan as JSON, and the figures that follow from it. */
#ifndef NTX_FRONTEND_ENGINE_MONITOR_PLAN_H
#define NTX_FRONTEND_ENGINE_MONITOR_PLAN_H

#include <jansson.h>

#include "shared/ipc/work_proto.h"

json_t *plan_json(const struct work_model *model);

/* The weights that one token of a mixture reads. */
uint64_t plan_token_bytes(const struct work_model *model);

/* Projected from the machine's rates, with the draft. */
double plan_decode_tok_s(const struct work_model *model);

#endif
