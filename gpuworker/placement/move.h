/* Moves units between tiers until they are where a plan wants them. Loading is the first move. */
#ifndef NTX_GPUWORKER_PLACEMENT_MOVE_H
#define NTX_GPUWORKER_PLACEMENT_MOVE_H

#include "gpuworker/placement/home.h"
#include "gpuworker/progress.h"
#include "shared/ipc/work_proto.h"

struct move {
    struct pool *pool;
    struct link *link;
    size_t n_homes;
    struct home *homes;
    const enum work_tier *tiers; /* for each home */
    size_t ring_bytes;
    const struct progress *progress; /* in bytes */
};

/* Memory is given up before more is taken, and weights never change, so nothing is written back.
 * The device must be idle. After a failure each home holds its whole unit or nothing. */
int move_run(const struct move *move, struct err *err);

#endif
