/* The worker's plan, for people. */
#ifndef NTX_FRONTEND_CLI_MONITOR_PLAN_H
#define NTX_FRONTEND_CLI_MONITOR_PLAN_H

#include "shared/ipc/work_proto.h"

void plan_print(const struct work_model *model);

#endif
