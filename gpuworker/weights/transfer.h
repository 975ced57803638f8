/* The way from shared memory to the device: regions that are pinned where that is allowed, and
 * counted copies out of them. */
#ifndef NTX_GPUWORKER_WEIGHTS_TRANSFER_H
#define NTX_GPUWORKER_WEIGHTS_TRANSFER_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#include "gpuworker/backend/backend.h"
#include "gpuworker/backend/stopwatch.h"
#include "gpuworker/io/client.h"

struct link {
    struct backend *backend;
    struct io_client *io;
    struct backend_event *idle;
    uint64_t pin_limit_bytes, pinned_bytes;
    bool has_said_unpinned;
    _Atomic uint64_t copied_bytes; /* any thread may read it */
};

struct host_region {
    struct io_region io;
    bool is_pinned;
};

int link_init(struct link *link, struct backend *backend, struct io_client *io,
              uint64_t pin_limit_bytes, struct err *err);
void link_fini(struct link *link);

/* As io_regions_new, in the form that this back end can pin. */
int link_regions_new(struct link *link, struct io_region *const *regions, size_t count,
                     struct err *err);

/* A region that cannot be pinned still works, through the driver's own bounce buffer. */
void link_pin(struct link *link, struct host_region *region);

/* One region, made and pinned. */
int link_region_new(struct link *link, struct host_region *region, size_t size_bytes,
                    struct err *err);

/* Accepts one that was never made. No copy from it may be under way. */
void link_region_free(struct link *link, struct host_region *region);

int link_copy(struct link *link, void *device, const void *host, size_t size, struct err *err);

/* The copies between these two are timed as one, and `copied` then stands for them. */
int link_begin(struct link *link, struct activity copy, struct err *err);
int link_end(struct link *link, struct backend_event *copied, struct err *err);

/* Blocks until `event` is done, which must be the last thing that the compute stream was given. */
int link_sync(struct link *link, struct backend_event *event, struct err *err);

/* Blocks until both streams are idle. */
int link_drain(struct link *link, struct err *err);

#endif
