/* How a block of gemv.cuh brings a few tokens' x to shared memory. Every product waits for this,
 * and each instruction of it costs an H100 about 3 ns. */
#ifndef NTX_KERNELS_CUDA_GEMV_INPUT_CUH
#define NTX_KERNELS_CUDA_GEMV_INPUT_CUH

#include "kernels/cuda/matmul.cuh"

constexpr int MAX_TOKENS = 4;
constexpr int MAX_WARPS = 16, MAX_THREADS = MAX_WARPS * WARP;

/* threadIdx.x. Where a launch has several products, the compiler would else keep all that follows
 * from it, for every format, from one to the next, and spill registers for that. */
DEVICE uint32_t thread_index() {
    uint32_t index = threadIdx.x;
#if __CUDA_ARCH__ < 900
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
#endif
    return index;
}

/* Each warp's sum of squares for each token. */
using warp_squares = square_sum[MAX_TOKENS][MAX_WARPS];

/* Its size spreads neighbours over the banks. */
struct rounded_group {
    uint2 bytes[4];
    float2 scale; /* and the sum of the bytes */
};

/* x for quantized matrices. */
struct rounded_x {
    rounded_group *groups; /* [token][group] */
    uint32_t n_groups;

    __host__ __device__ static uint32_t size(uint32_t n_tokens, uint32_t n_cols) {
        return ceil_div(n_tokens * (n_cols / GROUP) * sizeof(rounded_group), CHUNK) * CHUNK;
    }

    DEVICE rounded_x(uint32_t n_cols, uint8_t *shared)
        : groups((rounded_group *)shared), n_groups(n_cols / GROUP) {}

    DEVICE rounded_group &at(uint32_t token, uint32_t g) const {
        return groups[token * n_groups + g];
    }

    /* Four neighbouring lanes bring a group. */
    DEVICE void store(uint32_t token, uint32_t col, const float (&x)[8]) const {
        float largest = 0;
#pragma unroll
        for (float value : x) largest = fmaxf(largest, fabsf(value));
        rounded_octet mine(x, largest);
        float2 scale = {mine.scale, (float)lanes_sum<4>(mine.sum())};
        if (col / GROUP >= n_groups) return;
        rounded_group &group = at(token, col / GROUP);
        group.bytes[thread_index() % 4] = {mine.words[0], mine.words[1]};
        group.scale = scale;
    }
};

struct float_x {
    float *values;
    uint32_t n_cols;

    DEVICE float *at(uint32_t token, uint32_t col) const { return values + token * n_cols + col; }

    DEVICE void store(uint32_t token, uint32_t col, const float (&x)[8]) const {
        if (col >= n_cols) return;
        ((float4 *)at(token, col))[0] = {x[0], x[1], x[2], x[3]};
        ((float4 *)at(token, col))[1] = {x[4], x[5], x[6], x[7]};
    }
};

/* A warp's columns of a row, from `first` on. Returns this lane's sum of squares. */
template <bool HAS_NORM, class X>
DEVICE float load_columns(const input &in, const float *row, uint32_t first, uint32_t token,
                          const X &to) {
    constexpr int BATCH = HAS_NORM ? 2 : 4; /* octets in flight */
    uint32_t stride = blockDim.x * 8;
    float squares = 0;
#pragma unroll 1
    for (; first < in.n_cols; first += BATCH * stride) {
        float x[BATCH][8], gains[BATCH][8];
        auto col = [&](int i) { return first + i * stride + thread_index() % WARP * 8; };
#pragma unroll
        for (int i = 0; i < BATCH && (i == 0 || first + i * stride < in.n_cols); i++) {
            load_eight(x[i], row + min(col(i), in.n_cols - 8));
            if (HAS_NORM) load_eight(gains[i], in.norm + min(col(i), in.n_cols - 8));
        }
#pragma unroll
        for (int i = 0; i < BATCH && (i == 0 || first + i * stride < in.n_cols); i++) {
            float more = 0;
#pragma unroll
            for (int k = 0; k < 8 && HAS_NORM; k++)
                more = fmaf(x[i][k], x[i][k], more), x[i][k] *= gains[i][k];
            if (col(i) < in.n_cols) squares += more;
            to.store(token, col(i), x[i]);
        }
    }
    return squares;
}

/* By the whole block. RMSNorm's factor is left for later, so one pass over x is enough. Each
 * token starts at another warp, so that short rows are loaded side by side. */
template <class X>
DEVICE void load_token(const input &in, uint32_t row_index, uint32_t token, const X &to,
                       warp_squares &squares) {
    uint32_t n_warps = blockDim.x / WARP;
    uint32_t warp = warp_index() + token * (n_warps / MAX_TOKENS);
    if (token > 0 && warp >= n_warps) warp -= n_warps;
    const float *row = in.x + (size_t)row_index * in.stride;
    if (!in.norm) return (void)load_columns<false>(in, row, warp * WARP * 8, token, to);

    float plain = lanes_sum(load_columns<true>(in, row, warp * WARP * 8, token, to));
    square_sum sum = {plain, plain * square_sum::SHRINK * square_sum::SHRINK};
    if (__builtin_expect(isinf(plain), false)) {
        sum = {};
#pragma unroll 1
        for (uint32_t col = thread_index() % WARP; col < in.n_cols; col += WARP)
            if (col / (WARP * 8) % n_warps == warp) sum.add(row[col]);
        sum = {plain, lanes_sum(sum.shrunk)};
    }
    squares[token][warp] = sum;
}

/* After a barrier. */
DEVICE float norm_factor(const input &in, uint32_t token, const warp_squares &squares) {
    if (!in.norm) return 1;
    uint32_t warp = thread_index() % MAX_WARPS;
    square_sum sum = warp < blockDim.x / WARP ? squares[token][warp] : square_sum{};
    sum.plain = lanes_sum<MAX_WARPS>(sum.plain);
    if (__builtin_expect(isinf(sum.plain), false)) sum.shrunk = lanes_sum<MAX_WARPS>(sum.shrunk);
    return sum.norm_factor(in);
}

#endif
