/* The product of a few long rows and a few tokens. Where it suits, it goes before gemv. */
#ifndef NTX_KERNELS_CUDA_GEMV_LONG_CUH
#define NTX_KERNELS_CUDA_GEMV_LONG_CUH

#include "kernels/cuda/launch.cuh"

bool gemv_long_suits(const kern_cuda *gpu, const kern_matmul *op);
int gemv_long(kern_cuda *gpu, const kern_matmul *op, err *err);

#endif
