/* Moves units between tiers until they are where a plan wants them. Loading is the first move. */
#ifndef NTX_GPUWORKER_WEIGHTS_MOVE_H
#define NTX_GPUWORKER_WEIGHTS_MOVE_H

#include "gpuworker/plan/planner.h"
#include "gpuworker/weights/dense.h"
#include "gpuworker/weights/progress.h"

struct move {
    struct vram *vram;
    struct transfers *transfers;
    const struct plan *plan;
    struct dense *units;             /* one for each of its units */
    struct io_region *ring;          /* there afterwards just if the plan streams from storage */
    const struct progress *progress; /* in bytes; may be NULL */
};

bool move_is_needed(const struct move *move);

/* Memory is given up before more is taken, and weights never change, so nothing is written back.
 * The device must be idle. After a failure each memory holds the whole of a unit or nothing. */
int move_run(const struct move *move, struct err *err);

#endif
