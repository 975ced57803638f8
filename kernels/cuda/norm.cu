/* RMSNorm on its own, a block for each row. */
#include "kernels/cuda/norm.cuh"

namespace {

KERNEL(NORM_THREADS, 2)
void normalize(JOB(kern_norm) op) {
    const float *gain = prefetch_gain(op);
    await_inputs();
    normalize_row(op, gain, [](float(&)[8], uint32_t) {});
}

KERNEL(NORM_THREADS, 2)
void copy_rows(JOB(kern_norm) op) {
    await_inputs();
    const float *x = op.x + (size_t)kern_norm_source(&op, blockIdx.x) * op.n_cols;
    float *y = op.y + (size_t)blockIdx.x * op.y_stride;
    for (uint32_t col = threadIdx.x; col < op.n_cols; col += NORM_THREADS) y[col] = x[col];
}

} // namespace

int norm_load(kern_cuda *gpu, err *err) {
    return load_kernels(gpu, err, normalize, copy_rows);
}

int kern_cuda_norm(kern_cuda *gpu, const kern_norm *op, err *err) {
    if (op->n_rows == 0) return 0;
    if (!op->gain) return launch(gpu, copy_rows, {op->n_rows, NORM_THREADS, 0}, *op, err);
    return launch(gpu, normalize, {op->n_rows, norm_threads(op->n_cols), 0}, *op, err);
}
