/* One step of slow work, as the caller's progress callback sees it. */
#ifndef NTX_FRONTEND_HUB_PROGRESS_H
#define NTX_FRONTEND_HUB_PROGRESS_H

#include "frontend/hub/hub.h"

struct hub_step {
    const struct hub_options *options;
    const char *label;
    uint64_t total_bytes; /* 0 while only waiting */
};

/* Both fail with ECANCELED if the callback says so. */
int progress_report(const struct hub_step *progress, uint64_t done_bytes, struct err *err);
int progress_wait(const struct hub_step *progress, uint64_t done_bytes, unsigned wait_ms,
                  struct err *err);

#endif
