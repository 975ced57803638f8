/* Brings the units that are not resident through a staging ring on the device, in the order of a
 * pass and without end: the next pass's first units arrive while this one finishes.
 *
 * There is no thread. Copies run ahead on their own stream, as far as the ring has room, and two
 * events for each unit keep them and the kernels out of each other's way. The calling thread blocks
 * only when a unit has yet to come from storage. */
#ifndef NTX_GPUWORKER_WEIGHTS_RING_H
#define NTX_GPUWORKER_WEIGHTS_RING_H

#include "gpuworker/weights/residency.h"

struct stream;

/* Streams those of `homes` that need it; there must be some. `staging` must hold the
 * largest of them twice, and `ring` is needed if any is not in RAM. */
struct stream *stream_new(struct link *link, const struct home *homes, size_t n_homes,
                          const struct vram_block *staging, const struct io_region *ring,
                          struct err *err);

/* Discards what was fetched ahead. The device must be idle. */
void stream_free(struct stream *stream);

/* The next unit's address, good for what the compute stream is given until stream_release. */
const uint8_t *stream_acquire(struct stream *stream, const struct home *home, struct err *err);
int stream_release(struct stream *stream, struct err *err);

/* Starts whatever reads and copies can start now. */
int stream_pump(struct stream *stream, struct err *err);

/* link_sync, keeping storage busy meanwhile. */
int stream_sync(struct stream *stream, struct backend_event *event, struct err *err);

#endif
