/* Where the weights are, for people and as JSON. */
#ifndef NTX_FRONTEND_CLI_MONITOR_PLAN_H
#define NTX_FRONTEND_CLI_MONITOR_PLAN_H

#include <jansson.h>

#include "shared/ipc/work_proto.h"

void plan_print(const struct work_model *model);
json_t *plan_json(const struct work_model *model);

#endif
