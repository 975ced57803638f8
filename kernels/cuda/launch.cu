#include "kernels/cuda/launch.cuh"

#include <errno.h>
#include <initializer_list>

#include "kernels/cuda/graphs.cuh"

static int check(cudaError_t status, const char *what, err *err) {
    if (status == cudaSuccess) return 0;
    cudaGetLastError();
    if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction)
        return err_set(err, ENOTSUP,
                       "this build has no kernels for the card; configure it again with the "
                       "card's compute capability in --with-cuda-arch");
    return err_set(err, EIO, "cannot %s a GPU kernel: %s", what, cudaGetErrorString(status));
}

int load_kernel(kern_cuda *gpu, const void *kernel, err *err) {
    cudaFuncAttributes has;
    if (check(cudaFuncGetAttributes(&has, kernel), "load", err) < 0) return -1;
    gpu->stack_bytes = max_u64(gpu->stack_bytes, has.localSizeBytes);
    /* It is the code that counts: a new card may be running what was compiled for an old one. */
    if (has.ptxVersion < 90) gpu->can_overlap = false;

    /* Kernels can share a multiprocessor only if they divide its memory alike. */
    cudaError_t status = cudaFuncSetAttribute(
        kernel, cudaFuncAttributePreferredSharedMemoryCarveout, cudaSharedmemCarveoutMaxShared);
    if (status == cudaSuccess)
        status = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                      (int)(gpu->block_shared_bytes - has.sharedSizeBytes));
    return check(status, "load", err);
}

cudaError_t launch_now(const kern_cuda *gpu, const kernel_launch &launch, const void *job) {
    cudaLaunchAttribute overlap = {};
    overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    overlap.val.programmaticStreamSerializationAllowed = 1;

    cudaLaunchConfig_t config = {};
    config.gridDim = launch.shape.grid;
    config.blockDim = launch.shape.n_threads;
    config.dynamicSmemBytes = launch.shape.shared_bytes;
    config.stream = (cudaStream_t)gpu->stream;
    config.attrs = &overlap;
    config.numAttrs = launch.overlaps;

    void *arguments[] = {const_cast<void *>(job)};
    return cudaLaunchKernelExC(&config, launch.kernel, arguments);
}

int launch_kernel(kern_cuda *gpu, const void *kernel, launch_shape shape, const void *job,
                  size_t job_bytes, err *err) {
    kernel_launch launch = {kernel, shape, gpu->can_overlap && gpu->follows_operation, job_bytes};
    gpu->follows_operation = true;
    gpu->written_states = nullptr;
    gpu->has_just_routed = false;
    return check(gpu->is_holding ? graphs_hold(gpu, launch, job) : launch_now(gpu, launch, job),
                 "launch", err);
}

void kern_cuda_hold(kern_cuda *gpu) {
    gpu->is_holding = true;
}

int kern_cuda_submit(kern_cuda *gpu, err *err) {
    gpu->is_holding = false;
    return check(graphs_submit(gpu), "launch", err);
}

int kern_cuda_fence(kern_cuda *gpu, err *err) {
    gpu->follows_operation = false;
    return check(graphs_submit(gpu), "launch", err);
}

static __global__ void idle() {}

/* By default each thread that the card can hold gets 1 KiB, 250 MiB in all on an H100. The first
 * launch then waits for all queued copies, so it had better be now. */
static int allocate_stacks(const kern_cuda *gpu, err *err) {
    cudaStream_t stream = (cudaStream_t)gpu->stream;
    if (check(cudaDeviceSetLimit(cudaLimitStackSize, gpu->stack_bytes), "load", err) < 0 ||
        check(cudaLaunchKernel((const void *)idle, 1, 1, nullptr, 0, stream), "launch", err) < 0)
        return -1;
    return check(cudaStreamSynchronize(stream), "run", err);
}

int kern_cuda_init(kern_cuda *gpu, void *stream, err *err) {
    int device;
    cudaDeviceProp card;
    if (check(cudaGetDevice(&device), "load", err) < 0 ||
        check(cudaGetDeviceProperties(&card, device), "load", err) < 0)
        return -1;

    *gpu = {};
    gpu->stream = stream;
    gpu->graphs = graphs_new();
    gpu->can_overlap = true;
    gpu->n_multiprocessors = card.multiProcessorCount;
    gpu->block_shared_bytes = card.sharedMemPerBlockOptin;
    gpu->multiprocessor_shared_bytes = card.sharedMemPerMultiprocessor;
    for (auto load : {gemv_load,
                      gemv_long_load,
                      gemm_load,
                      matmul_load,
                      gemm_int8_load,
                      gemm_narrow_load,
                      gemm_stack_load,
                      route_load,
                      fetch_load,
                      expert_gemv_load,
                      expert_strips_load,
                      expert_token_load,
                      experts_load,
                      mix_load,
                      attention_load,
                      attention_short_load,
                      attention_sparse_load,
                      attention_wide_load,
                      indexer_load,
                      hyper_load,
                      ngram_load,
                      delta_steps_load,
                      delta_chunks_load,
                      capped_gating_load,
                      clip_load,
                      convolution_load,
                      depth_load,
                      compress_load,
                      select_load,
                      mhc_load,
                      delta_channels_load,
                      norm_load,
                      softcap_load,
                      top_load,
                      copy_load})
        if (load(gpu, err) < 0) return -1;
    return allocate_stacks(gpu, err);
}

void kern_cuda_fini(kern_cuda *gpu) {
    graphs_free(gpu->graphs);
}

size_t kern_cuda_scratch_bytes(const kern_limits *limits) {
    size_t most = 0;
    for (auto bytes : {gemm_scratch_bytes, gemm_stack_scratch_bytes, route_scratch_bytes,
                       experts_scratch_bytes, attention_scratch_bytes, indexer_scratch_bytes,
                       select_scratch_bytes, delta_scratch_bytes})
        most = max_u64(most, bytes(limits));
    return round_up(most, KERN_ALIGN);
}
