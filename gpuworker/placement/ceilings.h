/* Measures what the link and the storage can do at best, with nothing else to wait for. */
#ifndef NTX_GPUWORKER_PLACEMENT_CEILINGS_H
#define NTX_GPUWORKER_PLACEMENT_CEILINGS_H

#include "gpuworker/placement/link.h"
#include "gpuworker/placement/pool.h"

/* Copies from pinned shared memory into `device`, whose contents are lost, in pieces of several
 * sizes and for about `seconds` each. Gives the best rate. The device must be idle. */
int ceiling_h2d(struct link *link, const struct pool_block *device, double seconds, double *gb_s,
                struct err *err);

/* Reads the largest source in order, past the page cache and with a deep queue, for about
 * `seconds`. */
int ceiling_storage(struct link *link, double seconds, double *gb_s, struct err *err);

#endif
