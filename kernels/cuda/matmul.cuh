/* What the matrix products share: reading x, RMSNorm and gating. */
#ifndef NTX_KERNELS_CUDA_MATMUL_CUH
#define NTX_KERNELS_CUDA_MATMUL_CUH

#include "kernels/cuda/formats.cuh"
#include "kernels/cuda/launch.cuh"

/* gemv is for one token or a few, and gemm for anything. */
bool gemv_suits(const kern_cuda *gpu, const kern_matmul *op);
int gemv(kern_cuda *gpu, const kern_matmul *op, err *err);
int gemm(kern_cuda *gpu, const kern_matmul *op, err *err);
int gemm_stack(kern_cuda *gpu, const kern_matmul *op, err *err); /* if it has n_heads */

/* A product's x, which goes through RMSNorm if there is a gain. */
struct input {
    const float *x, *norm;
    float norm_eps;
    uint32_t n_cols, stride; /* floats from one row of x to the next */
};

__host__ __device__ inline input input_of(const kern_matmul &op) {
    return {op.x, op.norm, op.norm_eps, op.n_cols, op.n_cols};
}

/* A second sum, of shrunken numbers, takes over if the plain one overflows. */
struct square_sum {
    static constexpr float SHRINK = 0x1p-76f;
    float plain, shrunk;

    DEVICE void add(float x) {
        plain += x * x;
        shrunk += (x * SHRINK) * (x * SHRINK);
    }

    DEVICE void add(square_sum other) { plain += other.plain, shrunk += other.shrunk; }

    DEVICE square_sum over_lanes() const { return {lanes_sum(plain), lanes_sum(shrunk)}; }

    /* What RMSNorm multiplies by; 1 for an input without it. */
    DEVICE float norm_factor(const input &in) const {
        if (!in.norm) return 1;
        return isinf(plain) ? rsqrtf(__fdividef(shrunk, in.n_cols)) * SHRINK
                            : rsqrtf(fmaf(plain, __fdividef(1, in.n_cols), in.norm_eps));
    }
};

DEVICE void load_eight(float (&to)[8], const float *from, bool present = true,
                       float otherwise = 0) {
#pragma unroll
    for (int i = 0; i < 8; i += 4) {
        float4 four = {otherwise, otherwise, otherwise, otherwise};
        if (present) four = *(const float4 *)(from + i);
        to[i] = four.x, to[i + 1] = four.y, to[i + 2] = four.z, to[i + 3] = four.w;
    }
}

/* Eight neighbouring columns of a row of x, and of RMSNorm's gain. Zeros past the last one. */
struct octet {
    float x[8], gain[8];

    DEVICE void load(const input &in, uint32_t row, uint32_t col) {
        bool inside = col < in.n_cols;
        load_eight(x, in.x + (size_t)row * in.stride + col, inside, 0);
        load_eight(gain, in.norm + col, inside && in.norm, 1);
    }

    /* Returns the largest magnitude afterwards. */
    DEVICE float apply_gain(square_sum &squares) {
        float largest = 0;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            squares.add(x[i]);
            x[i] *= gain[i];
            largest = fmaxf(largest, fabsf(x[i]));
        }
        return largest;
    }
};

/* A float from 2^23 to 2^24 counts in ones. So an integer sum that starts from the bits of
 * DOT_BIAS is the float DOT_BIAS + dot, with no conversion. No scale has so many bits that
 * DOT_BIAS * scale would be rounded, so the FMA that scales a sum removes the bias exactly. */
constexpr float DOT_BIAS = 3 << 22;

/* Eight values of a group of x as bytes. Four neighbouring lanes have the rest of the group. */
struct rounded_octet {
    uint32_t words[2] = {};
    float scale;

    DEVICE rounded_octet(const float (&x)[8], float largest) {
        scale = fmaxf(lanes_max<4>(largest), 0x1p-100f) * (1.0f / 127);
        float inverse = __fdividef(1, scale);
#pragma unroll
        for (int i = 0; i < 2; i++) {
            auto rounded = [&](int j) {
                return __float_as_uint(fmaf(x[4 * i + j], inverse, DOT_BIAS));
            };
            words[i] = __byte_perm(__byte_perm(rounded(0), rounded(1), 0x40),
                                   __byte_perm(rounded(2), rounded(3), 0x40), 0x5410);
        }
    }

    DEVICE int sum() const {
        int ones = EACH_BYTE;
        return __dp4a((int)words[0], ones, __dp4a((int)words[1], ones, 0));
    }
};

/* The comparisons let a NaN through. */
DEVICE float apply_gating(kern_gating gating, float gate, float up) {
    constexpr float LIMIT = KERN_CLAMPED_LIMIT;
    float slope = gating == KERN_GATING_GELU ? kern_gelu_slope(gate) : 1;
    if (gating == KERN_GATING_CLAMPED) {
        slope = KERN_CLAMPED_SLOPE;
        gate = gate > LIMIT ? LIMIT : gate;
        up = (fabsf(up) > LIMIT ? copysignf(LIMIT, up) : up) + 1;
    }
    return __fdividef(gate, 1 + __expf(-slope * gate)) * up;
}

#endif
