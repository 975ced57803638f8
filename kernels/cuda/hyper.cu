/* The elementwise steps of hyper-connections. The grid is [part of a row][token]. */
#include "kernels/cuda/device.cuh"
#include "kernels/cuda/launch.cuh"

namespace {

constexpr int N_THREADS = 128;

KERNEL(N_THREADS, 8)
void hyper(JOB(kern_hyper) op) {
    uint32_t col = blockIdx.y * N_THREADS + threadIdx.x;
    await_inputs();
    if (col < op.n_cols) kern_hyper_column(&op, blockIdx.x, col);
}

} // namespace

int hyper_load(kern_cuda *gpu, err *err) {
    return load_kernels(gpu, err, hyper);
}

int kern_cuda_hyper(kern_cuda *gpu, const kern_hyper *op, err *err) {
    dim3 grid(op->n_tokens, ceil_div(op->n_cols, N_THREADS));
    return op->n_tokens ? launch(gpu, hyper, {grid, N_THREADS, 0}, *op, err) : 0;
}
