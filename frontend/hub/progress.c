#include "frontend/hub/progress.h"

#include <errno.h>
#include <poll.h>

enum { TICK_MS = 50 };

int progress_report(const struct hub_step *progress, uint64_t done_bytes, struct err *err) {
    const struct hub_options *o = progress->options;
    if (o->progress && !o->progress(o->context, progress->label, done_bytes, progress->total_bytes))
        return err_set(err, ECANCELED, "interrupted");
    return 0;
}

int progress_wait(const struct hub_step *progress, uint64_t done_bytes, unsigned wait_ms,
                  struct err *err) {
    for (unsigned waited_ms = 0; waited_ms < wait_ms; waited_ms += TICK_MS) {
        if (progress_report(progress, done_bytes, err) < 0) return -1;
        poll(NULL, 0, TICK_MS);
    }
    return 0;
}
