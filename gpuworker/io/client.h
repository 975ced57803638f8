/* The worker's end of the channel to the ioserver: its sources, regions of shared memory, and reads
 * from the one into the other. One thread uses a client, except where noted. After any failure
 * other than of io_regions_new or an optional source, every later call fails with the same error.
 */
#ifndef NTX_GPUWORKER_IO_CLIENT_H
#define NTX_GPUWORKER_IO_CLIENT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/socket.h>

#include "shared/err.h"
#include "shared/ipc/io_proto.h"

struct io_region {
    uint8_t *data; /* NULL while there is no region */
    size_t size_bytes;
    uint32_t id;
};

/* The caller's, and must stay in place until it is done. It may have any size, and may end past the
 * end of the source by less than IO_ALIGN. */
struct io_read {
    uint32_t source;
    uint64_t offset, size_bytes;
    const struct io_region *region;
    size_t at;
    bool bypass_cache; /* O_DIRECT if the source allows it, whatever its method: for measuring */
    bool is_done;      /* set by io_poll */
    /* The client's own. */
    const struct io_gather *gather; /* or NULL */
    struct io_read *next;
    uint64_t sent_bytes, done_bytes;
};

struct io_client;

struct io_client *io_connect(const char *address, struct err *err);
void io_close(struct io_client *io); /* forgets unfinished reads; free the regions first */

const struct io_source *io_sources(const struct io_client *io, uint32_t *count);

/* For files that the worker can do without. From now on, a read that fails in source `first` or a
 * later one ends like any other, with arbitrary bytes. Only io_check_source tells of it. */
void io_make_optional(struct io_client *io, uint32_t first);
int io_check_source(const struct io_client *io, uint32_t source, struct err *err);

/* What the ioserver could still reserve when the client connected: MemAvailable, or the room in its
 * cgroup if that is less. */
uint64_t io_memory_available(const struct io_client *io);

/* Any thread may call these four. */
int io_socket(const struct io_client *io); /* only to watch for the ioserver's hang-up */
struct ucred io_peer(const struct io_client *io);
int io_trace_ring_fd(const struct io_client *io);   /* the ioserver's, or -1 */
uint64_t io_read_bytes(const struct io_client *io); /* finished so far */

/* Makes a region of each `size_bytes`, all or none, and blocks until they are reserved and mapped;
 * the ioserver reserves them in parallel, and reads go on meanwhile. The mappings are read-only
 * unless `writable`, which is for drivers that cannot pin read-only memory. */
int io_regions_new(struct io_client *io, struct io_region *const *regions, size_t count,
                   bool writable, struct err *err);

/* Unmaps it and waits until the ioserver has let go of the memory. Accepts one that was never made.
 * No read into it may be unfinished, unless the client has failed. */
void io_region_free(struct io_client *io, struct io_region *region);

/* Never blocks. Reads start in the order submitted, and any number may wait. */
int io_submit(struct io_client *io, struct io_read *read, struct err *err);

/* The same for rows of a table. Of `read`, the caller fills in only the source and the region. */
int io_submit_gather(struct io_client *io, struct io_read *read, const struct io_gather *gather,
                     struct err *err);

/* Collects finished reads and sends waiting ones. If nothing has arrived, it first waits for up to
 * `timeout_us`, or without limit if that is negative. */
int io_poll(struct io_client *io, int64_t timeout_us, struct err *err);

/* Polls until `read` is done. */
int io_wait(struct io_client *io, const struct io_read *read, struct err *err);

/* The ring for reads that the device starts. It is made at the first call, and lasts as long as the
 * client. If the client fails, so does the ring. */
struct io_ring *io_ring_of(struct io_client *io, struct err *err);

/* Around a pass. After the second, nothing more is written for the ring's requests. */
int io_ring_start(struct io_client *io, struct err *err);
int io_ring_stop(struct io_client *io, struct err *err);

/* Fails the ring, now or when it is made, so that no device waits for it. Any thread may call it.
 */
void io_ring_abandon(struct io_client *io);

#endif
