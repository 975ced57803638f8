/* The lightning indexer. For as many tokens at a time as scratch memory has scores for, `score`
 * rates every block on tensor cores, and `list` finds the best by a radix select. Reading the keys
 * limits the first, and latency the second. */
#include "kernels/cuda/device.cuh"
#include "kernels/cuda/launch.cuh"

#include <errno.h>
#include <float.h>

#include "shared/model/half.h"

namespace {

constexpr int SIZE = KERN_INDEX_SIZE;
constexpr int SCORE_WARPS = 8, SCORE_THREADS = SCORE_WARPS * WARP;
constexpr int TILE_KEYS = 16, TILE_HEADS = 8, PART_KEYS = 512;
constexpr int LIST_WARPS = 32, LIST_THREADS = LIST_WARPS * WARP;
constexpr int DIGIT_BITS = 8, N_DIGITS = 1 << DIGIT_BITS;
constexpr uint32_t MAX_SCORES = 1 << 23; /* at a time */

struct select_job {
    kern_select op;
    uint32_t first_token; /* of the rows of scores */

    /* They are integers with the order of the floats. */
    DEVICE uint32_t *scores(size_t row) const { return (uint32_t *)op.scratch + row * op.n_blocks; }
};

DEVICE uint32_t ordered(float score) {
    uint32_t bits = score == 0 ? 0 : __float_as_uint(fmaxf(score, -FLT_MAX)); /* -0 ties with 0 */
    return bits >> 31 ? ~bits : bits | 1u << 31;
}

/* Heads past the last are zeros. The padding spreads the banks. */
struct token_queries {
    uint4 q[KERN_SELECT_MAX_HEADS][SIZE / 8 + 4];
    float weights[KERN_SELECT_MAX_HEADS];

    DEVICE void load(const kern_select &op, size_t token) {
        uint32_t n_heads = ceil_div(op.n_heads, TILE_HEADS) * TILE_HEADS;
        auto pairs = (const float2 *)op.q + token * op.n_heads * (SIZE / 2);
        auto clamp = [](float x) { return fminf(fmaxf(x, -HALF_MAX), HALF_MAX); };
        for (uint32_t i = threadIdx.x; i < n_heads * (SIZE / 2); i += SCORE_THREADS) {
            float2 pair = i < op.n_heads * (SIZE / 2) ? pairs[i] : float2{};
            ((uint32_t *)q[i / (SIZE / 2)])[i % (SIZE / 2)] =
                half_pair(clamp(pair.x), clamp(pair.y));
        }
        uint32_t head = threadIdx.x;
        if (head < n_heads)
            weights[head] = head < op.n_heads ? op.weights[token * op.n_heads + head] : 0;
    }
};

/* The grid is [row][part of the blocks]. A warp takes 16 keys at a time, straight from memory: no
 * product depends on the elements' order, so lane 4g + t takes every fourth chunk of keys g and
 * g + 8, and of head g. */
KERNEL(SCORE_THREADS, 3)
void score(JOB(select_job) job) {
    constexpr int LANE_CHUNKS = SIZE / 8 / 4;
    __shared__ token_queries mine;
    const kern_select &op = job.op;
    select_list list = select_list_of(&op, job.first_token + blockIdx.y);
    uint32_t begin = blockIdx.x * PART_KEYS, end = min(begin + PART_KEYS, list.n_whole);
    uint32_t g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
    await_inputs();
    if (begin >= end || list.n_chosen == list.n_whole) return;
    mine.load(op, list.token);
    __syncthreads();

    for (uint32_t first = begin + threadIdx.x / WARP * TILE_KEYS; first < end;
         first += SCORE_WARPS * TILE_KEYS) {
        uint4 keys[2][LANE_CHUNKS];
#pragma unroll
        for (int r = 0; r < 2; r++) {
            auto key = (const uint4 *)select_key_of(&op, &list, min(first + g + 8 * r, end - 1));
#pragma unroll
            for (int i = 0; i < LANE_CHUNKS; i++) keys[r][i] = key[4 * i + t];
        }
        float sums[2] = {};
        for (uint32_t head = 0; head < op.n_heads; head += TILE_HEADS) {
            float products[4] = {};
#pragma unroll
            for (int i = 0; i < LANE_CHUNKS; i++) {
                uint4 a = keys[0][i], b = keys[1][i], q = mine.q[head + g][4 * i + t];
                mma_halves(products, {a.x, b.x, a.y, b.y}, q.x, q.y);
                mma_halves(products, {a.z, b.z, a.w, b.w}, q.z, q.w);
            }
#pragma unroll
            for (int i = 0; i < 4; i++)
                sums[i / 2] += mine.weights[head + 2 * t + i % 2] * fmaxf(products[i], 0);
        }
#pragma unroll
        for (int r = 0; r < 2; r++) {
            uint32_t block = first + g + 8 * r, result = ordered(lanes_sum<4>(sums[r]));
            if (t == 0 && block < end) job.scores(blockIdx.y)[block] = result;
        }
    }
}

/* The lowest score that is chosen, and how many of the blocks that have it are. */
struct lowest_chosen {
    uint32_t score, count;
};

/* By the whole block, a digit at a time from the top. */
DEVICE lowest_chosen find_lowest(const uint32_t *scores, const select_list &list) {
    __shared__ uint32_t counts[N_DIGITS];
    __shared__ lowest_chosen found;
    lowest_chosen known = {0, list.n_chosen};
    for (int shift = 32 - DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
        if (threadIdx.x < N_DIGITS) counts[threadIdx.x] = 0;
        __syncthreads();
#pragma unroll 4
        for (uint32_t i = threadIdx.x; i < list.n_whole; i += LIST_THREADS) {
            uint32_t digit = (scores[i] ^ known.score) >> shift;
            if (digit < N_DIGITS) atomicAdd(&counts[digit], 1);
        }
        __syncthreads();
        if (threadIdx.x < N_DIGITS && counts[threadIdx.x]) {
            uint32_t n_above = 0;
            for (uint32_t digit = threadIdx.x + 1; digit < N_DIGITS; digit++)
                n_above += counts[digit];
            if (n_above < known.count && known.count <= n_above + counts[threadIdx.x])
                found = {known.score | threadIdx.x << shift, known.count - n_above};
        }
        __syncthreads();
        known = found;
    }
    return known;
}

/* Each warp counts in a range of the blocks, and then knows where its own go. */
DEVICE void put_best(const kern_select &op, const uint32_t *scores, const select_list &list) {
    __shared__ uint2 warp_counts[LIST_WARPS];
    lowest_chosen lowest = find_lowest(scores, list);
    uint32_t warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    uint32_t share = ceil_div(list.n_whole, LIST_THREADS) * WARP;
    uint32_t begin = warp * share, end = min(begin + share, list.n_whole), n_above = 0, n_level = 0;
#pragma unroll 4
    for (uint32_t i = begin + lane; i < end; i += WARP)
        n_above += scores[i] > lowest.score, n_level += scores[i] == lowest.score;
    uint2 sums = {lanes_sum(n_above), lanes_sum(n_level)};
    if (lane == 0) warp_counts[warp] = sums;
    __syncthreads();

    static_assert(LIST_WARPS == WARP);
    n_above = lanes_sum(lane < warp ? warp_counts[lane].x : 0);
    n_level = lanes_sum(lane < warp ? warp_counts[lane].y : 0);
    for (uint32_t first = begin; first < end; first += WARP) {
        uint32_t mine = first + lane < end ? scores[first + lane] : 0; /* which no score is */
        uint32_t above = __ballot_sync(ALL_LANES, mine > lowest.score);
        uint32_t level = __ballot_sync(ALL_LANES, mine == lowest.score), before = (1u << lane) - 1;
        uint32_t n_level_before = n_level + __popc(level & before);
        if (mine > lowest.score || (mine == lowest.score && n_level_before < lowest.count))
            select_put_block(&op, &list,
                             n_above + __popc(above & before) + min(n_level_before, lowest.count),
                             first + lane);
        n_above += __popc(above), n_level += __popc(level);
    }
}

/* A block takes a token. */
KERNEL(LIST_THREADS, 1)
void list(JOB(select_job) job) {
    const kern_select &op = job.op;
    select_list list = select_list_of(&op, job.first_token + blockIdx.x);
    await_inputs();
    select_put_nearest(&op, &list, threadIdx.x, LIST_THREADS);
    if (list.n_chosen < list.n_whole) return put_best(op, job.scores(blockIdx.x), list);
    for (uint32_t i = threadIdx.x; i < list.n_whole; i += LIST_THREADS)
        select_put_block(&op, &list, i, i);
}

} // namespace

int select_load(kern_cuda *gpu, err *err) {
    return load_kernels(gpu, err, score, list);
}

size_t select_scratch_bytes(const kern_limits *limits) {
    return limits->has_selection ? MAX_SCORES * sizeof(uint32_t) : 0;
}

int kern_cuda_select(kern_cuda *gpu, const kern_select *op, err *err) {
    if (op->n_blocks > MAX_SCORES)
        return err_set(err, ERANGE, "sparse attention takes at most %u blocks", MAX_SCORES);
    uint32_t most_rows = op->q ? MAX_SCORES / op->n_blocks : op->n_tokens;
    for (select_job job = {*op, 0}; job.first_token < op->n_tokens; job.first_token += most_rows) {
        uint32_t n_rows = min_u64(most_rows, op->n_tokens - job.first_token);
        dim3 parts(ceil_div(op->n_blocks, PART_KEYS), n_rows);
        if ((op->q && launch(gpu, score, {parts, SCORE_THREADS, 0}, job, err) < 0) ||
            launch(gpu, list, {n_rows, LIST_THREADS, 0}, job, err) < 0)
            return -1;
    }
    return 0;
}
