/* Brings the units that are not resident through a staging ring on the device, in the order of a
 * pass and without end: the next pass's first units arrive while this one finishes.
 *
 * There is no thread. Copies run ahead on their own stream, as far as the ring has room, and a
 * ticket and an event for each unit keep them and the kernels out of each other's way. The calling
 * thread blocks only when a unit has yet to come from storage. */
#ifndef NTX_GPUWORKER_WEIGHTS_RING_H
#define NTX_GPUWORKER_WEIGHTS_RING_H

#include "gpuworker/weights/dense.h"

struct ring;

/* Streams those of `units` that need it; there must be some. `staging` must hold the
 * largest of them twice, and `read_ring` is needed if any is not in RAM. */
struct ring *ring_new(struct transfers *transfers, const struct dense *units, size_t n_units,
                      const struct vram_block *staging, const struct io_region *read_ring,
                      struct err *err);

/* Discards what was fetched ahead. The device must be idle. */
void ring_free(struct ring *ring);

/* The next unit's address, good for what the compute stream is given until ring_release. */
const uint8_t *ring_acquire(struct ring *ring, const struct dense *dense, struct err *err);
int ring_release(struct ring *ring, struct err *err);

/* Starts whatever reads and copies can start now. */
int ring_pump(struct ring *ring, struct err *err);

/* transfers_sync, keeping storage busy meanwhile. */
int ring_sync(struct ring *ring, struct backend_event *event, struct err *err);

#endif
