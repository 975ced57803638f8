#include "gpuworker/weights/use_counts.h"

#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

#include "shared/log.h"
#include "shared/user_state.h"
#include "shared/util.h"

#define FIRST_LINE "ntx-use-counts 1\n"
#define SAVE_PERIOD_NS UINT64_C(60000000000)

enum {
    UNITS_PER_USE = 8,
    ASSUMED_TOKENS = 8, /* of uniform routing, so that a short record rules out no expert */
};

struct record {
    uint64_t id;
    uint32_t n_experts;

    /* In the file. */
    char first_line[sizeof FIRST_LINE - 1];
    uint16_t *counts; /* like the cache's `all` */
    uint64_t checksum;
};

/* FNV-1a's step, for a whole word. */
static uint64_t mix(uint64_t hash, uint64_t word) {
    return (hash ^ word) * UINT64_C(0x100000001b3);
}

/* Sizes and dates tell files apart at no cost, and a mistake would only make a start cold. A raw
 * drive has no date, so where the experts lie counts too. */
static uint64_t identify(const struct model *model, const struct io_client *io) {
    const struct io_source *first = io_sources(io, &(uint32_t){0});
    uint64_t id = mix(mix(UINT64_C(0xcbf29ce484222325), first->size_bytes), first->modified_ns);
    id = mix(mix(id, model_n_all_experts(model)),
             model->experts[model->n_leading_dense].tensors[0].extent.offset);
    return id ? id : 1;
}

/* Of no uses. The caller frees its counts. */
static struct record record_new(const struct model *model, const struct io_client *io) {
    uint32_t n_experts = model_n_all_experts(model);
    return (struct record){identify(model, io), n_experts,
                           .counts = xcalloc(n_experts, sizeof(uint16_t))};
}

static uint64_t checksum(const struct record *record) {
    uint64_t sum = record->id;
    for (uint32_t i = 0; i < record->n_experts; i++) sum = mix(sum, le16toh(record->counts[i]));
    return htole64(sum);
}

/* Returns whether all of it was read or written. It is written in place, since replacing a file
 * makes some file systems wait for the drive. */
static bool transfer(struct record *record, bool is_write) {
    char name[sizeof "experts/0123456789abcdef"];
    snprintf(name, sizeof name, "experts/%016" PRIx64, record->id);
    int fd = user_state_open(name, is_write ? O_WRONLY | O_CREAT : O_RDONLY);
    if (fd < 0) return false;
    struct iovec parts[] = {{record->first_line, sizeof record->first_line},
                            {record->counts, record->n_experts * sizeof *record->counts},
                            {&record->checksum, sizeof record->checksum}};
    ssize_t size_bytes = (is_write ? writev : readv)(fd, parts, ARRAY_SIZE(parts));
    close(fd);
    return (size_t)size_bytes == parts[0].iov_len + parts[1].iov_len + parts[2].iov_len;
}

static bool read_record(struct record *record) {
    return transfer(record, false) &&
           memcmp(record->first_line, FIRST_LINE, sizeof record->first_line) == 0 &&
           record->checksum == checksum(record);
}

static double uses_in(const struct record *record, uint32_t expert) {
    return (double)le16toh(record->counts[expert]) / UNITS_PER_USE;
}

struct miss_curve use_counts_misses(const struct model *model, const struct io_client *io) {
    struct record record = record_new(model, io);
    struct miss_curve curve = {0};
    if (read_record(&record)) {
        float *n_uses = xcalloc(record.n_experts, sizeof *n_uses);
        for (uint32_t i = 0; i < record.n_experts; i++) n_uses[i] = (float)uses_in(&record, i);
        curve = miss_curve_of(n_uses, record.n_experts);
        free(n_uses);
    }
    free(record.counts);
    return curve;
}

static void adopt(struct expert_cache *x, const struct record *record) {
    const struct model *model = x->layout.model;
    double n_assumed = (double)ASSUMED_TOKENS * model->n_choices / model->n_experts;
    for (uint32_t i = 0; i < x->n_all; i++) forecast_recall(&x->forecast, i, uses_in(record, i));
    for (uint32_t first = 0; first < x->n_all; first += model->n_experts) {
        double n_tokens = ASSUMED_TOKENS;
        for (uint32_t i = first; i < first + model->n_experts; i++)
            n_tokens += uses_in(record, i) / model->n_choices;
        for (uint32_t i = first; i < first + model->n_experts; i++)
            experts_assume_rate(x, &x->all[i], (uses_in(record, i) + n_assumed) / n_tokens);
    }
}

void use_counts_load(struct expert_cache *x) {
    struct record record = record_new(x->layout.model, x->transfers->io);
    x->keeps_uses = true;
    x->saved_ns = now_ns();
    if (read_record(&record)) {
        adopt(x, &record);
        log_debug("placing the experts by their earlier uses");
    }
    free(record.counts);
}

void use_counts_save(struct expert_cache *x) {
    if (!x->keeps_uses || !x->has_unsaved_uses) return;
    struct record record = record_new(x->layout.model, x->transfers->io);
    memcpy(record.first_line, FIRST_LINE, sizeof record.first_line);
    for (uint32_t i = 0; i < x->n_all; i++)
        record.counts[i] = htole16(
            (uint16_t)fmin(round(x->forecast.uses[i][SPAN_LONG] * UNITS_PER_USE), UINT16_MAX));
    record.checksum = checksum(&record);
    if (!transfer(&record, true))
        log_debug("cannot save the experts' use counts: %s", strerror(errno));
    free(record.counts);
    x->has_unsaved_uses = false;
    x->saved_ns = now_ns();
}

void use_counts_save_if_due(struct expert_cache *x) {
    if (x->has_unsaved_uses && now_ns() - x->saved_ns >= SAVE_PERIOD_NS) use_counts_save(x);
}
