/* A soft cap, with a thread for each value. */
#include "kernels/cuda/device.cuh"
#include "kernels/cuda/launch.cuh"

namespace {

constexpr int N_THREADS = 256;

KERNEL(N_THREADS, 4)
void softcap(JOB(kern_softcap) op) {
    uint32_t at = blockIdx.x * N_THREADS + threadIdx.x;
    await_inputs();
    if (at < op.count) op.x[at] = op.cap * tanhf(__fdividef(op.x[at], op.cap));
}

} // namespace

int softcap_load(kern_cuda *gpu, err *err) {
    return load_kernels(gpu, err, softcap);
}

int kern_cuda_softcap(kern_cuda *gpu, const kern_softcap *op, err *err) {
    if (op->count == 0) return 0;
    return launch(gpu, softcap, {ceil_div(op->count, N_THREADS), N_THREADS, 0}, *op, err);
}
