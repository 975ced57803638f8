/* A back end under test, with device arrays between guard bytes. An error from the back end itself
 * ends the program, since a GPU stays broken after one. */
#ifndef NTX_TESTS_KERNELS_RIG_H
#define NTX_TESTS_KERNELS_RIG_H

#include "gpuworker/backend/backend.h"

enum { RIG_POISON = 0xff, RIG_SKIP = 77 }; /* the poison is a NaN as a half and as a float */

/* The relative error of one term of a sum, as a standard deviation. A GPU may round both
 * factors and a scale to halves, each by at most 2^-11 and so by 2^-11 / sqrt(3) on average.
 * The CPU keeps floats, and 2^16 roundings of up to 2^-24 in one sum stay below 2^-17. */
#define RIG_GPU_ROUNDING 0x1p-11
#define RIG_CPU_ROUNDING 0x1p-17

struct rig {
    const char *name;
    struct backend *backend;
    struct err err;
    bool is_cpu;
    bool is_quick;   /* the run is limited to what a race checker gets through */
    double rounding; /* one of the two above */
    struct rig_memory *memory;
};

/* `name` is cpu, portable or cuda, or cuda-f16 or cuda-int8 to force that path for batches. Exits
 * with RIG_SKIP if this build or machine lacks it. */
struct rig *rig_open(const char *name, unsigned n_threads);
void rig_close(struct rig *rig);

/* Calls a fallible operation of the back end: RIG_DO(rig, matmul, &op). */
#define RIG_DO(rig, op, ...)                                                                       \
    rig_require(rig, #op, (rig)->backend->ops->op((rig)->backend, __VA_ARGS__, &(rig)->err) >= 0)
#define RIG_NEW(rig, op, ...)                                                                      \
    rig_require_new(rig, #op, (rig)->backend->ops->op((rig)->backend, __VA_ARGS__, &(rig)->err))
void rig_require(const struct rig *rig, const char *what, bool succeeded);
void *rig_require_new(const struct rig *rig, const char *what, void *made);

/* A device array that holds a copy of `host`, or poison if that is NULL. Lives until rig_clear. */
void *rig_put(struct rig *rig, const void *host, size_t size);

/* Waits for the compute stream and returns a copy, which the caller frees. */
void *rig_get(struct rig *rig, const void *device, size_t size);
void rig_sync(struct rig *rig);

/* Drops all arrays. Returns false, and says where, if something was written outside them. */
bool rig_clear(struct rig *rig);

/* The same numbers on every run, from any seed. */
uint64_t random_next(uint64_t *state);
float random_uniform(uint64_t *state); /* from -1 to 1 */
float random_normal(uint64_t *state);  /* nearly: it ends at 3.5 */
float *random_normals(size_t count, float size,
                      uint64_t *state); /* normal; the caller frees them */

/* Collects the differences between an array and its reference. */
struct verdict {
    size_t n_checked, n_bad, first_bad;
    double got, wanted, tolerance; /* at first_bad */
    double error_squares, wanted_squares;
};
void verdict_add(struct verdict *v, size_t index, double got, double wanted, double tolerance);

/* Returns whether all was well, and prints what was not, taking the array as [token][width]. */
bool verdict_passes(const struct verdict *v, const char *array, size_t width);
bool same_bits(const char *what, const float *got, const float *wanted, size_t count);

#endif
