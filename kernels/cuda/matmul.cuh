/* What the two matrix products share: reading x, RMSNorm and SwiGLU. */
#ifndef NTX_KERNELS_CUDA_MATMUL_CUH
#define NTX_KERNELS_CUDA_MATMUL_CUH

#include "kernels/cuda/formats.cuh"
#include "kernels/cuda/launch.cuh"

/* gemv is for one token or a few, and gemm for anything. */
bool gemv_suits(const kern_cuda *gpu, const kern_matmul *op);
int gemv(kern_cuda *gpu, const kern_matmul *op, err *err);
int gemm(kern_cuda *gpu, const kern_matmul *op, err *err);

/* A second sum, of shrunken numbers, takes over if the plain one overflows. */
struct square_sum {
    static constexpr float SHRINK = 0x1p-76f;
    float plain, shrunk;

    DEVICE void add(float x) {
        plain += x * x;
        shrunk += (x * SHRINK) * (x * SHRINK);
    }

    DEVICE square_sum over_lanes() const { return {lanes_sum(plain), lanes_sum(shrunk)}; }

    /* What RMSNorm multiplies by; 1 for an operation without it. */
    DEVICE float norm_factor(const kern_matmul &op) const {
        if (!op.norm) return 1;
        return isinf(plain) ? rsqrtf(shrunk / op.n_cols) * SHRINK
                            : rsqrtf(plain / op.n_cols + op.norm_eps);
    }
};

/* Eight neighbouring columns of one token's x, and of RMSNorm's gain. Zeros past the last one. */
struct octet {
    float x[8], gain[8];

    DEVICE void load(const kern_matmul &op, uint32_t token, uint32_t col) {
        bool inside = col < op.n_cols;
        load(x, op.x + (size_t)token * op.n_cols + col, inside, 0);
        load(gain, op.norm + col, inside && op.norm, 1);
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

  private:
    static DEVICE void load(float (&to)[8], const float *from, bool present, float otherwise) {
#pragma unroll
        for (int i = 0; i < 8; i += 4) {
            float4 four = {otherwise, otherwise, otherwise, otherwise};
            if (present) four = *(const float4 *)(from + i);
            to[i] = four.x, to[i + 1] = four.y, to[i + 2] = four.z, to[i + 3] = four.w;
        }
    }
};

DEVICE float swiglu(float gate, float up) {
    return __fdividef(gate, 1 + __expf(-gate)) * up;
}

#endif
