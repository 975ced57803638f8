/* Loading and launching kernels: the host side that all operations share. */
#ifndef NTX_KERNELS_CUDA_LAUNCH_CUH
#define NTX_KERNELS_CUDA_LAUNCH_CUH

#include "kernels/cuda/cuda.h"
#include "shared/util.h"

#include <string.h>

constexpr size_t MIN_SHARED_BYTES = 99 << 10;     /* that every supported card gives a block */
constexpr size_t RESERVED_SHARED_BYTES = 1 << 10; /* that CUDA adds to each block's */

struct launch_shape {
    dim3 grid;
    unsigned n_threads;
    size_t shared_bytes;
};

struct kernel_launch {
    const void *kernel;
    launch_shape shape;
    bool overlaps; /* it may start before the one before it has ended */
    size_t job_bytes;
};

/* A kernel that is launched must have been loaded, and must call await_inputs. */
int load_kernel(kern_cuda *gpu, const void *kernel, err *err);
int launch_kernel(kern_cuda *gpu, const void *kernel, launch_shape shape, const void *job,
                  size_t job_bytes, err *err);

template <class Job>
int launch(kern_cuda *gpu, void (*kernel)(Job), launch_shape shape, const Job &job, err *err) {
    return launch_kernel(gpu, (const void *)kernel, shape, &job, sizeof job, err);
}

/* While launches are held, an operation may join the one before it, by replacing that one's launch
 * with another that does both. This returns the last launch if it is still held, or NULL. */
const kernel_launch *held_launch(const kern_cuda *gpu, const void **job);
void replace_launch(kern_cuda *gpu, const void *kernel, launch_shape shape, const void *job,
                    size_t job_bytes);

/* Whether the last launch is held and of this kernel. If so, it is copied. */
template <class Job>
bool is_held(const kern_cuda *gpu, void (*kernel)(Job), launch_shape *shape, Job *job) {
    const void *held_job;
    const kernel_launch *held = held_launch(gpu, &held_job);
    if (!held || held->kernel != (const void *)kernel) return false;
    *shape = held->shape;
    memcpy(job, held_job, sizeof *job);
    return true;
}

template <class Job>
void relaunch(kern_cuda *gpu, void (*kernel)(Job), launch_shape shape, const Job &job) {
    replace_launch(gpu, (const void *)kernel, shape, &job, sizeof job);
}

template <class... Jobs>
int load_kernels(kern_cuda *gpu, err *err, void (*...kernels)(Jobs)) {
    return ((load_kernel(gpu, (const void *)kernels, err) < 0) || ...) ? -1 : 0;
}

/* What each file with kernels adds to kern_cuda_init and kern_cuda_scratch_bytes. */
int gemv_load(kern_cuda *gpu, err *err);
int gemv_long_load(kern_cuda *gpu, err *err);
int gemm_load(kern_cuda *gpu, err *err);
int matmul_load(kern_cuda *gpu, err *err);
int gemm_int8_load(kern_cuda *gpu, err *err);
int gemm_narrow_load(kern_cuda *gpu, err *err);
int gemm_stack_load(kern_cuda *gpu, err *err);
int route_load(kern_cuda *gpu, err *err);
int fetch_load(kern_cuda *gpu, err *err);
int expert_gemv_load(kern_cuda *gpu, err *err);
int expert_strips_load(kern_cuda *gpu, err *err);
int expert_token_load(kern_cuda *gpu, err *err);
int experts_load(kern_cuda *gpu, err *err);
int mix_load(kern_cuda *gpu, err *err);
int attention_load(kern_cuda *gpu, err *err);
int attention_short_load(kern_cuda *gpu, err *err);
int attention_sparse_load(kern_cuda *gpu, err *err);
int attention_wide_load(kern_cuda *gpu, err *err);
int indexer_load(kern_cuda *gpu, err *err);
int hyper_load(kern_cuda *gpu, err *err);
int ngram_load(kern_cuda *gpu, err *err);
int delta_steps_load(kern_cuda *gpu, err *err);
int delta_chunks_load(kern_cuda *gpu, err *err);
int capped_gating_load(kern_cuda *gpu, err *err);
int clip_load(kern_cuda *gpu, err *err);
int convolution_load(kern_cuda *gpu, err *err);
int depth_load(kern_cuda *gpu, err *err);
int compress_load(kern_cuda *gpu, err *err);
int select_load(kern_cuda *gpu, err *err);
int mhc_load(kern_cuda *gpu, err *err);
int delta_channels_load(kern_cuda *gpu, err *err);
int norm_load(kern_cuda *gpu, err *err);
int softcap_load(kern_cuda *gpu, err *err);
int top_load(kern_cuda *gpu, err *err);
int copy_load(kern_cuda *gpu, err *err);
size_t gemm_scratch_bytes(const kern_limits *limits);
size_t gemm_stack_scratch_bytes(const kern_limits *limits);
size_t route_scratch_bytes(const kern_limits *limits);
size_t experts_scratch_bytes(const kern_limits *limits);
size_t attention_scratch_bytes(const kern_limits *limits);
size_t select_scratch_bytes(const kern_limits *limits);
size_t indexer_scratch_bytes(const kern_limits *limits);
size_t delta_scratch_bytes(const kern_limits *limits);

#endif
