/* Clips the lengths of heads. A warp takes one. */
#include "kernels/cuda/device.cuh"
#include "kernels/cuda/launch.cuh"

namespace {

constexpr int N_WARPS = 4, N_THREADS = N_WARPS * WARP;

KERNEL(N_THREADS, 8)
void clip(JOB(kern_clip) op) {
    size_t row = blockIdx.x * N_WARPS + threadIdx.x / WARP;
    await_inputs();
    if (row >= op.n_tokens * op.n_heads) return;
    float squares = 0;
    for (uint32_t i = threadIdx.x % WARP; i < op.head_size; i += WARP)
        squares += kern_clip_input(&op, row, i) * kern_clip_input(&op, row, i);
    float factor = kern_clip_factor(&op, row, lanes_sum(squares));
    for (uint32_t i = threadIdx.x % WARP; i < op.head_size; i += WARP)
        op.x[row * op.head_size + i] = kern_clip_input(&op, row, i) * factor;
}

} // namespace

int clip_load(kern_cuda *gpu, err *err) {
    return load_kernels(gpu, err, clip);
}

int kern_cuda_clip(kern_cuda *gpu, const kern_clip *op, err *err) {
    uint32_t n_blocks = ceil_div(op->n_tokens * op->n_heads, N_WARPS);
    return n_blocks ? launch(gpu, clip, {n_blocks, N_THREADS, 0}, *op, err) : 0;
}
