#include "gpuworker/io/reader.h"

#include <stdlib.h>
#include <string.h>

enum { READER_BYTES = 1 << 20, READER_MAX_READS = READER_BYTES / IO_ALIGN };

struct reader {
    struct io_client *io;
    struct io_region region;
    struct io_extent pieces[READER_MAX_READS];
    struct io_read reads[READER_MAX_READS];
};

int io_submit_extent(struct io_client *io, struct io_read *read, struct io_extent extent,
                     const struct io_region *region, size_t at, struct err *err) {
    struct io_extent aligned = io_extent_aligned(extent);
    *read = (struct io_read){.source = aligned.source,
                             .offset = aligned.offset,
                             .size_bytes = aligned.size_bytes,
                             .region = region,
                             .at = at};
    return io_submit(io, read, err);
}

struct reader *reader_new(struct io_client *io, struct err *err) {
    struct reader *reader = xcalloc(1, sizeof *reader);
    reader->io = io;
    reader->region.size_bytes = READER_BYTES;
    if (io_regions_new(io, &(struct io_region *){&reader->region}, 1, false, err) == 0)
        return reader;
    free(reader);
    return NULL;
}

void reader_free(struct reader *reader) {
    if (!reader) return;
    io_region_free(reader->io, &reader->region);
    free(reader);
}

int reader_gather(struct reader *reader, const struct io_extent *extents, size_t count, void *out,
                  struct err *err) {
    const struct io_extent *end = extents + count;
    uint64_t sent_bytes = 0; /* of *extents */
    while (extents < end) {
        size_t n_reads = 0;
        for (size_t at = 0; at < READER_BYTES && extents < end; n_reads++) {
            struct io_extent piece = io_extent_piece(*extents, sent_bytes, READER_BYTES - at);
            struct io_read *read = &reader->reads[n_reads];
            if (io_submit_extent(reader->io, read, piece, &reader->region, at, err) < 0) return -1;
            reader->pieces[n_reads] = piece;
            at += read->size_bytes;
            sent_bytes += piece.size_bytes;
            if (sent_bytes == extents->size_bytes) extents++, sent_bytes = 0;
        }
        for (size_t i = 0; i < n_reads; i++) {
            if (io_wait(reader->io, &reader->reads[i], err) < 0) return -1;
            size_t at = reader->reads[i].at + io_extent_lead(reader->pieces[i]);
            out = mempcpy(out, reader->region.data + at, reader->pieces[i].size_bytes);
        }
    }
    return 0;
}

struct header_source {
    struct reader *reader;
    uint32_t source;
};

static int read_header_bytes(void *context, void *buffer, uint64_t offset, size_t size,
                             struct err *err) {
    const struct header_source *from = context;
    struct io_extent extent = {from->source, offset, size};
    return reader_gather(from->reader, &extent, 1, buffer, err);
}

struct gguf *reader_read_gguf(struct reader *reader, uint32_t source, struct err *err) {
    uint32_t n_sources;
    uint64_t size_bytes = io_sources(reader->io, &n_sources)[source].size_bytes;
    return gguf_read(read_header_bytes, &(struct header_source){reader, source}, size_bytes, err);
}
