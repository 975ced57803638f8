/* Brings the units that are not resident through a staging ring on the device, in the order of a
 * pass and without end: the next pass's first units arrive while this one finishes.
 *
 * There is no thread. Copies run ahead on their own stream, as far as the ring has room, and a
 * ticket and an event for each unit keep them and the kernels out of each other's way. The calling
 * thread blocks only when a unit has yet to come from storage.
 *
 * The ring is no deeper when there is a draft: a byte fetched ahead saves PCIe no more than the
 * resident byte that it would displace. */
#ifndef NTX_GPUWORKER_WEIGHTS_STAGING_H
#define NTX_GPUWORKER_WEIGHTS_STAGING_H

#include "gpuworker/weights/dense.h"

struct staging;

/* Streams those of `units` that need it; there must be some. `memory` must hold the
 * largest of them twice, and `read_ring` is needed if any is not in RAM. */
struct staging *staging_new(struct transfers *transfers, const struct dense *units, size_t n_units,
                            const struct vram_block *memory, const struct io_region *read_ring,
                            struct err *err);

/* Discards what was fetched ahead. The device must be idle. */
void staging_free(struct staging *staging);

/* The next unit's address, good for what the compute stream is given until staging_release. */
const uint8_t *staging_acquire(struct staging *staging, const struct dense *dense, struct err *err);
int staging_release(struct staging *staging, struct err *err);

/* Starts whatever reads and copies can start now. */
int staging_pump(struct staging *staging, struct err *err);

/* transfers_sync, keeping storage busy meanwhile. */
int staging_sync(struct staging *staging, struct backend_event *event, struct err *err);

#endif
