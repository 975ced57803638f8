/* What the system did in an interval, as JSON. */
#ifndef NTX_FRONTEND_ENGINE_MONITOR_REPORT_H
#define NTX_FRONTEND_ENGINE_MONITOR_REPORT_H

#include <jansson.h>

#include "frontend/engine/monitor/usage.h"

json_t *report_json(const struct usage *usage);

/* For those who have no business with this machine's processes and users. */
json_t *report_json_without_processes(const struct usage *usage);

#endif
