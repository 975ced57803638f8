/* Names the bottleneck, and what would help. */
#ifndef NTX_FRONTEND_ENGINE_MONITOR_VERDICT_H
#define NTX_FRONTEND_ENGINE_MONITOR_VERDICT_H

#include "frontend/engine/monitor/usage.h"

struct verdict {
    /* "storage", "link", "cpu", "compute", "frontend", "loading" or "idle" */
    const char *bottleneck;
    char sentence[384];
};

struct verdict verdict_on(const struct usage *usage);

/* "GPU", or "CPU" where that computes everything. */
const char *verdict_device(const struct work_model *model);

#endif
