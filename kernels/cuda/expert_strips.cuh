/* A few tokens' experts whose rows are short. Where it suits, it goes before expert_gemv.cu's
 * kernel. That does not depend on which experts are present, and it takes no shared expert. */
#ifndef NTX_KERNELS_CUDA_EXPERT_STRIPS_CUH
#define NTX_KERNELS_CUDA_EXPERT_STRIPS_CUH

#include "kernels/cuda/launch.cuh"

bool expert_strips_suits(const kern_cuda *gpu, const kern_experts &op);
int expert_strips(kern_cuda *gpu, const kern_experts &op, err *err);

#endif
