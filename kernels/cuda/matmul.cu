#include "kernels/cuda/matmul.cuh"

int kern_cuda_matmul(kern_cuda *gpu, const kern_matmul *op, err *err) {
    if (op->n_tokens == 0) return 0;
    if (gemv_suits(gpu, op)) return gemv(gpu, op, err);
    return op->n_heads ? gemm_stack(gpu, op, err) : gemm(gpu, op, err);
}
