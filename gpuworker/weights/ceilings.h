/* Measures what the link and the storage can do at best, with nothing else to wait for. */
#ifndef NTX_GPUWORKER_WEIGHTS_CEILINGS_H
#define NTX_GPUWORKER_WEIGHTS_CEILINGS_H

#include "gpuworker/weights/transfer.h"
#include "gpuworker/weights/vram.h"

#define CEILING_H2D_S 0.25 /* enough for a steady figure */

/* Copies from `from`, or from a region of its own if that is NULL, into `device`, whose contents
 * are lost. It tries pieces of several sizes for about `seconds` each, and gives the best rate. The
 * device must be idle. */
int ceiling_h2d(struct transfers *transfers, const struct io_region *from,
                const struct vram_block *device, double seconds, double *gb_s, struct err *err);

/* Reads the largest source in order into `ring`, or into a region of its own if that is NULL, past
 * the page cache and for about 3 seconds. */
int ceiling_storage(struct io_client *io, const struct io_region *ring, double *gb_s,
                    struct err *err);

#endif
