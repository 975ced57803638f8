/* A mixture's experts for a few tokens, in two launches: gate and up, then down. Memory bandwidth
 * limits it. One token usually goes to expert_token.cu, and short rows to expert_strips.cu.
 *
 * A group is up to four choices of one expert, which share a pass over its matrix. The host does
 * not know the choices, so each block forms the groups for itself, lays all their rows end to end,
 * and takes its stretch of them. gemv.cuh has what it does with those. The last blocks may take a
 * shared expert instead. */
#include "kernels/cuda/expert_gemv.cuh"

#include "kernels/cuda/expert_strips.cuh"
#include "kernels/cuda/gemv_long.cuh"

namespace {

constexpr int MIN_WARPS = 8;
constexpr int MAX_CHOICES = 256; /* of all tokens: each has a thread, and a byte names it */
static_assert(MAX_CHOICES <= MIN_WARPS * WARP);
constexpr int MAX_MEAN_CHOICES = 3; /* for each expert; with more, tensor cores are faster */
constexpr uint32_t MATRIX_COST = 6; /* of reading a matrix, if each token's products cost 1 */

struct expert_gemv_job {
    const kern_choice *choices;
    uint32_t n_choices;   /* of all tokens */
    uint32_t row_choices; /* that share a row of x */
    uint32_t group_size;  /* at most */
    input in;
    quant_type type;
    uint32_t n_rows;
    bool gated;
    kern_gating gating;
    const float *scales[2], *biases[2];
    float *y;                   /* [n_choices][n_rows] */
    kern_expert_matrix pair[2]; /* for the two rows of a pair */
    uint32_t n_routed_blocks;
    kern_matmul shared; /* for the other blocks */
    expert_table experts;
};
static_assert(sizeof(expert_gemv_job) <= 4096);

/* The pairs of rows of one group that fall to this block. */
struct group_share {
    uint32_t members; /* a byte for each */
    uint16_t expert, n_members;
    uint32_t first, end;
};

struct block_plan {
    group_share shares[MAX_CHOICES];
    uint32_t n_shares;
    uint16_t experts[MAX_CHOICES];
    uint8_t costs[MAX_CHOICES];
};

/* The first of each group_size choices of an expert leads a group. Others get one without members.
 */
template <int N_TOKENS>
DEVICE group_share my_group(const expert_gemv_job &job, block_plan &plan) {
    uint32_t me = threadIdx.x;
    uint32_t expert = me < job.n_choices ? __ldcg(&job.choices[me].expert) : 0;
    group_share group = {me, (uint16_t)expert, me < job.n_choices && job.experts.has(expert), 0, 0};
    if constexpr (N_TOKENS > 1) {
        if (me < job.n_choices) plan.experts[me] = expert;
        __syncthreads();
        if (group.n_members == 0) return group;
        uint32_t n_before = 0;
        for (uint32_t other = 0; other < job.n_choices; other++) {
            if (plan.experts[other] != expert) continue;
            if (other < me) n_before++;
            if (other > me && group.n_members < job.group_size)
                group.members |= other << 8 * group.n_members++;
        }
        if (n_before % job.group_size) group.n_members = 0;
    }
    return group;
}

/* By the whole block. On a line of total * n_blocks units, a block has `total` of them, and a group
 * has n_blocks for each unit of its cost. */
template <int N_TOKENS>
DEVICE void make_plan(const expert_gemv_job &job, block_plan &plan) {
    group_share group = my_group<N_TOKENS>(job, plan);
    uint32_t me = threadIdx.x, cost = group.n_members ? MATRIX_COST + group.n_members : 0;
    if (me < job.n_choices) plan.costs[me] = cost;
    if (me == 0) plan.n_shares = 0;
    __syncthreads();

    if (cost) {
        uint32_t before = 0, total = 0, n_blocks = job.n_routed_blocks;
        for (uint32_t other = 0; other < job.n_choices; other++) {
            total += plan.costs[other];
            if (other < me) before += plan.costs[other];
        }
        uint32_t start = before * n_blocks, length = cost * n_blocks;
        uint32_t n_pairs = row_pairs::count(job.n_rows, job.gated);
        auto pair_at = [&](uint32_t unit) {
            return min(max(unit, start) - start, length) * n_pairs / length;
        };
        group.first = pair_at(blockIdx.x * total), group.end = pair_at((blockIdx.x + 1) * total);
        if (group.first < group.end) plan.shares[atomicAdd(&plan.n_shares, 1)] = group;
    }
    __syncthreads();
}

template <int N_TOKENS>
DEVICE block_part part_of(const expert_gemv_job &job, group_share share) {
    auto member = [&](uint32_t token) { return share.members >> token % N_TOKENS * 8 & 0xff; };
    const float *scales = job.scales[lane_which()], *biases = job.biases[lane_which()];
    block_part part;
    part.in = job.in;
    part.n_tokens = N_TOKENS == 1 ? 1 : share.n_members;
    part.x_rows = 0;
#pragma unroll
    for (int t = 0; t < N_TOKENS; t++) part.x_rows |= member(t) / job.row_choices << 8 * t;
    part.pairs.data = job.experts.matrix(share.expert, job.pair[lane_which()]);
    part.pairs.n_rows = job.n_rows;
    part.pairs.first = share.first + warp_index();
    part.pairs.step = blockDim.x / WARP;
    part.pairs.end = share.end;
    part.pairs.gated = job.gated;
    part.scale = scales ? scales + share.expert : nullptr;
    part.biases = biases ? biases + share.expert * job.n_rows : nullptr;
    part.gating = job.gating;
    part.adds = false;
    part.y = job.y + member(lane_token<N_TOKENS>()) * job.n_rows;
    return part;
}

template <int N_TOKENS>
KERNEL(MAX_THREADS, 1)
void multiply(JOB(expert_gemv_job) job) {
    extern __shared__ uint4 memory[];
    __shared__ block_plan plan;
    bool is_routed = blockIdx.x < job.n_routed_blocks;
    if (is_routed) {
        /* Down starts only once gate and up have the choices, so it can plan and fetch ahead. */
        if (job.gated) await_inputs();
        make_plan<N_TOKENS>(job, plan);
        if (plan.n_shares == 0) return await_inputs();
    }
#pragma unroll 1
    for (uint32_t i = 0;; i++) {
        block_part part =
            is_routed
                ? part_of<N_TOKENS>(job, plan.shares[i])
                : product_part<N_TOKENS>(job.shared, 0, blockIdx.x - job.n_routed_blocks,
                                         gridDim.x - job.n_routed_blocks, job.shared.w[0].n_rows);
        multiply_part<N_TOKENS>(is_routed ? job.type : job.shared.w[0].type, part, memory);
        if (!is_routed || i + 1 == plan.n_shares) return;
        __syncthreads();
    }
}

bool fits(const kern_cuda *gpu, quant_type type, uint32_t group_size, uint32_t n_cols,
          unsigned n_warps) {
    size_t plan_bytes = round_up(sizeof(block_plan), CHUNK);
    return plan_bytes + block_bytes(type, group_size, n_cols, n_warps) <= gpu->block_shared_bytes;
}

/* Gate and up together, or the same matrix twice for that one alone. */
int multiply_groups(kern_cuda *gpu, const kern_experts &op, const kern_expert_matrix (&pair)[2],
                    input in, float *y, err *err) {
    bool gated = pair[0] != pair[1], is_down = pair[0] == KERN_DOWN;
    quant_type type = op.types[pair[0]];
    unsigned group_size = min_u64(op.n_tokens, most_tokens(type)), n_warps = MAX_WARPS;
    while (!fits(gpu, type, group_size, in.n_cols, MIN_WARPS)) group_size--;
    while (!fits(gpu, type, group_size, in.n_cols, n_warps)) n_warps--;

    uint32_t n_choices = op.n_tokens * op.n_choices;
    const kern_matmul *shared = op.shared[is_down];
    uint32_t n_routed_blocks = gpu->n_multiprocessors * routed_share(op);
    if (shared) n_routed_blocks = max_u64(n_routed_blocks, op.n_choices);
    expert_gemv_job job = {op.choices,
                           n_choices,
                           is_down ? 1 : op.n_choices,
                           group_size,
                           in,
                           type,
                           is_down ? op.n_embd : op.n_ffn,
                           gated,
                           op.gating,
                           {op.scales[pair[0]], op.scales[pair[1]]},
                           {op.biases[pair[0]], op.biases[pair[1]]},
                           y,
                           {pair[0], pair[1]},
                           n_routed_blocks,
                           shared ? *shared : kern_matmul{},
                           {}};
    size_t size = block_bytes(type, group_size, in.n_cols, n_warps);
    if (shared)
        size = max_u64(size, block_bytes(shared->w[0].type, op.n_tokens, shared->n_cols, n_warps));
    launch_shape shape = lone_blocks(gpu, gpu->n_multiprocessors, n_warps, size);
    auto kernel = group_size == 1 ? multiply<1> : multiply<MAX_TOKENS>;
    return job.experts.for_each_set(op, [&] { return launch(gpu, kernel, shape, job, err); });
}

int multiply_capped(kern_cuda *gpu, const kern_experts &op, float *hidden, err *err) {
    uint32_t n_choices = op.n_tokens * op.n_choices;
    float *gates = hidden + (size_t)n_choices * op.n_ffn;
    gpu->follows_operation = false; /* a matrix alone reads the choices without waiting */
    if (multiply_groups(gpu, op, {KERN_GATE, KERN_GATE}, input_of(op), gates, err) < 0 ||
        multiply_groups(gpu, op, {KERN_UP, KERN_UP}, input_of(op), hidden, err) < 0)
        return -1;
    return capped_gating(gpu, op, gates, op.n_ffn, hidden, err);
}

} // namespace

int expert_gemv_load(kern_cuda *gpu, err *err) {
    return load_kernels(gpu, err, multiply<1>, multiply<MAX_TOKENS>);
}

size_t expert_gemv_scratch_bytes(const kern_limits *limits) {
    uint64_t n_choices = min_u64((uint64_t)limits->n_tokens * limits->n_choices, MAX_CHOICES);
    return n_choices * limits->n_expert_ffn * sizeof(float) * (limits->has_capped_experts ? 2 : 1);
}

bool expert_gemv_suits(const kern_cuda *gpu, const kern_experts &op) {
    uint64_t most = min_u64(MAX_MEAN_CHOICES * op.n_experts, MAX_CHOICES);
    static_assert(MAX_TOKENS * KERN_MAX_CHOICES <= MAX_CHOICES);
    if (op.n_tokens > MAX_TOKENS && (uint64_t)op.n_tokens * op.n_choices > most) return false;
    return op.types[KERN_GATE] == op.types[KERN_UP] &&
           fits(gpu, op.types[KERN_GATE], 1, op.n_embd, MIN_WARPS) &&
           fits(gpu, op.types[KERN_DOWN], 1, op.n_ffn, MIN_WARPS);
}

/* Only if no bit changes, for which both must keep their kernels and all their warps. */
bool expert_gemv_takes_shared(const kern_cuda *gpu, const kern_experts &op) {
    if (expert_strips_suits(gpu, op)) return false;
    auto is_plain = [&](quant_type type, uint32_t n_cols) {
        return is_quantized(type) && fits(gpu, type, op.n_tokens, n_cols, MAX_WARPS);
    };
    for (const kern_matmul *shared : op.shared)
        if (shared->n_tokens != op.n_tokens || !gemv_suits(gpu, shared) ||
            gemv_long_suits(gpu, shared) || !is_plain(shared->w[0].type, shared->n_cols))
            return false;
    return op.caps.gate == 0 && gpu->n_multiprocessors > op.n_choices &&
           is_plain(op.types[KERN_GATE], op.n_embd) && is_plain(op.types[KERN_DOWN], op.n_ffn);
}

int expert_gemv(kern_cuda *gpu, const kern_experts &op, err *err) {
    if (expert_token_suits(gpu, op)) return expert_token(gpu, op, err);
    if (expert_strips_suits(gpu, op)) return expert_strips(gpu, op, err);
    float *hidden = (float *)op.scratch;
    int result = op.caps.gate > 0
                     ? multiply_capped(gpu, op, hidden, err)
                     : multiply_groups(gpu, op, {KERN_GATE, KERN_UP}, input_of(op), hidden, err);
    if (result < 0) return -1;
    input in = {hidden, nullptr, 0, op.n_ffn, op.n_ffn};
    return multiply_groups(gpu, op, {KERN_DOWN, KERN_DOWN}, in, op.outputs, err);
}
