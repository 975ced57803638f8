/* Serves the ring of shared/ipc/io_ring.h, for one pass of one peer. Nothing in the ring is
 * trusted. Only the loop's thread may use it. */
#ifndef NTX_IOSERVER_DEVICE_RING_H
#define NTX_IOSERVER_DEVICE_RING_H

#include <stdbool.h>
#include <uv.h>

#include "shared/ipc/io_proto.h"

struct device_ring;
struct ring_read;

/* None of these is called from within a call below that the owner makes, but for on_stopped. */
struct ring_owner {
    /* Checks an IO_READ and starts it. If that succeeds, device_ring_on_read must follow. */
    int (*read)(struct ring_owner *owner, const struct io_request *request, struct ring_read *read,
                struct err *err);
    /* The ring has failed for the peer's fault. The owner must still stop it. */
    void (*on_nonsense)(struct ring_owner *owner, const struct err *why);
    /* The ring is gone. `failure` is that of the first read that failed, or NULL. */
    void (*on_stopped)(struct ring_owner *owner, const struct err *failure);
};

/* Serves the requests that come after the first `n_earlier`. */
struct device_ring *device_ring_start(uv_loop_t *loop, struct io_ring *memory, uint32_t n_earlier,
                                      struct ring_owner *owner);

void device_ring_on_read(struct ring_read *read, uint32_t size_bytes, const struct err *failure);

/* Starts no more reads, and stops once those under way have ended. It may be called again. With
 * `fails`, the device is told to wait for nothing. */
void device_ring_stop(struct device_ring *ring, bool fails);

#endif
