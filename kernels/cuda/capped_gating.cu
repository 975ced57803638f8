/* The capped gating, as a step of its own between the products of experts or of a dense block. */
#include "kernels/cuda/device.cuh"
#include "kernels/cuda/experts.cuh"

namespace {

constexpr int N_THREADS = 128;

/* The grid is [part of a row][choice]. */
template <bool IS_HARD>
KERNEL(N_THREADS, 8)
void gate(JOB(capped_job) job) {
    size_t row = blockIdx.x, col = blockIdx.y * N_THREADS + threadIdx.x;
    await_inputs();
    if (col >= job.n_ffn) return;
    float *up = job.ups + row * job.n_ffn + col;
    auto scale = [&](int m) { return job.scales[m] ? job.scales[m][job.choices[row].expert] : 1; };
    float g = job.gates[row * job.gates_stride + col] * scale(KERN_GATE), u = *up * scale(KERN_UP);
    *up = scale(KERN_DOWN) *
          (IS_HARD ? kern_clamped_gating(job.caps, g, u) : kern_capped_gating(job.caps, g, u));
}

int launch_gate(kern_cuda *gpu, uint32_t n_rows, const capped_job &job, err *err) {
    return launch(gpu, job.caps.are_hard ? gate<true> : gate<false>,
                  {dim3(n_rows, ceil_div(job.n_ffn, N_THREADS)), N_THREADS, 0}, job, err);
}

} // namespace

int capped_gating_load(kern_cuda *gpu, err *err) {
    return load_kernels(gpu, err, gate<false>, gate<true>);
}

/* Products have only NVFP4's scales compiled in. That of `down` can as well scale its input. */
int capped_gating(kern_cuda *gpu, const kern_experts &op, const float *gates, uint32_t gates_stride,
                  float *ups, err *err) {
    capped_job job = {op.caps, op.n_ffn, gates_stride, gates, ups, op.choices, {}};
    for (int m = 0; m < KERN_EXPERT_MATRICES; m++)
        if (op.types[m] != QUANT_NVFP4) job.scales[m] = op.scales[m];
    return launch_gate(gpu, op.n_tokens * op.n_choices, job, err);
}

int kern_cuda_gate(kern_cuda *gpu, const kern_gate *op, err *err) {
    if (op->n_rows == 0) return 0;
    return launch_gate(gpu, op->n_rows,
                       {op->caps, op->n_cols, op->n_cols, op->gates, op->ups, nullptr, {}}, err);
}
