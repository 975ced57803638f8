#include "tests/kernels/rig.h"

#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "gpuworker/backend/cpu.h"
#include "shared/model/half.h"
#include "shared/util.h"

#define ARENA_BYTES (32 * GIB)
#define STEP_BYTES (32 * MIB) /* of mapping, and of transfers */

enum { GUARD_BYTES = 4 * KERN_ALIGN };

struct guard {
    size_t at, size;
};

struct rig_memory {
    char *arena, *bounce;
    size_t used_bytes, mapped_bytes;
    struct guard *guards;
    size_t n_guards;
    struct backend_event *done;
};

void rig_require(const struct rig *rig, const char *what, bool succeeded) {
    if (succeeded) return;
    printf("%s: %s failed: %s\n", rig->name, what, rig->err.text);
    exit(1);
}

void *rig_require_new(const struct rig *rig, const char *what, void *made) {
    rig_require(rig, what, made != NULL);
    return made;
}

static struct backend *open_cuda(enum kern_matmul_mode matmul, struct err *err) {
#ifdef HAVE_CUDA
    struct backend *backend = backend_cuda_open(0, matmul, err);
    if (backend || err->code != ENODEV) return backend;
#else
    (void)matmul;
    err_format(err, ENODEV, "built without CUDA");
#endif
    printf("skipped: %s\n", err->text);
    exit(RIG_SKIP);
}

static struct backend *open_backend(const char *name, unsigned n_threads, struct err *err) {
    if (strcmp(name, "cpu") == 0) return backend_cpu_open(n_threads, err);
    if (strcmp(name, "portable") == 0) return backend_cpu_open_portable(n_threads, err);
    if (strcmp(name, "cuda") == 0) return open_cuda(KERN_MATMUL_AUTO, err);
    if (strcmp(name, "cuda-f16") == 0) return open_cuda(KERN_MATMUL_F16, err);
    if (strcmp(name, "cuda-int8") == 0) return open_cuda(KERN_MATMUL_INT8, err);
    err_format(err, EINVAL, "the back ends are cpu, portable, cuda, cuda-f16 and cuda-int8");
    return NULL;
}

struct rig *rig_open(const char *name, unsigned n_threads) {
    struct rig *rig = xcalloc(1, sizeof *rig);
    rig->name = name;
    rig->backend = rig_require_new(rig, "opening", open_backend(name, n_threads, &rig->err));
    rig->is_cpu = rig->backend->ops == &backend_cpu_ops;
    rig->rounding = rig->is_cpu ? RIG_CPU_ROUNDING : RIG_GPU_ROUNDING;

    struct rig_memory *m = rig->memory = xcalloc(1, sizeof *m);
    m->arena = RIG_NEW(rig, reserve, ARENA_BYTES);
    m->bounce = RIG_NEW(rig, host_alloc, STEP_BYTES);
    m->done =
        rig_require_new(rig, "event_new", rig->backend->ops->event_new(rig->backend, &rig->err));
    return rig;
}

void rig_close(struct rig *rig) {
    struct backend *b = rig->backend;
    struct rig_memory *m = rig->memory;
    rig_sync(rig);
    b->ops->event_free(b, m->done);
    b->ops->host_free(b, m->bounce);
    for (size_t at = 0; at < m->mapped_bytes; at += STEP_BYTES)
        b->ops->unmap(b, m->arena + at, STEP_BYTES);
    b->ops->unreserve(b, m->arena, ARENA_BYTES);
    b->ops->close(b);
    free(m->guards);
    free(m);
    free(rig);
}

void rig_sync(struct rig *rig) {
    RIG_DO(rig, record, BACKEND_COMPUTE, rig->memory->done);
    RIG_DO(rig, sync, rig->memory->done);
}

/* Appends `size` bytes of `host` to the arena, and poison up to `padded_size`. */
static void append(struct rig *rig, const char *host, size_t size, size_t padded_size) {
    struct rig_memory *m = rig->memory;
    for (; m->mapped_bytes < m->used_bytes + padded_size; m->mapped_bytes += STEP_BYTES)
        RIG_DO(rig, map, m->arena + m->mapped_bytes, STEP_BYTES);
    for (size_t at = 0; at < padded_size; at += STEP_BYTES) {
        size_t step = min_u64(STEP_BYTES, padded_size - at);
        size_t given = host ? min_u64(step, sub_or_zero(size, at)) : 0;
        if (given) memcpy(m->bounce, host + at, given);
        memset(m->bounce + given, RIG_POISON, step - given);
        RIG_DO(rig, upload, m->arena + m->used_bytes + at, m->bounce, step);
        rig_sync(rig);
    }
    m->guards = xrealloc(m->guards, m->n_guards + 1, sizeof *m->guards);
    m->guards[m->n_guards++] = (struct guard){m->used_bytes + size, padded_size - size};
    m->used_bytes += padded_size;
}

void *rig_put(struct rig *rig, const void *host, size_t size) {
    struct rig_memory *m = rig->memory;
    if (m->used_bytes == 0) append(rig, NULL, 0, GUARD_BYTES);
    void *device = m->arena + m->used_bytes;
    append(rig, host, size, round_up(size, KERN_ALIGN) + GUARD_BYTES);
    return device;
}

void *rig_get(struct rig *rig, const void *device, size_t size) {
    char *host = xcalloc(size + 1, 1);
    for (size_t at = 0; at < size; at += STEP_BYTES) {
        size_t step = min_u64(STEP_BYTES, size - at);
        RIG_DO(rig, download, rig->memory->bounce, (const char *)device + at, round_up(step, 4));
        rig_sync(rig);
        memcpy(host + at, rig->memory->bounce, step);
    }
    return host;
}

static bool guard_is_intact(struct rig *rig, size_t index) {
    struct guard guard = rig->memory->guards[index];
    size_t skew = guard.at % 4, at = 0;
    uint8_t *bytes = rig_get(rig, rig->memory->arena + guard.at - skew, guard.size + skew);
    while (at < guard.size && bytes[skew + at] == RIG_POISON) at++;
    free(bytes);
    if (at < guard.size)
        printf("  stray write %zu bytes past array %zu (the first is 1)\n", at, index);
    return at == guard.size;
}

bool rig_clear(struct rig *rig) {
    struct rig_memory *m = rig->memory;
    bool intact = true;
    for (size_t i = 0; i < m->n_guards; i++) intact &= guard_is_intact(rig, i);
    m->n_guards = m->used_bytes = 0;
    return intact;
}

uint64_t random_next(uint64_t *state) { /* SplitMix64 */
    uint64_t bits = *state += 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
}

float random_uniform(uint64_t *state) {
    return (float)(int32_t)(random_next(state) >> 40) * 0x1p-23f - 1;
}

float random_normal(uint64_t *state) {
    uint64_t bits = random_next(state);
    int sum = 0;
    for (int i = 0; i < 4; i++) sum += (int)(bits >> 16 * i & 0xffff) - 0x8000;
    return (float)sum * (1.7320508f / 0x10000);
}

float *random_normals(size_t count, float size, uint64_t *state) {
    float *values = xcalloc(count, sizeof *values);
    for (size_t i = 0; i < count; i++) values[i] = random_normal(state) * size;
    return values;
}

void verdict_add(struct verdict *v, size_t index, double got, double wanted, double tolerance) {
    v->n_checked++;
    v->error_squares += (got - wanted) * (got - wanted);
    v->wanted_squares += wanted * wanted;
    if ((isfinite(got) && fabs(got - wanted) <= tolerance) || v->n_bad++) return;
    v->first_bad = index;
    v->got = got;
    v->wanted = wanted;
    v->tolerance = tolerance;
}

bool verdict_passes(const struct verdict *v, const char *array, size_t width) {
    if (v->n_bad)
        printf(
            "  %s: %zu of %zu wrong, relative error %.2g; [%zu][%zu] is %.7g, not %.7g +- %.2g\n",
            array, v->n_bad, v->n_checked, sqrt(v->error_squares / v->wanted_squares),
            v->first_bad / width, v->first_bad % width, v->got, v->wanted, v->tolerance);
    return v->n_bad == 0;
}

bool same_bits(const char *what, const float *got, const float *wanted, size_t count) {
    for (size_t i = 0; i < count; i++) {
        if (float_bits(got[i]) == float_bits(wanted[i])) continue;
        printf("  %s: [%zu] is %.9g, not %.9g\n", what, i, got[i], wanted[i]);
        return false;
    }
    return true;
}
