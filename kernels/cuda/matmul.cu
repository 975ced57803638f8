#include "kernels/cuda/matmul.cuh"

int kern_cuda_matmul(kern_cuda *gpu, const kern_matmul *op, err *err) {
    if (op->n_tokens == 0) return 0;
    return gemv_suits(gpu, op) ? gemv(gpu, op, err) : gemm(gpu, op, err);
}
