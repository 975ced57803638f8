/* What `ntx status` and `ntx top` show, for people and as JSON. */
#ifndef NTX_FRONTEND_CLI_MONITOR_REPORT_H
#define NTX_FRONTEND_CLI_MONITOR_REPORT_H

#include <jansson.h>

#include "frontend/cli/monitor/usage.h"

void report_print(const struct usage *usage);
json_t *report_json(const struct usage *usage);

#endif
