/* A mixture's experts for one token, in one launch. Latency limits it.
 *
 * Each expert has a team of blocks, and so may a shared one. A team multiplies by gate and up,
 * meets at a barrier while down's first rows arrive, and multiplies by those. It can wait like that
 * since each block has a multiprocessor to itself, which only MPS could deny it. x is rounded while
 * the router still chooses. */
#include "kernels/cuda/expert_gemv.cuh"
#include "kernels/cuda/polling.cuh"

#include <algorithm>

namespace {

constexpr uint32_t SHARED_TEAM = KERN_MAX_CHOICES;
constexpr uint32_t MIN_TEAM_BLOCKS = 2; /* with fewer, too many blocks could be left over */

/* A line for each team. */
__device__ uint32_t barriers[KERN_MAX_CHOICES + 1][CACHE_LINE_BYTES / sizeof(uint32_t)];

struct token_job {
    /* [routed, shared][gate and up, down]. The routed ones have the first choice's rows and the
     * first expert's scales and biases, and no data. */
    kern_matmul products[2][2];
    const kern_choice *choices;
    uint32_t n_choices, n_routed_blocks;
    bool is_x_ready; /* before the last kernel has ended */
    expert_table experts;
};
static_assert(sizeof(token_job) <= 4096);

struct team {
    uint32_t index, block, n_blocks; /* the index is a choice's; n_blocks is 0 for no team */
    uint32_t expert;
};

/* For numbers below 1,024. */
DEVICE uint32_t small_quotient(uint32_t a, uint32_t b) {
    return (uint32_t)__fdividef(a + 0.5f, b);
}

/* The experts that are present share the routed blocks equally. */
DEVICE team find_team(const token_job &job) {
    uint32_t lane = threadIdx.x % WARP, n_routed = job.n_routed_blocks;
    if (blockIdx.x >= n_routed)
        return {SHARED_TEAM, blockIdx.x - n_routed, gridDim.x - n_routed, 0};
    uint32_t expert = __ldcg(&job.choices[min(lane, job.n_choices - 1)].expert);
    bool is_due = lane < job.n_choices && job.experts.has(expert);
    uint32_t due = __ballot_sync(ALL_LANES, is_due);
    if (!due) return {};
    uint32_t n_blocks = small_quotient(n_routed, __popc(due)),
             place = small_quotient(blockIdx.x, n_blocks);
    uint32_t mine = __ballot_sync(ALL_LANES, is_due && __popc(due & ((1u << lane) - 1)) == place);
    if (!mine) return {};
    uint32_t choice = __ffs(mine) - 1;
    return {choice, blockIdx.x - place * n_blocks, n_blocks,
            __shfl_sync(ALL_LANES, expert, choice)};
}

DEVICE block_part part_of(const token_job &job, const kern_matmul &op, team mine, bool is_down) {
    block_part part = product_part(op, 0, mine.block, mine.n_blocks);
    if (mine.index == SHARED_TEAM) return part;
    uint32_t which = is_down ? 0 : lane_which(), n_rows = part.pairs.n_rows;
    part.pairs.data = job.experts.matrix(mine.expert, is_down ? KERN_DOWN : which);
    if (part.scale) part.scale += mine.expert;
    part.biases = op.biases[which] ? op.biases[which] + mine.expert * n_rows : nullptr;
    if (is_down) part.in.x += mine.index * op.n_cols;
    part.y += mine.index * n_rows;
    return part;
}

/* The bound lets a block start beside one of routing. */
KERNEL(MAX_THREADS * 5 / 4, 1)
void multiply(JOB(token_job) job) {
    extern __shared__ uint4 shared[];
    const kern_matmul *products = job.products[blockIdx.x >= job.n_routed_blocks];
    if (job.is_x_ready)
        __threadfence(); /* L1 may have an older x */
    else
        await_inputs();
    int_memory first(shared, 1, products->n_cols);
    load_token(input_of(*products), 0, 0, first.x, first.squares);
    await_inputs();
    team mine = find_team(job);
    if (mine.n_blocks == 0) return;

#pragma unroll 1
    for (int is_down = 0; is_down < 2; is_down++) {
        const kern_matmul &op = products[is_down];
        block_part part = part_of(job, op, mine, is_down);
        int_memory memory(shared, 1, op.n_cols);
        uint32_t ticket = 0, *barrier = barriers[mine.index];
        if (is_down) __syncthreads();
        if (is_down && threadIdx.x == 0)
            ticket = arrive_at_barrier(barrier, mine.block, mine.n_blocks);
        piece_ring weights;
        weights.start(op.w[0].type, part, memory);
        if (is_down) {
            if (threadIdx.x == 0) await_barrier(barrier, ticket);
            __syncthreads();
            load_token(part.in, 0, 0, memory.x, memory.squares);
        }
        multiply_rounded<1>(op.w[0].type, part, memory, weights);
    }
}

size_t shared_bytes(const kern_matmul &op) {
    return block_bytes(op.w[0].type, 1, op.n_cols, MAX_WARPS);
}

void describe_routed(const kern_experts &op, kern_matmul (&products)[2]) {
    kern_matmul &first = products[0], &last = products[1];
    first.n_cols = last.w[0].n_rows = op.n_embd;
    first.w[0].n_rows = last.n_cols = op.n_ffn;
    first.n_tokens = last.n_tokens = 1;
    first.x = op.x, first.norm = op.norm, first.norm_eps = op.norm_eps;
    first.epilogue = KERN_SWIGLU, first.gating = op.gating;
    last.x = first.y[0] = (float *)op.scratch;
    last.y[0] = op.outputs;
    for (int m = 0; m < KERN_EXPERT_MATRICES; m++) {
        kern_matmul &product = m == KERN_DOWN ? last : first;
        product.w[m % 2].type = op.types[m];
        product.scales[m % 2] = op.scales[m], product.biases[m % 2] = op.biases[m];
    }
}

} // namespace

int expert_token_load(kern_cuda *gpu, err *err) {
    return load_kernels(gpu, err, multiply);
}

bool expert_token_suits(const kern_cuda *gpu, const kern_experts &op) {
    auto fits = [&](quant_type type, uint32_t n_cols) {
        return is_quantized(type) &&
               block_bytes(type, 1, n_cols, MAX_WARPS) <= gpu->block_shared_bytes;
    };
    return op.n_tokens == 1 && op.caps.gate == 0 &&
           MIN_TEAM_BLOCKS * op.n_choices <= gpu->n_multiprocessors &&
           fits(op.types[KERN_GATE], op.n_embd) && fits(op.types[KERN_DOWN], op.n_ffn);
}

int expert_token(kern_cuda *gpu, const kern_experts &op, err *err) {
    token_job job;
    memset(&job, 0, sizeof job);
    describe_routed(op, job.products[0]);
    job.choices = op.choices, job.n_choices = op.n_choices;
    job.n_routed_blocks = count_routed_blocks(gpu, op);
    if (op.shared[0]) job.n_routed_blocks = round_down(job.n_routed_blocks, op.n_choices);
    size_t size = 0;
    for (int i = 0; i < 2; i++) {
        job.products[1][i] = op.shared[i] ? *op.shared[i] : job.products[0][i];
        size = std::max({size, shared_bytes(job.products[0][i]), shared_bytes(job.products[1][i])});
    }
    launch_shape shape = lone_blocks(gpu, gpu->n_multiprocessors, MAX_WARPS, size);
    return job.experts.for_each_set(op, [&] {
        job.is_x_ready = gpu->has_just_routed;
        return launch(gpu, multiply, shape, job, err);
    });
}
