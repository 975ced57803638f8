/* The top candidates of rows of logits, so that hundreds of bytes go to the host and not half a
 * megabyte. A block takes a row, which is still in L2, and latency limits it.
 *
 * Each thread finds the best of its own columns. A bar that at least n_top of those reach lets only
 * a few times n_top of the whole row through, and these are sorted by counting. */
#include "kernels/cuda/device.cuh"
#include "kernels/cuda/launch.cuh"

namespace {

constexpr int N_WARPS = 32, N_THREADS = N_WARPS * WARP, MAX_FOUND = 4 * KERN_MAX_TOP;
static_assert(KERN_MAX_TOP <= N_THREADS);

/* Orders by logit and then by the lower token, so no two are equal. None is 0. */
using key = unsigned long long;

DEVICE key key_of(float logit, uint32_t token) {
    return (key)ordered_bits(logit) << 32 | ~token;
}

DEVICE uint32_t token_of(key k) {
    return ~(uint32_t)k;
}

/* Loads come in batches, to have many in flight. */
template <class Visit>
DEVICE void for_my_logits(const float *row, uint32_t n_cols, Visit visit) {
    constexpr int BATCH = 16;
    uint32_t first = threadIdx.x;
#pragma unroll 1
    for (; first + (BATCH - 1) * N_THREADS < n_cols; first += BATCH * N_THREADS) {
        float logits[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++) logits[i] = (row + first)[i * N_THREADS];
#pragma unroll
        for (int i = 0; i < BATCH; i++) visit(logits[i], first + i * N_THREADS);
    }
    float logits[BATCH - 1];
#pragma unroll
    for (int i = 0; i < BATCH - 1; i++) logits[i] = row[min(first + i * N_THREADS, n_cols - 1)];
#pragma unroll
    for (int i = 0; i < BATCH - 1; i++)
        if (first + i * N_THREADS < n_cols) visit(logits[i], first + i * N_THREADS);
}

/* The n-th largest key of the warp, from 1; or 0 if fewer lanes have one. */
DEVICE key lanes_nth(key mine, uint32_t n) {
    uint32_t n_above = 0;
    for (int lane = 0; lane < WARP; lane++) n_above += __shfl_sync(ALL_LANES, mine, lane) > mine;
    uint32_t holders = __ballot_sync(ALL_LANES, n_above == n - 1);
    return holders ? __shfl_sync(ALL_LANES, mine, __ffs(holders) - 1) : 0;
}

DEVICE double log_sum_exp(const float *row, uint32_t n_cols, float largest) {
    __shared__ double warp_sums[N_WARPS];
    float sum = 0;
    for_my_logits(row, n_cols, [&](float logit, uint32_t) { sum += expf(logit - largest); });
    double warp_sum = lanes_sum((double)sum);
    if (threadIdx.x % WARP == 0) warp_sums[threadIdx.x / WARP] = warp_sum;
    __syncthreads();
    return largest + log(lanes_sum(warp_sums[threadIdx.x % WARP]));
}

KERNEL(N_THREADS, 1)
void top(JOB(kern_top) op) {
    __shared__ key found[MAX_FOUND], sorted[KERN_MAX_TOP], warp_bars[N_WARPS];
    __shared__ uint32_t n_found;
    const float *row = op.logits + (size_t)blockIdx.x * op.n_cols;
    double *log_sum = (double *)op.out + (size_t)blockIdx.x * (1 + op.n_top);
    kern_candidate *best = (kern_candidate *)(log_sum + 1);
    await_inputs();

    float most = -INFINITY;
    bool has_nan = false;
    for_my_logits(row, op.n_cols, [&](float logit, uint32_t) {
        most = fmaxf(most, logit);
        has_nan |= isnan(logit);
    });
    /* A little below the key of whichever token that is. */
    key my_best = threadIdx.x < op.n_cols ? key_of(most, ~threadIdx.x) : 0;
    key bar = lanes_nth(my_best, ceil_div(op.n_top, N_WARPS));
    if (threadIdx.x % WARP == 0) warp_bars[threadIdx.x / WARP] = bar;
    if (__syncthreads_or(has_nan)) {
        if (threadIdx.x < op.n_top) best[threadIdx.x] = {-1, NAN};
        if (threadIdx.x == 0) *log_sum = op.wants_log_sum ? NAN : 0;
        return;
    }
    bar = lanes_nth(warp_bars[threadIdx.x % WARP], N_WARPS);

    /* If too many pass, the n_top-th best of those that there was room for is a higher bar. */
    for (bool has_all = false; !has_all; bar = sorted[op.n_top - 1]) {
        if (threadIdx.x == 0) n_found = 0;
        __syncthreads();
        float least = from_ordered_bits(bar >> 32);
        if (key_of(most, 0) >= bar)
            for_my_logits(row, op.n_cols, [&](float logit, uint32_t token) {
                if (logit < least || key_of(logit, token) < bar) return;
                uint32_t at = atomicAdd(&n_found, 1);
                if (at < MAX_FOUND) found[at] = key_of(logit, token);
            });
        __syncthreads();
        has_all = n_found <= MAX_FOUND;
        uint32_t count = min(n_found, MAX_FOUND);
        for (uint32_t i = threadIdx.x; i < count; i += N_THREADS) {
            uint32_t n_above = 0;
            for (uint32_t other = 0; other < count; other++) n_above += found[other] > found[i];
            if (n_above < op.n_top) sorted[n_above] = found[i];
        }
        __syncthreads();
    }

    if (threadIdx.x < op.n_top) {
        uint32_t token = token_of(sorted[threadIdx.x]);
        best[threadIdx.x] = {(int32_t)token, row[token]};
    }
    double sum = op.wants_log_sum ? log_sum_exp(row, op.n_cols, row[token_of(sorted[0])]) : 0;
    if (threadIdx.x == 0) *log_sum = sum;
}

} // namespace

int top_load(kern_cuda *gpu, err *err) {
    return load_kernels(gpu, err, top);
}

int kern_cuda_top(kern_cuda *gpu, const kern_top *op, err *err) {
    static_assert(sizeof(kern_candidate) == sizeof(double));
    return op->n_rows ? launch(gpu, top, {op->n_rows, N_THREADS, 0}, *op, err) : 0;
}
