#include "gpuworker/io/fingerprint.h"

#include <nettle/sha2.h>
#include <nettle/version.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "gpuworker/io/reader.h"

/* Batch outputs hold these sums, so neither the samples nor their framing may change. */
enum { N_FIRST_SAMPLES = 128, N_LATER_SAMPLES = 16, SAMPLE_BYTES = 4096 };

static int add_samples(struct reader *reader, uint32_t source, uint64_t size_bytes, uint32_t count,
                       struct sha256_ctx *hash, struct err *err) {
    struct io_extent samples[N_FIRST_SAMPLES];
    for (uint32_t i = 0; i < count; i++) {
        uint64_t offset = size_bytes / count * i;
        samples[i] = (struct io_extent){source, offset, min_u64(SAMPLE_BYTES, size_bytes - offset)};
    }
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

static void finish(struct sha256_ctx *hash, uint8_t out[WORK_FINGERPRINT_BYTES]) {
    uint8_t sum[SHA256_DIGEST_SIZE];
#if NETTLE_VERSION_MAJOR >= 4
    sha256_digest(hash, sum);
#else
    sha256_digest(hash, sizeof sum, sum);
#endif
    memcpy(out, sum, WORK_FINGERPRINT_BYTES);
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
    struct sha256_ctx first, later;
    sha256_init(&first);
    sha256_init(&later);
    int status = add_samples(reader, 0, model_bytes(sources, header), N_FIRST_SAMPLES, &first, err);
    for (uint32_t i = 1; status == 0 && i < min_u64(n_shards, n_sources); i++)
        status = add_samples(reader, i, sources[i].size_bytes, N_LATER_SAMPLES, &later, err);
    reader_free(reader);
    finish(&first, fingerprint->first_shard);
    finish(&later, fingerprint->later_shards);
    return status;
}
