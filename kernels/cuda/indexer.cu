/* The indexer. One launch stores the keys and prepares the queries. Then, for as many tokens at a
 * time as scratch memory has scores for, `score` rates every block, kern_cuda_top finds the best,
 * and `list` turns them into cells. */
#include "kernels/cuda/device.cuh"
#include "kernels/cuda/launch.cuh"

#include <errno.h>

#include "shared/model/half.h"

namespace {

constexpr int SIZE = KERN_INDEX_SIZE, BLOCK = KERN_INDEX_BLOCK, HEADS = KERN_INDEX_HEADS;
constexpr int N_THREADS = SIZE, N_WARPS = N_THREADS / WARP;
constexpr uint32_t MAX_SCORES = 1 << 22, MAX_ROWS = 512; /* at a time */

struct indexer_job {
    kern_indexer op;
    uint32_t first_token; /* of the rows below */
    float *scores;        /* [row][op.n_blocks] */
    double *best;         /* kern_top's out */
};

DEVICE half to_half(float x) {
    return __float2half_rn(fminf(fmaxf(x, -HALF_MAX), HALF_MAX));
}

/* By the whole block, in which a thread has one element of the head. */
DEVICE float norm_and_turn(const kern_indexer &op, float x, const float *gain, const float *rope) {
    __shared__ float warp_squares[N_WARPS], normed[SIZE];
    float mine = lanes_sum(x * x), squares = 0;
    if (threadIdx.x % WARP == 0) warp_squares[threadIdx.x / WARP] = mine;
    __syncthreads();
    for (float part : warp_squares) squares += part;
    normed[threadIdx.x] = x * rsqrtf(squares / SIZE + op.norm_eps) * gain[threadIdx.x];
    __syncthreads();
    return index_turn(&op, rope, blockIdx.x, normed, threadIdx.x);
}

/* The grid is [the key, and then each query head][token]. */
KERNEL(N_THREADS, 8)
void prepare(JOB(kern_indexer) op) {
    uint32_t d = threadIdx.x;
    await_inputs();
    if (blockIdx.y > 0) {
        float *q = op.q + ((size_t)blockIdx.x * HEADS + blockIdx.y - 1) * SIZE + d;
        *q = norm_and_turn(op, *q, op.q_norm, op.rope);
        return;
    }

    token_path path = path_of(op.spans, op.tables, blockIdx.x);
    float key = op.k[(size_t)blockIdx.x * SIZE + d];
    if (path.position % BLOCK == BLOCK - 1) {
        float mean = 0;
        for (uint32_t position = path.position + 1 - BLOCK; position <= path.position; position++) {
            const float *fresh = index_new_key_at(&op, path, position);
            half member =
                fresh ? to_half(fresh[d]) : __ushort_as_half(index_key_at(&op, path, position)[d]);
            mean += __half2float(member) / BLOCK;
        }
        key = norm_and_turn(op, mean, op.k_norm, op.block_rope);
    }
    index_key_at(&op, path, path.position)[d] = __half_as_ushort(to_half(key));
}

/* The grid is [row][part of the blocks], and a thread takes one block. Those that the token lacks
 * score less than any other. */
KERNEL(N_THREADS, 4)
void score(JOB(indexer_job) job) {
    static_assert(HEADS == 4);
    __shared__ float4 q[SIZE]; /* an element of each head */
    const kern_indexer &op = job.op;
    uint32_t token = job.first_token + blockIdx.y, block = blockIdx.x * N_THREADS + threadIdx.x;
    await_inputs();
    const float *mine = op.q + (size_t)token * HEADS * SIZE + threadIdx.x;
    q[threadIdx.x] = {mine[0], mine[SIZE], mine[2 * SIZE], mine[3 * SIZE]};
    __syncthreads();
    if (block >= op.n_blocks) return;

    token_path path = path_of(op.spans, op.tables, token);
    uint32_t last = (block + 1) * BLOCK - 1;
    float result = -1;
    if (last <= path.position) {
        const uint4 *key = (const uint4 *)index_key_at(&op, path, last);
        float4 sums = {};
#pragma unroll 8
        for (int chunk = 0; chunk < SIZE / 8; chunk++) {
            uint4 eight = key[chunk];
            uint32_t pairs[] = {eight.x, eight.y, eight.z, eight.w};
#pragma unroll
            for (int i = 0; i < 8; i++) {
                float k = __half2float(__ushort_as_half((uint16_t)(pairs[i / 2] >> i % 2 * 16)));
                float4 heads = q[8 * chunk + i];
                sums = {fmaf(k, heads.x, sums.x), fmaf(k, heads.y, sums.y),
                        fmaf(k, heads.z, sums.z), fmaf(k, heads.w, sums.w)};
            }
        }
        result = fmaxf(sums.x, 0) + fmaxf(sums.y, 0) + fmaxf(sums.z, 0) + fmaxf(sums.w, 0);
    }
    job.scores[(size_t)blockIdx.y * op.n_blocks + block] = result;
}

/* The grid is [part of the cells][row], and a thread takes one cell. */
KERNEL(N_THREADS, 8)
void list(JOB(indexer_job) job) {
    const kern_indexer &op = job.op;
    uint32_t token = job.first_token + blockIdx.x, i = blockIdx.y * N_THREADS + threadIdx.x;
    await_inputs();
    token_path path = path_of(op.spans, op.tables, token);
    uint32_t n_whole = (path.position + 1) / BLOCK, n_chosen = min(n_whole, op.n_best) * BLOCK;
    uint32_t count = n_chosen + (path.position + 1) % BLOCK;
    if (i >= count) return;

    auto best = (const kern_candidate *)(job.best + (size_t)blockIdx.x * (1 + op.n_best) + 1);
    uint32_t position =
        i < n_chosen ? best[i / BLOCK].token * BLOCK + i % BLOCK : n_whole * BLOCK + i - n_chosen;
    uint32_t *row = op.cells + (size_t)token * kern_index_row_size(op.n_best);
    row[1 + i] = path_cell_at(op.tables, path, position);
    if (i == 0) row[0] = count;
}

int choose(kern_cuda *gpu, const indexer_job &job, uint32_t n_rows, err *err) {
    const kern_indexer &op = job.op;
    kern_top top = {n_rows, op.n_blocks, op.n_best, 0, job.scores, job.best};
    dim3 by_block(ceil_div(op.n_blocks, N_THREADS), n_rows);
    dim3 by_cell(n_rows, ceil_div(kern_index_row_size(op.n_best), N_THREADS));
    if (launch(gpu, score, {by_block, N_THREADS, 0}, job, err) < 0 ||
        kern_cuda_top(gpu, &top, err) < 0)
        return -1;
    return launch(gpu, list, {by_cell, N_THREADS, 0}, job, err);
}

} // namespace

int indexer_load(kern_cuda *gpu, err *err) {
    return load_kernels(gpu, err, prepare, score, list);
}

size_t indexer_scratch_bytes(const kern_limits *limits) {
    if (limits->n_best_blocks == 0) return 0;
    return MAX_SCORES * sizeof(float) + MAX_ROWS * kern_top_row_bytes(limits->n_best_blocks);
}

int kern_cuda_indexer(kern_cuda *gpu, const kern_indexer *op, err *err) {
    if (op->n_tokens == 0) return 0;
    dim3 grid(op->n_tokens, op->cells ? 1 + HEADS : 1);
    if (launch(gpu, prepare, {grid, N_THREADS, 0}, *op, err) < 0) return -1;
    if (!op->cells) return 0;
    if (op->n_blocks > MAX_SCORES)
        return err_set(err, ERANGE, "sparse attention takes at most %u tokens", MAX_SCORES * BLOCK);

    float *scores = (float *)op->scratch;
    uint32_t n_rows = min_u64(MAX_SCORES / op->n_blocks, MAX_ROWS);
    for (uint32_t first = 0; first < op->n_tokens; first += n_rows) {
        indexer_job job = {*op, first, scores, (double *)(scores + MAX_SCORES)};
        if (choose(gpu, job, min_u64(n_rows, op->n_tokens - first), err) < 0) return -1;
    }
    return 0;
}
