/* How long work says how far it has come, and learns that it should stop. */
#ifndef NTX_GPUWORKER_WEIGHTS_PROGRESS_H
#define NTX_GPUWORKER_WEIGHTS_PROGRESS_H

#include <errno.h>
#include <stdbool.h>
#include <stdint.h>

#include "shared/err.h"

struct progress {
    bool (*go_on)(void *context, uint64_t done, uint64_t total);
    void *context;
};

/* Fails with ECANCELED if the work should stop. */
static inline int progress_report(const struct progress *progress, uint64_t done, uint64_t total,
                                  struct err *err) {
    return progress->go_on(progress->context, done, total) ? 0
                                                           : err_set(err, ECANCELED, "cancelled");
}

#endif
