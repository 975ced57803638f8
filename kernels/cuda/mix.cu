/* The weighted sum of the experts' outputs. A thread takes four columns of a token. Latency limits
 * it, so a thread's loads come in batches. */
#include "kernels/cuda/experts.cuh"
#include "kernels/cuda/polling.cuh"

#include <string.h>

namespace {

constexpr int N_THREADS = 128, BATCH = 8;

DEVICE void add_row(float4 &sum, float weight, float4 row) {
    sum = {fmaf(weight, row.x, sum.x), fmaf(weight, row.y, sum.y), fmaf(weight, row.z, sum.z),
           fmaf(weight, row.w, sum.w)};
}

/* A bit for each of the token's choices whose row is the host's. */
DEVICE uint32_t find_host_rows(const kern_mix &op, size_t first_row) {
    uint32_t lane = threadIdx.x % WARP;
    uint32_t expert = __ldcg(&op.choices[first_row + min(lane, op.n_choices - 1)].expert);
    if (!op.device_experts) return __ballot_sync(ALL_LANES, op.is_on_host[expert]);
    return __ballot_sync(ALL_LANES, !__ldcg((const uint64_t *)&op.device_experts[expert]));
}

DEVICE void await_host(const kern_mix &op) {
    if (threadIdx.x == 0) {
        uint64_t start_ns = clock_ns();
        volatile uint32_t *has_given_up = op.has_given_up;
        for (;;) { /* both words share a round trip over the link */
            bool is_late = *has_given_up;
            if (peek(op.is_host_done) | is_late) break;
            if (clock_ns() - start_ns > KERN_PATIENCE_NS) *has_given_up = true;
        }
        if (blockIdx.y == 0) *op.waited_ns = clock_ns() - start_ns;
    }
    __syncthreads();
}

/* The grid is [part of a row][token]. */
template <bool USES_HOST, bool WEIGHS_SHARED = true>
KERNEL(N_THREADS, 4)
void mix(JOB(kern_mix) op) {
    uint32_t col = (blockIdx.y * N_THREADS + threadIdx.x) * 4;
    size_t first_row = (size_t)blockIdx.x * op.n_choices;
    /* With device_experts, the experts' kernels have come between the choices and this one. */
    if (USES_HOST && !op.device_experts) await_inputs();
    uint32_t on_host = USES_HOST ? find_host_rows(op, first_row) : 0;
    await_inputs();
    if (on_host && op.device_experts) await_host(op);
    if (col >= op.n_embd) return;

    float4 *y = (float4 *)(op.y + (size_t)blockIdx.x * op.n_embd + col);
    float4 old = op.overwrites ? float4{} : *y, sum = {}, shared = {};
    float shared_weight = 0;
    if (op.shared) {
        shared = *(const float4 *)(op.shared + (size_t)blockIdx.x * op.n_embd + col);
        shared_weight = WEIGHS_SHARED ? op.shared_weights[blockIdx.x] : 1;
    }
    for (uint32_t first = 0; first < op.n_choices; first += BATCH) {
        kern_choice choices[BATCH];
        float4 outputs[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++)
            choices[i] = op.choices[first_row + min(first + i, op.n_choices - 1)];
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            const float *rows = on_host >> (first + i) & 1 ? op.host_outputs : op.outputs;
            const float4 *from = (const float4 *)(rows + (first_row + first + i) * op.n_embd + col);
            outputs[i] = {};
            /* The host's rows may be newer than this launch, so no cache can be trusted. */
            if (first + i < op.n_choices) outputs[i] = USES_HOST ? __ldcv(from) : *from;
        }
#pragma unroll
        for (int i = 0; i < BATCH; i++)
            add_row(sum, first + i < op.n_choices ? choices[i].weight : 0, outputs[i]);
    }
    add_row(sum, shared_weight, shared);
    *y = {old.x + sum.x, old.y + sum.y, old.z + sum.z, old.w + sum.w};
}

} // namespace

int mix_load(kern_cuda *gpu, err *err) {
    return load_kernels(gpu, err, mix<false>, mix<true>, mix<false, false>, mix<true, false>);
}

int kern_cuda_mix(kern_cuda *gpu, const kern_mix *op, err *err) {
    if (op->n_tokens == 0) return 0;
    bool uses_host = op->device_experts || memchr(op->is_on_host, true, sizeof op->is_on_host);
    if (!uses_host && expert_token_takes_mix(gpu, *op)) return 0;
    dim3 grid(op->n_tokens, div_up(op->n_embd, 4 * N_THREADS));
    auto kernel = uses_host ? mix<true> : mix<false>;
    if (op->shared && !op->shared_weights)
        kernel = uses_host ? mix<true, false> : mix<false, false>;
    return launch(gpu, kernel, {grid, N_THREADS, 0}, *op, err);
}
