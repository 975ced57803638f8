/* What the ways to compute a mixture's experts share. */
#ifndef NTX_KERNELS_CUDA_EXPERTS_CUH
#define NTX_KERNELS_CUDA_EXPERTS_CUH

#include "kernels/cuda/matmul.cuh"

inline input input_of(const kern_experts &op) {
    return {op.x, op.norm, op.norm_eps, op.n_embd, op.n_embd};
}

/* expert_gemv is for one token or a few. Whether it suits does not depend on which experts are
 * present. */
bool expert_gemv_suits(const kern_cuda *gpu, const kern_experts &op);
bool expert_gemv_takes_shared(const kern_cuda *gpu, const kern_experts &op);
int expert_gemv(kern_cuda *gpu, const kern_experts &op, err *err);
size_t expert_gemv_scratch_bytes(const kern_limits *limits);

/* expert_token is for one token. It gives the bits of expert_gemv, and of a shared expert's
 * products on their own. */
bool expert_token_suits(const kern_cuda *gpu, const kern_experts &op); /* with any shared expert */
int expert_token(kern_cuda *gpu, const kern_experts &op, err *err);

/* Returns whether a held launch of it will mix too. */
bool expert_token_takes_mix(kern_cuda *gpu, const kern_mix &op);

/* The results take the place of the ups. Rows of experts that are left out may hold anything. */
struct capped_job {
    kern_caps caps;
    uint32_t n_ffn, gates_stride;
    const float *gates;
    float *ups; /* [][n_ffn] */
    const kern_choice *choices;
    const float *scales[KERN_EXPERT_MATRICES]; /* that the products do not apply, or NULL */
};

/* A row for each of the choices. */
int capped_gating(kern_cuda *gpu, const kern_experts &op, const float *gates, uint32_t gates_stride,
                  float *ups, err *err);

#endif
