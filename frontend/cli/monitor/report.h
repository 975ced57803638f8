/* What the system did in an interval, for people. */
#ifndef NTX_FRONTEND_CLI_MONITOR_REPORT_H
#define NTX_FRONTEND_CLI_MONITOR_REPORT_H

#include "frontend/engine/monitor/usage.h"

void report_print(const struct usage *usage);

#endif
