/* Something that holds a model's bytes. Only the loop's thread may use one, except where noted. */
#ifndef NTX_IOSERVER_SOURCE_H
#define NTX_IOSERVER_SOURCE_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <uv.h>

#include "ioserver/region.h"
#include "ioserver/thread_pool.h"
#include "shared/err.h"
#include "shared/ipc/io_proto.h"

/* Aligned to IO_ALIGN in every way, and starting inside the source. All of `data` may be written,
 * also the part past the source's end. */
struct source_read {
    uint64_t offset;
    uint32_t size_bytes;
    uint8_t *data;
    uint64_t dma_address; /* of `data`, if its region is attached to the source */
    bool bypass_cache;
    bool is_checked_later;           /* by the caller, with check_unchanged */
    const atomic_bool *is_abandoned; /* once true, the source may skip the read and fail it */
    void (*on_done)(struct source_read *read, const struct err *failure); /* NULL on success */
};

struct source {
    const struct source_ops *ops;
    struct io_source info;
};

struct source_ops {
    /* A source is opened while the ioserver has its privileges, and started, with any threads that
     * it needs, once it has dropped them. */
    int (*start)(struct source *source, uv_loop_t *loop, struct err *err);

    /* Never blocks, and takes any number. Calls on_done exactly once, from the loop and never from
     * within this call, when nothing will write to `data` any more. */
    void (*submit)(struct source *source, struct source_read *read);

    /* Only a file has these. The first takes any alignment and any thread, and returns false rather
     * than wait for a drive. The second then vouches for what it read. The third lends a thread. */
    bool (*read_cached)(struct source *source, void *data, size_t size, uint64_t offset);
    int (*check_unchanged)(struct source *source, struct err *err);
    void (*run_aside)(struct source *source, struct thread_pool_job *job);

    /* Only a device that writes to regions by itself has these. They block; any thread may call
     * them. No read into a region may be unfinished when it is detached. */
    int (*attach)(struct source *source, struct region *region, struct err *err);
    void (*detach)(struct source *source, struct region *region);

    /* No read may be unfinished. If the source was started, the loop must run once more. */
    void (*close)(struct source *source);
};

#endif
