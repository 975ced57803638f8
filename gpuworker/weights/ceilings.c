#include "gpuworker/weights/ceilings.h"

#include <math.h>

#include "gpuworker/plan/planner.h"
#include "shared/util.h"

#define REGION_BYTES (256 * MIB) /* beyond most processors' caches */

enum { N_READS = PLAN_RING_SLOTS };

static uint64_t deadline_ns(double seconds) {
    return now_ns() + (uint64_t)(seconds * 1e9);
}

static int time_copies(struct transfers *transfers, const struct io_region *from,
                       const struct vram_block *to, size_t piece_bytes, double seconds,
                       double *gb_s, struct err *err) {
    struct backend *b = transfers->backend;
    size_t size = min_u64(from->size_bytes, to->size_bytes);
    uint64_t start_ns = now_ns(), end_ns = deadline_ns(seconds), total_bytes = 0;
    do { /* four rounds at a time, so that waiting for their end hardly counts */
        for (int round = 0; round < 4; round++, total_bytes += size)
            for (size_t at = 0; at < size; at += piece_bytes)
                if (b->ops->copy(b, to->data + at, from->data + at, min_u64(piece_bytes, size - at),
                                 err) < 0)
                    return -1;
        if (transfers_drain(transfers, err) < 0) return -1;
    } while (now_ns() < end_ns);
    *gb_s = fmax(*gb_s, (double)total_bytes / (double)(now_ns() - start_ns));
    return 0;
}

int ceiling_h2d(struct transfers *transfers, const struct io_region *from,
                const struct vram_block *device, double seconds, double *gb_s, struct err *err) {
    struct host_region own = {0};
    int result = from ? 0
                      : transfers_region_new(transfers, &own,
                                             min_u64(device->size_bytes, REGION_BYTES), err);
    *gb_s = 0;
    for (size_t piece_bytes = 4 * MIB; result == 0 && piece_bytes <= REGION_BYTES; piece_bytes *= 8)
        result =
            time_copies(transfers, from ? from : &own.io, device, piece_bytes, seconds, gb_s, err);
    transfers_region_free(transfers, &own);
    return result;
}

static uint32_t largest_source(const struct io_client *io, uint64_t *size_bytes) {
    uint32_t count, largest = 0;
    const struct io_source *sources = io_sources(io, &count);
    for (uint32_t i = 1; i < count; i++)
        if (sources[i].size_bytes > sources[largest].size_bytes) largest = i;
    *size_bytes = sources[largest].size_bytes;
    return largest;
}

enum { READING_S = 3 };

/* A read that ends is replaced at once, until the time is up. */
static int time_reads(struct io_client *io, const struct io_region *ring, double *gb_s,
                      struct err *err) {
    uint64_t source_bytes;
    struct io_read read = {
        .source = largest_source(io, &source_bytes), .region = ring, .bypass_cache = true};
    source_bytes = round_up(source_bytes, IO_ALIGN);
    read.size_bytes = min_u64(ring->size_bytes / N_READS, source_bytes);

    struct io_read reads[N_READS];
    uint64_t start_ns = now_ns(), end_ns = deadline_ns(READING_S), n_sent = 0, n_done = 0;
    do {
        for (; n_sent < N_READS || (n_sent - n_done < N_READS && now_ns() < end_ns); n_sent++) {
            read.offset = n_sent % (source_bytes / read.size_bytes) * read.size_bytes;
            read.at = n_sent % N_READS * read.size_bytes;
            reads[n_sent % N_READS] = read;
            if (io_submit(io, &reads[n_sent % N_READS], err) < 0) return -1;
        }
        if (io_wait(io, &reads[n_done++ % N_READS], err) < 0) return -1;
    } while (n_done < n_sent);
    *gb_s = (double)(n_done * read.size_bytes) / (double)(now_ns() - start_ns);
    return 0;
}

int ceiling_storage(struct io_client *io, const struct io_region *ring, double *gb_s,
                    struct err *err) {
    if (ring) return time_reads(io, ring, gb_s, err);
    struct io_region own = {.size_bytes = (size_t)N_READS * IO_MAX_READ_BYTES};
    if (io_regions_new(io, &(struct io_region *){&own}, 1, false, err) < 0) return -1;
    int result = time_reads(io, &own, gb_s, err);
    io_region_free(io, &own);
    return result;
}
