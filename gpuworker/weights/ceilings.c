#include "gpuworker/weights/ceilings.h"

#include <math.h>
#include <string.h>

#include "gpuworker/plan/planner.h"

#define REGION_BYTES (256 * MIB) /* beyond most processors' caches */

/* A probe of storage outlasts the start of the reads and a turn of another process on the core. It
 * reads no more than this part of the source, so that a small model starts no later for it. */
#define PROBE_S 0.5
enum { PROBE_DIVISOR = 16 };

/* Where it starts. A header may just have been written, and reading it would then wait for
 * writeback. Far beyond, a raw drive may hold no model. */
#define PAST_HEADER_BYTES (32 * MIB)

enum { N_READS = PLAN_RING_SLOTS, N_BLOCK_READS = IO_MAX_IN_FLIGHT };

/* Those in flight may end in any order, so they must be a small part of a count. */
enum { LEAST_TIMED_READS = 8 * N_READS };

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
    struct io_region own = {0};
    int result = from ? 0
                      : transfers_region_new(transfers, &own,
                                             min_u64(device->size_bytes, REGION_BYTES), err);
    *gb_s = 0;
    for (size_t piece_bytes = 4 * MIB; result == 0 && piece_bytes <= REGION_BYTES; piece_bytes *= 8)
        result =
            time_copies(transfers, from ? from : &own, device, piece_bytes, seconds, gb_s, err);
    transfers_region_free(transfers, &own);
    return result;
}

uint32_t ceiling_largest_source(const struct io_client *io, uint64_t *size_bytes) {
    uint32_t count, largest = 0;
    const struct io_source *sources = io_sources(io, &count);
    for (uint32_t i = 1; i < count; i++)
        if (sources[i].size_bytes > sources[largest].size_bytes) largest = i;
    *size_bytes = sources[largest].size_bytes;
    return largest;
}

struct stretch {
    double seconds;
    uint64_t from_bytes, most_bytes;
    uint64_t
        scatter_bytes; /* the reads are spread over so many from there; or 0 if they are in order */
    bool is_probe;
    uint32_t depth; /* reads at a time, if not N_READS */
};

/* Counted in reads. Multiples of the golden ratio, modulo 1, are spread evenly. */
static uint64_t place_of(struct stretch stretch, uint64_t size_bytes, uint64_t n_earlier) {
    if (!stretch.scatter_bytes) return stretch.from_bytes / size_bytes + n_earlier;
    double along = fmod(0.6180339887 * (double)n_earlier, 1);
    return (stretch.from_bytes + (uint64_t)(along * (double)stretch.scatter_bytes)) / size_bytes;
}

struct tally {
    uint64_t n_done, time_ns;
};

/* A drive that has rested may be faster at first: a virtual one spends the allowance that it has
 * saved up. So a probe leaves out its first half, unless the rest is too short to be timed. */
static double reads_per_ns(struct tally start, struct tally half, struct tally end) {
    if (half.n_done > 0 && end.n_done - half.n_done >= LEAST_TIMED_READS) start = half;
    return (double)(end.n_done - start.n_done) / (double)(end.time_ns - start.time_ns);
}

/* A read that ends is replaced at once, until the time or the bytes are up. */
static int time_reads(struct io_client *io, const struct io_region *ring, struct stretch stretch,
                      double *gb_s, struct err *err) {
    uint64_t source_bytes, depth = stretch.depth ? stretch.depth : N_READS;
    struct io_read read = {
        .source = ceiling_largest_source(io, &source_bytes), .region = ring, .bypass_cache = true};
    source_bytes = round_up(source_bytes, IO_ALIGN);
    read.size_bytes = min_u64(ring->size_bytes / depth, source_bytes);

    struct io_read reads[N_BLOCK_READS];
    uint64_t n_places = source_bytes / read.size_bytes,
             n_most = stretch.most_bytes / read.size_bytes;
    uint64_t start_ns = now_ns(), end_ns = deadline_ns(stretch.seconds), n_sent = 0, n_done = 0;
    struct tally half = {0};
    do {
        for (; n_sent < depth || (n_sent - n_done < depth && n_sent < n_most && now_ns() < end_ns);
             n_sent++) {
            read.offset = place_of(stretch, read.size_bytes, n_sent) % n_places * read.size_bytes;
            read.at = n_sent % depth * read.size_bytes;
            reads[n_sent % depth] = read;
            if (io_submit(io, &reads[n_sent % depth], err) < 0) return -1;
        }
        if (io_wait(io, &reads[n_done++ % depth], err) < 0) return -1;
        if (stretch.is_probe && 2 * n_done <= n_most && 2 * now_ns() <= start_ns + end_ns)
            half = (struct tally){n_done, now_ns()};
    } while (n_done < n_sent);
    *gb_s = (double)read.size_bytes *
            reads_per_ns((struct tally){0, start_ns}, half, (struct tally){n_done, now_ns()});
    return 0;
}

static bool is_all_zero(const struct io_region *region) {
    return region->data[0] == 0 &&
           memcmp(region->data, region->data + 1, region->size_bytes - 1) == 0;
}

/* Into a region of its own, of that size. */
static int time_own_reads(struct io_client *io, size_t size_bytes, struct stretch stretch,
                          double *gb_s, struct err *err) {
    struct io_region own = {.size_bytes = size_bytes};
    if (io_regions_new(io, &(struct io_region *){&own}, 1, false, err) < 0) return -1;
    int result = time_reads(io, &own, stretch, gb_s, err);
    if (result == 0 && stretch.is_probe && is_all_zero(&own)) *gb_s = 0;
    io_region_free(io, &own);
    return result;
}

int ceiling_storage(struct io_client *io, const struct io_region *ring, double seconds,
                    double *gb_s, struct err *err) {
    struct stretch whole = {seconds, .most_bytes = UINT64_MAX};
    if (ring) return time_reads(io, ring, whole, gb_s, err);
    return time_own_reads(io, (size_t)N_READS * IO_MAX_READ_BYTES, whole, gb_s, err);
}

int ceiling_storage_blocks(struct io_client *io, double *blocks_s, struct err *err) {
    struct stretch whole = {PROBE_S, .most_bytes = UINT64_MAX, .depth = N_BLOCK_READS};
    ceiling_largest_source(io, &whole.scatter_bytes);
    double gb_s = 0;
    int result = time_own_reads(io, (size_t)N_BLOCK_READS * IO_ALIGN, whole, &gb_s, err);
    *blocks_s = 1e9 * gb_s / IO_ALIGN;
    return result;
}

/* Where the last of the experts in that source ends, or 0. */
static uint64_t end_of_experts(const struct model *model, uint32_t source) {
    uint64_t end = 0;
    for (uint32_t layer = model->n_leading_dense; layer < model->n_expert_rows; layer++) {
        const struct expert_row *row = &model->experts[layer];
        if (row->tensors->extent.source == source)
            end =
                max_u64(end, row->tensors->extent.offset + model->n_experts * row->stride_bytes[0]);
    }
    return end;
}

int ceiling_probe_storage(struct io_client *io, const struct model *model, double *gb_s,
                          struct err *err) {
    uint64_t source_bytes;
    uint32_t source = ceiling_largest_source(io, &source_bytes);
    uint64_t matrix_bytes =
        model->n_experts ? model->experts[model->n_leading_dense].stride_bytes[0] : 0;
    uint64_t queue_bytes = max_u64(CEILING_PROBE_BYTES, N_READS * min_u64(matrix_bytes, MIB));
    queue_bytes = round_up(min_u64(source_bytes, queue_bytes), (uint64_t)N_READS * IO_ALIGN);
    uint64_t part_bytes = source_bytes / PROBE_DIVISOR;
    struct stretch part = {PROBE_S, min_u64(part_bytes, PAST_HEADER_BYTES),
                           .most_bytes = part_bytes, .is_probe = true};
    part.scatter_bytes = sub_or_zero(end_of_experts(model, source), part.from_bytes);
    return time_own_reads(io, queue_bytes, part, gb_s, err);
}

/* The best of several tries, since noise only ever adds time. */
static int time_launches(struct transfers *transfers, uint8_t *device, int count, double *best_s,
                         struct err *err) {
    enum { N_TRIES = 16 };
    struct backend *b = transfers->backend;
    *best_s = INFINITY;
    for (int n_tried = 0; n_tried < N_TRIES; n_tried++) {
        uint64_t start_ns = now_ns();
        for (int i = 0; i < count; i++)
            if (b->ops->move(b, device, device + KERN_ALIGN, sizeof(float), err) < 0) return -1;
        if (b->ops->record(b, BACKEND_COMPUTE, transfers->idle, err) < 0 ||
            b->ops->sync(b, transfers->idle, err) < 0)
            return -1;
        *best_s = fmin(*best_s, 1e-9 * (double)(now_ns() - start_ns));
    }
    return 0;
}

int ceiling_launches(struct transfers *transfers, const struct vram_block *device,
                     struct rates *rates, struct err *err) {
    enum { N_QUEUED = 64 };
    double all_s;
    if (time_launches(transfers, device->data, 1 + N_QUEUED, &all_s, err) < 0 ||
        time_launches(transfers, device->data, 1, &rates->round_trip_s, err) < 0)
        return -1;
    rates->launch_s = fmax(all_s - rates->round_trip_s, 0) / N_QUEUED;
    return 0;
}

int ceiling_cpu(struct backend *cpu, uint64_t most_bytes, double *gb_s, struct err *err) {
    enum { N_COLS = 4096, N_TRIES = 3 };
    size_t row_bytes = quant_bytes(QUANT_Q4_K, N_COLS);
    uint32_t n_rows = (uint32_t)(min_u64(most_bytes, REGION_BYTES / 2) / row_bytes) + 1;
    struct kern_limits limits = {.n_tokens = 1, .n_cols = N_COLS, .n_rows = n_rows};
    size_t x_at = round_up(n_rows * row_bytes, KERN_ALIGN), y_at = x_at + sizeof(float) * N_COLS;
    size_t scratch_at = round_up(y_at + sizeof(float) * n_rows, KERN_ALIGN);

    struct vram memory = {cpu, .limit_bytes = UINT64_MAX};
    struct vram_block block = {0};
    int result = vram_alloc(&memory, &block, scratch_at + cpu->ops->scratch_bytes(&limits), err);
    /* Pages that were never written are all the same page. */
    if (result == 0) memset(block.data, 0, x_at);
    *gb_s = 0;
    for (int n_tried = 0; result == 0 && n_tried < N_TRIES; n_tried++) {
        struct kern_matmul op = {.n_tokens = 1,
                                 .n_cols = N_COLS,
                                 .x = (const float *)(block.data + x_at),
                                 .n_matrices = 1,
                                 .w = {{block.data, QUANT_Q4_K, n_rows}},
                                 .y = {(float *)(block.data + y_at)},
                                 .scratch = block.data + scratch_at};
        uint64_t start_ns = now_ns();
        result = cpu->ops->matmul(cpu, &op, err);
        *gb_s = fmax(*gb_s, (double)x_at / (double)max_u64(now_ns() - start_ns, 1));
    }
    vram_release(&memory, &block);
    return result;
}
