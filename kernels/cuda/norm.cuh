/* RMSNorm of one row by one block, for norm.cu and hyper.cu. */
#ifndef NTX_KERNELS_CUDA_NORM_CUH
#define NTX_KERNELS_CUDA_NORM_CUH

#include "kernels/cuda/matmul.cuh"

constexpr int NORM_WARPS = 16, NORM_THREADS = NORM_WARPS * WARP;

/* No warp is idle, so that a multiprocessor holds more short rows. */
inline unsigned norm_threads(uint32_t n_cols) {
    return min_u64(round_up(div_up(n_cols, 8), WARP), NORM_THREADS);
}

/* Before await_inputs, since a gain comes from memory and x from L2. */
DEVICE const float *prefetch_gain(const kern_norm &op) {
    const float *gain = op.gain + kern_norm_stream(&op, blockIdx.x) * op.n_cols;
    if (threadIdx.x < WARP) prefetch(gain, op.n_cols * sizeof(float));
    return gain;
}

/* Makes row blockIdx.x of y. change(x, col) sees each eight values first, and may change them both
 * there and in memory. A thread keeps its last eight, so a short row is read only once. */
template <class Change>
DEVICE void normalize_row(const kern_norm &op, const float *gain, Change change) {
    __shared__ square_sum warp_squares[NORM_WARPS];
    uint32_t stride = blockDim.x * 8;
    input in = {op.x, gain, op.norm_eps, op.n_cols, op.n_cols};
    uint32_t lane = threadIdx.x % WARP, row = kern_norm_source(&op, blockIdx.x);
    float scale = op.scale ? *op.scale : 1, *y = op.y + (size_t)blockIdx.x * op.y_stride;

    octet mine;
    float old[8];
    auto load = [&](uint32_t col) {
        mine.load(in, row, col);
        load_eight(old, y + col, op.adds, -0.0f); /* which changes no sum, not even -0 */
    };
    square_sum squares = {};
    uint32_t col = threadIdx.x * 8;
    for (; col < op.n_cols; col += stride) {
        load(col);
        change(mine.x, col);
#pragma unroll
        for (float x : mine.x) squares.add(x);
    }
    squares = squares.over_lanes();
    if (lane == 0) warp_squares[threadIdx.x / WARP] = squares;
    __syncthreads();
    float factor =
        (lane < blockDim.x / WARP ? warp_squares[lane] : square_sum{}).over_lanes().norm_factor(in);

    while (col >= stride) {
        col -= stride;
        auto result = [&](int i) { return (old[i] + mine.x[i] * factor * mine.gain[i]) * scale; };
        ((float4 *)(y + col))[0] = {result(0), result(1), result(2), result(3)};
        ((float4 *)(y + col))[1] = {result(4), result(5), result(6), result(7)};
        if (col >= stride) load(col - stride);
    }
}

#endif
