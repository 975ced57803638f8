/* Attention over depth. A block mixes one token, and each of its warps scores some sums. */
#include "kernels/cuda/device.cuh"
#include "kernels/cuda/launch.cuh"

namespace {

constexpr int N_WARPS = 8, N_THREADS = N_WARPS * WARP;

/* By one warp. */
DEVICE float dot(const float *a, const float *b, uint32_t count) {
    float sum = 0;
    for (uint32_t i = threadIdx.x % WARP; i < count; i += WARP) sum += a[i] * b[i];
    return lanes_sum(sum);
}

KERNEL(N_THREADS, 4)
void mix(JOB(kern_depth_mix) op) {
    __shared__ float factors[KERN_MAX_SUMS], scores[KERN_MAX_SUMS];
    __shared__ const float *rows[KERN_MAX_SUMS];
    size_t token = blockIdx.x;
    await_inputs();

    uint32_t count = 0;
    for (uint32_t sum = 0; sum < KERN_MAX_SUMS; sum++) {
        if (!(op.chosen >> sum & 1)) continue;
        uint32_t i = count++;
        if (i % N_WARPS != threadIdx.x / WARP) continue;
        const float *row = depth_sum_row(&op, sum, token);
        float factor = depth_norm_factor(&op, dot(row, row, op.n_embd));
        float score = dot(row, op.query, op.n_embd) * factor / sqrtf((float)op.n_embd);
        if (threadIdx.x % WARP == 0) rows[i] = row, factors[i] = factor, scores[i] = score;
    }
    __syncthreads();

    float top = -INFINITY, total = 0, *y = op.y + token * op.n_embd;
    for (uint32_t i = 0; i < count; i++) top = fmaxf(top, scores[i]);
    for (uint32_t i = 0; i < count; i++) total += expf(scores[i] - top);
    for (uint32_t col = threadIdx.x; col < op.n_embd; col += N_THREADS) {
        float sum = 0;
        for (uint32_t i = 0; i < count; i++)
            sum += expf(scores[i] - top) * factors[i] * rows[i][col];
        y[col] = sum / total;
    }
    if (!op.normed) return;
    __syncthreads();
    float factor = depth_norm_factor(&op, dot(y, y, op.n_embd));
    for (uint32_t col = threadIdx.x; col < op.n_embd; col += N_THREADS)
        op.normed[token * op.normed_stride + col] = y[col] * factor;
}

KERNEL(N_THREADS, 4)
void update(JOB(kern_depth_update) op) {
    uint32_t i = blockIdx.x * N_THREADS + threadIdx.x;
    await_inputs();
    if (i < op.count) depth_update_value(&op, i);
}

} // namespace

int depth_load(kern_cuda *gpu, err *err) {
    return load_kernels(gpu, err, mix, update);
}

int kern_cuda_depth_mix(kern_cuda *gpu, const kern_depth_mix *op, err *err) {
    return op->n_tokens ? launch(gpu, mix, {op->n_tokens, N_THREADS, 0}, *op, err) : 0;
}

int kern_cuda_depth_update(kern_cuda *gpu, const kern_depth_update *op, err *err) {
    uint32_t n_blocks = ceil_div(op->count, N_THREADS);
    return n_blocks ? launch(gpu, update, {n_blocks, N_THREADS, 0}, *op, err) : 0;
}
