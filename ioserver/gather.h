/* Reads many small rows of a table for one request (IO_GATHER). Only the loop's thread may use it.
 *
 * A row that is in the page cache is copied at once. For any other, the source reads whole blocks
 * into the region's window, from which the row is cut. Each copy is a system call, so a prompt's
 * many rows are first shared among threads, each of which stops at one that is not cached. */
#ifndef NTX_IOSERVER_GATHER_H
#define NTX_IOSERVER_GATHER_H

#include "ioserver/source.h"

/* The caller's, until on_done. */
struct gather_request {
    struct source *source;
    const struct region *region;
    struct io_gather rows;
    const atomic_bool *is_abandoned; /* once true, the rest may be skipped, and fail */
    void (*on_done)(struct gather_request *request, const struct err *failure);
};

int gather_check(const struct gather_request *request, struct err *err);

/* For a request that has passed that. It calls on_done once, maybe before it returns. */
void gather_start(uv_loop_t *loop, struct gather_request *request);

#endif
