/* The steps of mHC. Latency limits them, and memory bandwidth for a prompt. */
#include "kernels/cuda/device.cuh"
#include "kernels/cuda/launch.cuh"

namespace {

constexpr int N_WARPS = 16, N_THREADS = N_WARPS * WARP;

/* A block takes a token. Sinkhorn's iteration is one thread's, and the other warps read meanwhile.
 */
KERNEL(N_THREADS, 2)
void weigh_and_read(JOB(kern_mhc) op) {
    __shared__ float warp_squares[N_WARPS];
    uint32_t count = KERN_MHC_STREAMS * op.n_cols, lane = threadIdx.x % WARP;
    auto x = (const float4 *)(op.streams + (size_t)blockIdx.x * count);
    await_inputs();
    float squares = 0;
#pragma unroll 4
    for (uint32_t i = threadIdx.x; i < count / 4; i += N_THREADS) {
        float4 four = x[i];
        squares += four.x * four.x + four.y * four.y + four.z * four.z + four.w * four.w;
    }
    squares = lanes_sum(squares);
    if (lane == 0) warp_squares[threadIdx.x / WARP] = squares;
    __syncthreads();
    float factor = rsqrtf(lanes_sum(lane < N_WARPS ? warp_squares[lane] : 0) / count + op.norm_eps);
    if (threadIdx.x == 0) mhc_weigh_reading(&op, blockIdx.x, factor);
    __syncthreads();

    if (threadIdx.x == 0) mhc_weigh_writing(&op, blockIdx.x, factor);
    if (threadIdx.x < WARP) return;
    for (uint32_t col = threadIdx.x - WARP; col < op.n_cols; col += N_THREADS - WARP)
        mhc_column(&op, blockIdx.x, col);
}

/* The grid is [part of a row][token]. */
KERNEL(N_THREADS, 2)
void mix_columns(JOB(kern_mhc) op) {
    uint32_t col = blockIdx.y * N_THREADS + threadIdx.x;
    await_inputs();
    if (col < op.n_cols) mhc_column(&op, blockIdx.x, col);
}

} // namespace

int mhc_load(kern_cuda *gpu, err *err) {
    return load_kernels(gpu, err, weigh_and_read, mix_columns);
}

int kern_cuda_mhc(kern_cuda *gpu, const kern_mhc *op, err *err) {
    if (op->n_tokens == 0) return 0;
    if (op->step == KERN_MHC_READ && op->mixes)
        return launch(gpu, weigh_and_read, {op->n_tokens, N_THREADS, 0}, *op, err);
    dim3 grid(op->n_tokens, ceil_div(op->n_cols, N_THREADS));
    return launch(gpu, mix_columns, {grid, N_THREADS, 0}, *op, err);
}
