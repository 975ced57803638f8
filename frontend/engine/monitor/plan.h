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

/* The same for a model that reads from storage, if it had a drive twice as fast. */
double plan_tok_s_with_faster_drive(const struct work_model *model);

static inline bool plan_reads_storage(const struct work_model *model) {
    return model->enough_ram.ram_bytes > 0;
}

#endif
