/* The tokens' choices of experts, in one launch. Latency limits it, and L2 for large batches.
 *
 * A block scores a tile of tokens against a tile of experts, with the columns shared out among its
 * threads. The last block to finish with those tokens then chooses for them, a warp a token. */
#include "kernels/cuda/route.cuh"

namespace {

constexpr int MAX_TOKEN_TILES = 256; /* in a launch */
constexpr int FEW_TOKENS = 4, BATCH_TILE = 8;
template <int TILE>
constexpr int N_WARPS = TILE == 1 ? SCORE_WARPS : 4;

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
            key_of(sum * factor + bias);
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

    if (!op.host_x || blockIdx.x != 0) return;
    size_t row_chunks = row_bytes / CHUNK;
#pragma unroll 4
    for (size_t i = first_token * row_chunks + threadIdx.x; i < end_token * row_chunks;
         i += blockDim.x)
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

} // namespace

int route_load(kern_cuda *gpu, err *err) {
    return load_kernels(gpu, err, route<1, BY_SOFTMAX>, route<BATCH_TILE, BY_SOFTMAX>,
                        route<1, BY_SIGMOID>, route<BATCH_TILE, BY_SIGMOID>, route<1, BY_ROOT>,
                        route<BATCH_TILE, BY_ROOT>);
}

size_t route_scratch_bytes(const kern_limits *limits) {
    return (size_t)2 * limits->n_tokens * limits->n_experts * sizeof(uint32_t);
}

int kern_cuda_route(kern_cuda *gpu, const kern_route *op, err *err) {
    return op->n_tokens <= FEW_TOKENS ? route_tiles<1>(gpu, op, err)
                                      : route_tiles<BATCH_TILE>(gpu, op, err);
}
