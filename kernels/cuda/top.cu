/* The top candidates of rows of logits, so that hundreds of bytes go to the host and not half a
 * megabyte. A block takes a row, which is still in L2, and latency limits it.
 *
 * Each thread finds the best of its own columns. A bar that at least n_top of those reach lets only
 * a few times n_top of the whole row through, and these are sorted by counting.
 *
 * A few long rows would leave most of the card idle. So they are cut into parts, and a second
 * launch finds the best of the parts' candidates, which lie in the order of their tokens in any
 * tie. */
#include "kernels/cuda/device.cuh"
#include "kernels/cuda/launch.cuh"

#include <algorithm>
#include <float.h>

namespace {

constexpr int N_WARPS = 32, N_THREADS = N_WARPS * WARP, MAX_FOUND = 4 * KERN_MAX_TOP;
static_assert(KERN_MAX_TOP <= N_THREADS);

constexpr int MAX_PARTS = 128, MAX_PART_CANDIDATES = 16384; /* of all rows */
constexpr int MIN_PART_COLS = 4 * N_THREADS;

/* [row][part], and then n_top of each. */
__device__ double part_log_sums[MAX_PARTS];
__device__ float part_logits[MAX_PART_CANDIDATES];
__device__ int32_t part_tokens[MAX_PART_CANDIDATES];

struct top_job {
    kern_top op;
    uint32_t n_parts; /* of a row; at most WARP */
};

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
    largest = fmaxf(largest, -FLT_MAX); /* a part may be all minus infinity */
    for_my_logits(row, n_cols, [&](float logit, uint32_t) { sum += expf(logit - largest); });
    double warp_sum = lanes_sum((double)sum);
    if (threadIdx.x % WARP == 0) warp_sums[threadIdx.x / WARP] = warp_sum;
    __syncthreads();
    return largest + log(lanes_sum(warp_sums[threadIdx.x % WARP]));
}

/* By the whole block. Thread i gets candidate i, and all get the largest logit, which is a NaN if
 * the row holds one. */
DEVICE kern_candidate find_best(const float *row, uint32_t n_cols, uint32_t n_top, float *largest) {
    __shared__ key found[MAX_FOUND], sorted[KERN_MAX_TOP], warp_bars[N_WARPS];
    __shared__ uint32_t n_found;
    float most = -INFINITY;
    bool has_nan = false;
    for_my_logits(row, n_cols, [&](float logit, uint32_t) {
        most = fmaxf(most, logit);
        has_nan |= isnan(logit);
    });
    /* A little below the key of whichever token that is. */
    key my_best = threadIdx.x < n_cols ? key_of(most, ~threadIdx.x) : 0;
    key bar = lanes_nth(my_best, ceil_div(n_top, N_WARPS));
    if (threadIdx.x % WARP == 0) warp_bars[threadIdx.x / WARP] = bar;
    if (__syncthreads_or(has_nan)) return {-1, *largest = NAN};
    bar = lanes_nth(warp_bars[threadIdx.x % WARP], N_WARPS);

    /* If too many pass, the n_top-th best of those that there was room for is a higher bar. */
    for (bool has_all = false; !has_all; bar = sorted[n_top - 1]) {
        if (threadIdx.x == 0) n_found = 0;
        __syncthreads();
        float least = from_ordered_bits(bar >> 32);
        if (key_of(most, 0) >= bar)
            for_my_logits(row, n_cols, [&](float logit, uint32_t token) {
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
            if (n_above < n_top) sorted[n_above] = found[i];
        }
        __syncthreads();
    }

    uint32_t token = token_of(sorted[min(threadIdx.x, n_top - 1)]);
    *largest = from_ordered_bits(sorted[0] >> 32);
    return {(int32_t)token, row[token]};
}

DEVICE void store_row(const kern_top &op, kern_candidate mine, double log_sum) {
    double *out = (double *)op.out + (size_t)blockIdx.x * (1 + op.n_top);
    if (threadIdx.x < op.n_top) ((kern_candidate *)(out + 1))[threadIdx.x] = mine;
    if (threadIdx.x == 0) *out = op.wants_log_sum ? log_sum : 0;
}

/* The grid is [part][row]. */
KERNEL(N_THREADS, 1)
void top(JOB(top_job) job) {
    const kern_top &op = job.op;
    auto start_of = [&](uint64_t part) { return (uint32_t)(part * op.n_cols / job.n_parts); };
    uint32_t first = start_of(blockIdx.y), n_cols = start_of(blockIdx.y + 1) - first;
    const float *row = op.logits + (size_t)blockIdx.x * op.n_cols + first;
    await_inputs();

    float largest;
    kern_candidate mine = find_best(row, n_cols, op.n_top, &largest);
    double log_sum = op.wants_log_sum ? log_sum_exp(row, n_cols, largest) : 0;
    if (job.n_parts == 1) return store_row(op, mine, log_sum);
    uint32_t part = blockIdx.x * job.n_parts + blockIdx.y, at = part * op.n_top + threadIdx.x;
    if (threadIdx.x == 0) part_log_sums[part] = log_sum;
    if (threadIdx.x < op.n_top) part_logits[at] = mine.logit, part_tokens[at] = first + mine.token;
}

KERNEL(N_THREADS, 1)
void join_parts(JOB(top_job) job) {
    uint32_t count = job.n_parts * job.op.n_top, first = blockIdx.x * count;
    uint32_t lane = threadIdx.x % WARP;
    await_inputs();

    double log_sum =
        lane < job.n_parts ? part_log_sums[blockIdx.x * job.n_parts + lane] : -INFINITY;
    float largest;
    kern_candidate mine = find_best(part_logits + first, count, job.op.n_top, &largest);
    if (mine.token >= 0) mine.token = part_tokens[first + mine.token];
    largest = fmaxf(largest, -FLT_MAX);
    if (job.op.wants_log_sum && threadIdx.x < WARP)
        log_sum = largest + log(lanes_sum(exp(log_sum - largest)));
    store_row(job.op, mine, log_sum);
}

uint32_t count_parts(const kern_cuda *gpu, const kern_top &op) {
    constexpr uint32_t MIN_PARTS = 4; /* fewer do not pay for the second launch */
    uint32_t most =
        std::min({(uint32_t)MAX_PARTS, gpu->n_multiprocessors, MAX_PART_CANDIDATES / op.n_top});
    uint32_t n_parts = std::min({(uint32_t)WARP, most / op.n_rows, op.n_cols / MIN_PART_COLS});
    return n_parts < MIN_PARTS ? 1 : n_parts;
}

} // namespace

int top_load(kern_cuda *gpu, err *err) {
    return load_kernels(gpu, err, top, join_parts);
}

int kern_cuda_top(kern_cuda *gpu, const kern_top *op, err *err) {
    static_assert(sizeof(kern_candidate) == sizeof(double));
    if (op->n_rows == 0) return 0;
    top_job job = {*op, count_parts(gpu, *op)};
    if (launch(gpu, top, {dim3(op->n_rows, job.n_parts), N_THREADS, 0}, job, err) < 0) return -1;
    return job.n_parts == 1 ? 0 : launch(gpu, join_parts, {op->n_rows, N_THREADS, 0}, job, err);
}
