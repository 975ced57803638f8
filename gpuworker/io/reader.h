/* Byte ranges with any alignment, and small reads of them into private memory: headers, norms and
 * rows of the embedding table. */
#ifndef NTX_GPUWORKER_IO_READER_H
#define NTX_GPUWORKER_IO_READER_H

#include <stddef.h>
#include <stdint.h>

#include "gpuworker/io/client.h"
#include "shared/model/gguf.h"
#include "shared/util.h"

struct io_extent {
    uint32_t source;
    uint64_t offset, size_bytes;
};

/* What must be read to get `extent`, which starts io_extent_lead bytes into it. */
static inline struct io_extent io_extent_aligned(struct io_extent extent) {
    uint64_t start = round_down(extent.offset, IO_ALIGN);
    uint64_t end = round_up(extent.offset + extent.size_bytes, IO_ALIGN);
    return (struct io_extent){extent.source, start, end - start};
}

static inline size_t io_extent_lead(struct io_extent extent) {
    return extent.offset % IO_ALIGN;
}

/* The part of `extent` from `skip_bytes` on whose aligned read fits in `room_bytes`. */
static inline struct io_extent io_extent_piece(struct io_extent extent, uint64_t skip_bytes,
                                               size_t room_bytes) {
    extent.offset += skip_bytes;
    extent.size_bytes =
        min_u64(extent.size_bytes - skip_bytes, room_bytes - io_extent_lead(extent));
    return extent;
}

/* Starts the aligned read of `extent` into `region` from `at` on. */
int io_submit_extent(struct io_client *io, struct io_read *read, struct io_extent extent,
                     const struct io_region *region, size_t at, struct err *err);

struct reader;

struct reader *reader_new(struct io_client *io, struct err *err);
void reader_free(struct reader *reader);

/* Puts the extents one after the other into `out`, with many reads in flight. Blocks. */
int reader_gather(struct reader *reader, const struct io_extent *extents, size_t count, void *out,
                  struct err *err);

/* The header of that source. Blocks. */
struct gguf *reader_read_gguf(struct reader *reader, uint32_t source, struct err *err);

#endif
