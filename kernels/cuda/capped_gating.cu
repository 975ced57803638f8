/* The capped gating of experts, as a step of its own between their products. */
#include "kernels/cuda/device.cuh"
#include "kernels/cuda/experts.cuh"

namespace {

constexpr int N_THREADS = 128;

/* The grid is [part of a row][choice]. */
KERNEL(N_THREADS, 8)
void gate(JOB(capped_job) job) {
    size_t row = blockIdx.x, col = blockIdx.y * N_THREADS + threadIdx.x;
    await_inputs();
    if (col >= job.n_ffn) return;
    float *up = job.ups + row * job.n_ffn + col;
    *up = kern_capped_gating(job.caps, job.gates[row * job.gates_stride + col], *up);
}

} // namespace

int capped_gating_load(kern_cuda *gpu, err *err) {
    return load_kernels(gpu, err, gate);
}

int capped_gating(kern_cuda *gpu, uint32_t n_rows, const capped_job &job, err *err) {
    return launch(gpu, gate, {dim3(n_rows, ceil_div(job.n_ffn, N_THREADS)), N_THREADS, 0}, job,
                  err);
}
