/* The tokens' choices of experts. But for a long prompt it is one launch, and latency limits it.
 *
 * A block scores a tile of tokens against a tile of experts, with the columns shared out among its
 * threads. The last block to finish with those tokens then chooses for them, a warp a token. */
#include "kernels/cuda/route.cuh"

#include <initializer_list>

namespace {

constexpr int MAX_TOKEN_TILES = 256; /* in a launch */
constexpr int FEW_TOKENS = 4, BATCH_TILE = 8;
template <int TILE>
constexpr int N_WARPS = TILE <= FEW_TOKENS ? SCORE_WARPS : 4;

/* Of the blocks for each tile of tokens. They are back at 0 when a launch ends, which spares it a
 * kernel to clear them. */
__device__ uint32_t n_finished[MAX_TOKEN_TILES];

struct route_job {
    kern_route ops[2]; /* the second is the guess */
    size_t first_token;
};

template <weighing HOW>
DEVICE void store_choices(const kern_route &op, uint32_t token) {
    uint32_t lane = threadIdx.x % WARP;
    kern_choice choice =
        choose<HOW>(op, token, (const uint32_t *)op.scratch + (size_t)token * op.n_experts);
    if (lane >= op.n_choices) return;
    op.choices[token * op.n_choices + lane] = choice;
    if (op.host_choices) op.host_choices[token * op.n_choices + lane] = choice;
}

/* Leaves the tile's keys in scratch memory. Past the last token, that one repeats. */
template <int TILE>
DEVICE void score(const kern_route &op, uint32_t first_token, uint32_t first_expert) {
    __shared__ float warp_sums[N_WARPS<TILE>][TILE][TILE];
    __shared__ square_sum warp_squares[N_WARPS<TILE>][TILE];
    input in = {op.x, op.norm, op.norm_eps, op.n_embd, op.n_embd};
    uint32_t my_t = threadIdx.x / TILE, my_e = threadIdx.x % TILE;
    float bias = op.bias ? op.bias[min(first_expert + my_e, op.n_experts - 1)] : 0;

    float sums[TILE][TILE] = {};
    square_sum squares[TILE] = {};
#pragma unroll 1
    for (uint32_t col = threadIdx.x * 8; col < op.n_embd; col += blockDim.x * 8) {
        float w[TILE][8];
#pragma unroll
        for (int e = 0; e < TILE; e++) load_eight(w[e], router_row(op, first_expert + e) + col);
#pragma unroll
        for (int t = 0; t < TILE; t++) {
            octet token;
            token.load(in, min(first_token + t, op.n_tokens - 1), col);
            token.apply_gain(squares[t]);
#pragma unroll
            for (int i = 0; i < 8 * TILE; i++)
                sums[t][i / 8] = fmaf(w[i / 8][i % 8], token.x[i % 8], sums[t][i / 8]);
        }
    }
#pragma unroll
    for (int t = 0; t < TILE; t++) {
        warp_squares[threadIdx.x / WARP][t] = squares[t].over_lanes();
#pragma unroll
        for (int e = 0; e < TILE; e++) warp_sums[threadIdx.x / WARP][t][e] = lanes_sum(sums[t][e]);
    }
    __syncthreads();

    uint32_t token = first_token + my_t, expert = first_expert + my_e;
    if (my_t >= TILE || token >= op.n_tokens || expert > op.n_experts) return;
    float sum = 0;
    square_sum all_squares = {};
#pragma unroll
    for (int warp = 0; warp < N_WARPS<TILE>; warp++) {
        sum += warp_sums[warp][my_t][my_e];
        all_squares.add(warp_squares[warp][my_t]);
    }
    float factor = all_squares.norm_factor(in);
    if (expert < op.n_experts)
        ((uint32_t *)op.scratch)[(size_t)token * op.n_experts + expert] =
            key_of(fmaf(sum, factor, bias));
    else if (op.shared_router)
        op.shared_weights[token] = sigmoid(sum * factor);
}

/* The grid is [operation][tile of tokens][tile of experts]. Groups take more registers. */
template <int TILE, weighing HOW>
KERNEL(N_WARPS<TILE> *WARP, TILE == 1 ? 4 - (HOW != BY_SOFTMAX) : 2)
void route(JOB(route_job) job) {
    const kern_route &op = job.ops[blockIdx.z];
    uint32_t first_token = job.first_token + blockIdx.y * TILE, first_expert = blockIdx.x * TILE;
    uint32_t end_token = min(first_token + TILE, op.n_tokens), warp = threadIdx.x / WARP;
    uint32_t row_bytes = op.n_embd * sizeof(float);
    if (blockIdx.y == 0 && warp == 0)
        prefetch(router_row(op, first_expert),
                 max(min(TILE, op.n_experts - first_expert), 1) * row_bytes);
    if (blockIdx.y == 0 && blockIdx.x == 0 && warp == 1 && op.norm) prefetch(op.norm, row_bytes);
    await_inputs();

    score<TILE>(op, first_token, first_expert);
    __syncthreads();
    bool is_last = false;
    if (threadIdx.x == 0)
        is_last = count_arrival(&n_finished[blockIdx.z * gridDim.y + blockIdx.y], gridDim.x);
    if (__syncthreads_or(is_last))
        for (uint32_t token = first_token + warp; token < end_token; token += N_WARPS<TILE>)
            store_choices<HOW>(op, token);

    if (!op.host_x) return;
    size_t row_chunks = row_bytes / CHUNK;
    for (size_t i = first_token * row_chunks + blockIdx.x * blockDim.x + threadIdx.x;
         i < end_token * row_chunks; i += gridDim.x * blockDim.x)
        ((float4 *)op.host_x)[i] = ((const float4 *)op.x)[i];
}

template <int TILE>
int route_tiles(kern_cuda *gpu, const kern_route *op, err *err) {
    auto kernel = op->rank_bias ? route<TILE, BY_SIGMOID> : route<TILE, BY_SOFTMAX>;
    if (op->weighs_by_root) kernel = route<TILE, BY_ROOT>;
    for (uint32_t first = 0; first < op->n_tokens; first += MAX_TOKEN_TILES * TILE) {
        dim3 grid(div_up(op->n_experts + !!op->shared_router, TILE),
                  min_u64(div_up(op->n_tokens - first, TILE), MAX_TOKEN_TILES),
                  op->guess.choices ? 2 : 1);
        route_job job = {{*op, *op}, first};
        kern_route_become_guess(&job.ops[1]);
        job.ops[1].scratch = (uint32_t *)op->scratch + op->n_tokens * op->n_experts;
        if (launch(gpu, kernel, {grid, N_WARPS<TILE> * WARP, 0}, job, err) < 0) return -1;
        gpu->has_just_routed = true;
    }
    return 0;
}

/* A long prompt's scores are a tiled product in floats, which the arithmetic limits. A thread has
 * LANE_TOKENS x LANE_EXPERTS of a block's, and adds up each in the order of the columns. */
constexpr int WIDE_TILE = 64, WIDE_STEP = KERN_EXPERT_MULTIPLE, WIDE_THREADS = 4 * WARP;
constexpr int LANE_TOKENS = 8, LANE_EXPERTS = 4;
constexpr int TOKEN_LANES = WIDE_TILE / LANE_TOKENS, EXPERT_LANES = WIDE_TILE / LANE_EXPERTS;
constexpr int STEP_OCTETS = WIDE_STEP / 8, LOADED_ROWS = WIDE_THREADS / STEP_OCTETS;
constexpr int N_LOADS = WIDE_TILE / LOADED_ROWS;

using wide_rows = float[WIDE_TILE][WIDE_STEP + 4]; /* padded, to spread banks */

/* A thread's part of a step, on its way to shared memory: an octet of some rows of both sides. Past
 * the last token or expert, that one repeats. */
struct wide_loads {
    float x[N_LOADS][8], w[N_LOADS][8];
    square_sum squares[N_LOADS] = {};
    float shared_scores[N_LOADS] = {};

    static DEVICE uint32_t row(int i) { return threadIdx.x / STEP_OCTETS + i * LOADED_ROWS; }
    static DEVICE uint32_t col() { return threadIdx.x % STEP_OCTETS * 8; }

    DEVICE void load(const kern_route &op, uint32_t first_col) {
#pragma unroll
        for (int i = 0; i < N_LOADS; i++) {
            size_t token = min(blockIdx.y * WIDE_TILE + row(i), op.n_tokens - 1);
            size_t expert = min(blockIdx.x * WIDE_TILE + row(i), op.n_experts - 1);
            load_eight(x[i], op.x + token * op.n_embd + first_col + col());
            load_eight(w[i], op.router + expert * op.n_embd + first_col + col());
        }
    }

    DEVICE void store(const kern_route &op, uint32_t first_col, wide_rows &xs, wide_rows &ws) {
        float factors[8];
        if (op.norm) {
            load_eight(factors, op.norm + first_col + col());
#pragma unroll
            for (int i = 0; i < 8 * N_LOADS; i++) {
                squares[i / 8].add(x[i / 8][i % 8]);
                x[i / 8][i % 8] *= factors[i % 8];
            }
        }
        if (op.shared_router && blockIdx.x == 0) {
            load_eight(factors, op.shared_router + first_col + col());
#pragma unroll
            for (int i = 0; i < 8 * N_LOADS; i++)
                shared_scores[i / 8] += x[i / 8][i % 8] * factors[i % 8];
        }
#pragma unroll
        for (int i = 0; i < 2 * N_LOADS; i++) {
            const float *a = x[i / 2] + i % 2 * 4, *b = w[i / 2] + i % 2 * 4;
            *(float4 *)&xs[row(i / 2)][col() + i % 2 * 4] = {a[0], a[1], a[2], a[3]};
            *(float4 *)&ws[row(i / 2)][col() + i % 2 * 4] = {b[0], b[1], b[2], b[3]};
        }
    }

    /* Gives each of the block's tokens its norm's factor, and weighs its shared expert. */
    DEVICE void finish(const kern_route &op, float *norm_factors) const {
        input in = {op.x, op.norm, op.norm_eps, op.n_embd, op.n_embd};
#pragma unroll
        for (int i = 0; i < N_LOADS; i++) {
            square_sum all = {lanes_sum<STEP_OCTETS>(squares[i].plain),
                              lanes_sum<STEP_OCTETS>(squares[i].shrunk)};
            float factor = all.norm_factor(in), score = lanes_sum<STEP_OCTETS>(shared_scores[i]);
            uint32_t token = blockIdx.y * WIDE_TILE + row(i);
            if (col() != 0) continue;
            norm_factors[row(i)] = factor;
            if (op.shared_router && blockIdx.x == 0 && token < op.n_tokens)
                op.shared_weights[token] = sigmoid(score * factor);
        }
    }
};

/* Leaves the keys in scratch memory. The grid is [tile of tokens][tile of experts]. */
KERNEL(WIDE_THREADS, 3)
void score_wide(JOB(kern_route) op) {
    __shared__ __align__(CHUNK) wide_rows xs, ws;
    __shared__ float norm_factors[WIDE_TILE];
    /* Each quad has two tokens and two experts, so that its lanes share their reads. */
    uint32_t me = threadIdx.x, my_token = (me >> 1 & 1) | (me >> 3 & 6);
    uint32_t my_expert = (me & 1) | (me >> 1 & 6) | (me >> 3 & 8);
    await_inputs();

    float sums[LANE_TOKENS][LANE_EXPERTS] = {};
    wide_loads next;
    next.load(op, 0);
#pragma unroll 1
    for (uint32_t col = 0; col < op.n_embd; col += WIDE_STEP) {
        next.store(op, col, xs, ws);
        __syncthreads();
        if (col + WIDE_STEP < op.n_embd) next.load(op, col + WIDE_STEP);
#pragma unroll
        for (int at = 0; at < WIDE_STEP; at += 4) {
            float4 w[LANE_EXPERTS];
#pragma unroll
            for (int e = 0; e < LANE_EXPERTS; e++)
                w[e] = *(const float4 *)&ws[my_expert + e * EXPERT_LANES][at];
#pragma unroll
            for (int t = 0; t < LANE_TOKENS; t++) {
                float4 x = *(const float4 *)&xs[my_token + t * TOKEN_LANES][at];
#pragma unroll
                for (int e = 0; e < LANE_EXPERTS; e++) {
                    float &sum = sums[t][e];
                    sum = fmaf(x.y, w[e].y, fmaf(x.x, w[e].x, sum));
                    sum = fmaf(x.w, w[e].w, fmaf(x.z, w[e].z, sum));
                }
            }
        }
        __syncthreads();
    }
    next.finish(op, norm_factors);
    __syncthreads();

#pragma unroll
    for (int i = 0; i < LANE_TOKENS * LANE_EXPERTS; i++) {
        uint32_t t = i / LANE_EXPERTS, e = i % LANE_EXPERTS, row = my_token + t * TOKEN_LANES;
        uint32_t token = blockIdx.y * WIDE_TILE + row;
        uint32_t expert = blockIdx.x * WIDE_TILE + my_expert + e * EXPERT_LANES;
        if (token >= op.n_tokens || expert >= op.n_experts) continue;
        ((uint32_t *)op.scratch)[(size_t)token * op.n_experts + expert] =
            key_of(sums[t][e] * norm_factors[row] + (op.bias ? op.bias[expert] : 0));
    }
}

/* A warp a token. */
template <weighing HOW>
KERNEL(WIDE_THREADS, 4)
void choose_wide(JOB(kern_route) op) {
    uint32_t token = (blockIdx.x * WIDE_THREADS + threadIdx.x) / WARP;
    await_inputs();
    if (token >= op.n_tokens) return;
    store_choices<HOW>(op, token);
    size_t row_chunks = op.n_embd * sizeof(float) / CHUNK, first = token * row_chunks;
    for (size_t i = threadIdx.x % WARP; op.host_x && i < row_chunks; i += WARP)
        ((float4 *)op.host_x)[first + i] = ((const float4 *)op.x)[first + i];
}

/* With fewer blocks, the small tiles end sooner, since they fill the card. Every cut of a long
 * prompt must take one path, though (batch_cut), and the least of those has MANY_TOKENS. */
bool suits_wide(const kern_route &op) {
    constexpr uint32_t MANY_TOKENS = 1024, MIN_BLOCKS = 48;
    uint64_t n_blocks = op.n_tokens / WIDE_TILE * div_up(op.n_experts, WIDE_TILE);
    return op.n_experts >= WIDE_TILE && (op.n_tokens >= MANY_TOKENS || n_blocks >= MIN_BLOCKS);
}

int route_wide(kern_cuda *gpu, const kern_route *op, err *err) {
    auto kernel = op->rank_bias ? choose_wide<BY_SIGMOID> : choose_wide<BY_SOFTMAX>;
    if (op->weighs_by_root) kernel = choose_wide<BY_ROOT>;
    dim3 grid(div_up(op->n_experts, WIDE_TILE), div_up(op->n_tokens, WIDE_TILE));
    if (launch(gpu, score_wide, {grid, WIDE_THREADS, 0}, *op, err) < 0) return -1;
    unsigned n_blocks = div_up(op->n_tokens, WIDE_THREADS / WARP);
    return launch(gpu, kernel, {n_blocks, WIDE_THREADS, 0}, *op, err);
}

template <weighing HOW>
int load_all(kern_cuda *gpu, err *err) {
    return load_kernels(gpu, err, route<1, HOW>, route<FEW_TOKENS, HOW>, route<BATCH_TILE, HOW>,
                        choose_wide<HOW>);
}

} // namespace

int route_load(kern_cuda *gpu, err *err) {
    for (auto load : {load_all<BY_SOFTMAX>, load_all<BY_SIGMOID>, load_all<BY_ROOT>})
        if (load(gpu, err) < 0) return -1;
    return load_kernels(gpu, err, score_wide);
}

bool is_route_held(const kern_cuda *gpu, kern_route *op) {
    route_job job;
    launch_shape shape;
    for (auto kernel : {route<1, BY_SOFTMAX>, route<1, BY_SIGMOID>, route<1, BY_ROOT>})
        if (is_held(gpu, kernel, &shape, &job)) return *op = job.ops[0], true;
    return false;
}

size_t route_scratch_bytes(const kern_limits *limits) {
    return (size_t)2 * limits->n_tokens * limits->n_experts * sizeof(uint32_t);
}

int kern_cuda_route(kern_cuda *gpu, const kern_route *op, err *err) {
    if (op->n_tokens <= 1) return route_tiles<1>(gpu, op, err);
    if (op->n_tokens <= FEW_TOKENS) return route_tiles<FEW_TOKENS>(gpu, op, err);
    return suits_wide(*op) ? route_wide(gpu, op, err) : route_tiles<BATCH_TILE>(gpu, op, err);
}
