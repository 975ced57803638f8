#include "gpuworker/io/fingerprint.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "gpuworker/io/reader.h"
#include "shared/sha256.h"

/* Batch outputs hold these sums, so neither the samples nor their framing may change. */
enum { N_SPREAD_SAMPLES = 128, SAMPLE_BYTES = 4096 };

static int add_samples(struct reader *reader, const struct io_extent *samples, uint32_t count,
                       struct sha256_ctx *hash, struct err *err) {
    uint8_t *bytes = xcalloc(count, SAMPLE_BYTES), *next = bytes;
    int status = reader_gather(reader, samples, count, bytes, err);
    for (uint32_t i = 0; i < count; next += samples[i++].size_bytes) {
        char frame[32];
        int size = snprintf(frame, sizeof frame, "%u %u ", i, (unsigned)samples[i].size_bytes);
        sha256_update(hash, (size_t)size, (const uint8_t *)frame);
        sha256_update(hash, samples[i].size_bytes, next);
    }
    free(bytes);
    return status;
}

static int add_spread(struct reader *reader, uint64_t size_bytes, struct sha256_ctx *hash,
                      struct err *err) {
    struct io_extent samples[N_SPREAD_SAMPLES];
    for (uint32_t i = 0; i < N_SPREAD_SAMPLES; i++) {
        uint64_t offset = size_bytes / N_SPREAD_SAMPLES * i;
        samples[i] = (struct io_extent){0, offset, min_u64(SAMPLE_BYTES, size_bytes - offset)};
    }
    return add_samples(reader, samples, N_SPREAD_SAMPLES, hash, err);
}

/* The part of each tensor that is in one block of the file with its middle. */
static int add_tensors(struct reader *reader, uint32_t source, const struct gguf *header,
                       struct sha256_ctx *hash, struct err *err) {
    size_t count;
    const struct gguf_tensor *tensors = gguf_tensors(header, &count);
    struct io_extent *samples = xcalloc(count, sizeof *samples);
    uint32_t n_samples = 0;
    for (const struct gguf_tensor *t = tensors; t && t < tensors + count; t++) {
        uint64_t block = round_down(t->offset + t->size_bytes / 2, SAMPLE_BYTES);
        uint64_t start = max_u64(block, t->offset);
        uint64_t end = min_u64(block + SAMPLE_BYTES, t->offset + t->size_bytes);
        if (end > start) samples[n_samples++] = (struct io_extent){source, start, end - start};
    }
    int status = add_samples(reader, samples, n_samples, hash, err);
    free(samples);
    return status;
}

/* A raw drive goes on past the model, whose file would end with its last tensor's padding. */
static uint64_t model_bytes(const struct io_source *source, const struct gguf *header) {
    enum { USUAL_ALIGNMENT = 32 };
    if (strcmp(source->method, "vfio") != 0) return source->size_bytes;
    size_t count;
    const struct gguf_tensor *tensors = gguf_tensors(header, &count);
    uint64_t end = 1;
    for (size_t i = 0; i < count; i++)
        end = max_u64(end, tensors[i].offset + tensors[i].size_bytes);
    return min_u64(round_up(end, USUAL_ALIGNMENT), source->size_bytes);
}

int fingerprint_take(struct io_client *io, const struct gguf *header,
                     struct work_fingerprint *fingerprint, struct err *err) {
    uint32_t n_sources, n_shards = 1;
    if (gguf_get_u32(header, "split.count", &n_shards, err) < 0) return -1;
    const struct io_source *sources = io_sources(io, &n_sources);
    struct reader *reader = reader_new(io, err);
    if (!reader) return -1;
    struct sha256_ctx spread, tensors;
    sha256_init(&spread);
    sha256_init(&tensors);
    int status = add_spread(reader, model_bytes(sources, header), &spread, err);
    if (status == 0) status = add_tensors(reader, 0, header, &tensors, err);
    for (uint32_t i = 1; status == 0 && i < min_u64(n_shards, n_sources); i++) {
        struct gguf *shard = reader_read_gguf(reader, i, err);
        status = shard ? add_tensors(reader, i, shard, &tensors, err) : -1;
        gguf_free(shard);
    }
    reader_free(reader);
    sha256_take(&spread, fingerprint->first_shard, WORK_FINGERPRINT_BYTES);
    sha256_take(&tensors, fingerprint->tensors, WORK_FINGERPRINT_BYTES);
    return status;
}
