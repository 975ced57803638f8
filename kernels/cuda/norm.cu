/* RMSNorm on its own, a block for each row. */
#include "kernels/cuda/matmul.cuh"

namespace {

constexpr int N_WARPS = 16, N_THREADS = N_WARPS * WARP;

KERNEL(N_THREADS, 2)
void normalize(JOB(kern_norm) op) {
    __shared__ square_sum warp_squares[N_WARPS];
    const float *gain = op.gain + kern_norm_stream(&op, blockIdx.x) * op.n_cols;
    input in = {op.x, gain, op.norm_eps, op.n_cols, op.n_cols};
    uint32_t lane = threadIdx.x % WARP;
    await_inputs();
    uint32_t row = kern_norm_source(&op, blockIdx.x);
    float scale = op.scale ? *op.scale : 1;

    octet mine;
    square_sum squares = {};
    for (uint32_t col = threadIdx.x * 8; col < op.n_cols; col += N_THREADS * 8) {
        mine.load(in, row, col);
        mine.apply_gain(squares);
    }
    squares = squares.over_lanes();
    if (lane == 0) warp_squares[threadIdx.x / WARP] = squares;
    __syncthreads();
    float factor =
        (lane < N_WARPS ? warp_squares[lane] : square_sum{}).over_lanes().norm_factor(in);

    for (uint32_t col = threadIdx.x * 8; col < op.n_cols; col += N_THREADS * 8) {
        mine.load(in, row, col);
        float old[8];
        float4 *to = (float4 *)(op.y + (size_t)blockIdx.x * op.y_stride + col);
        load_eight(old, (const float *)to, op.adds, -0.0f); /* which changes no sum, not even -0 */
        auto y = [&](int i) { return (old[i] + mine.x[i] * factor * mine.gain[i]) * scale; };
        to[0] = {y(0), y(1), y(2), y(3)};
        to[1] = {y(4), y(5), y(6), y(7)};
    }
}

KERNEL(N_THREADS, 2)
void copy_rows(JOB(kern_norm) op) {
    await_inputs();
    const float *x = op.x + (size_t)kern_norm_source(&op, blockIdx.x) * op.n_cols;
    float *y = op.y + (size_t)blockIdx.x * op.y_stride;
    for (uint32_t col = threadIdx.x; col < op.n_cols; col += N_THREADS) y[col] = x[col];
}

} // namespace

int norm_load(kern_cuda *gpu, err *err) {
    return load_kernels(gpu, err, normalize, copy_rows);
}

int kern_cuda_norm(kern_cuda *gpu, const kern_norm *op, err *err) {
    if (op->n_rows == 0) return 0;
    return launch(gpu, op->gain ? normalize : copy_rows, {op->n_rows, N_THREADS, 0}, *op, err);
}
