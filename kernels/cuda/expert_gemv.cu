/* A mixture's experts for a few tokens, in two launches: gate and up, then down. Memory bandwidth
 * limits it, and latency for one token.
 *
 * A group is up to four choices of one expert, which share a pass over its matrix. The host does
 * not know the choices, so each block forms the groups for itself, lays all their rows end to end,
 * and takes its stretch of them. gemv.cuh has what it does with those. */
#include "kernels/cuda/experts.cuh"
#include "kernels/cuda/gemv.cuh"

namespace {

constexpr int MIN_WARPS = 8;
constexpr int MAX_CHOICES = 256; /* of all tokens: each has a thread, and a byte names it */
static_assert(MAX_CHOICES <= MIN_WARPS * WARP);
constexpr int MAX_MEAN_CHOICES = 3;  /* for each expert; with more, tensor cores are faster */
constexpr int MIN_CHOICE_BLOCKS = 4; /* with fewer, too many blocks could be left over */
constexpr uint32_t MATRIX_COST = 6;  /* of reading a matrix, if each token's products cost 1 */

/* The experts of a launch, with a matrix for each of the two rows of a pair. They travel in the
 * kernel's parameters, which have room for 4 KiB. So an address takes 48 bits, and the second
 * matrix lies at the same distance from the first in all of them, as it does in any usual layout.
 */
struct expert_table {
    ptrdiff_t distance;
    uint32_t low[KERN_MAX_EXPERTS]; /* of the address, in units of KERN_EXPERT_ALIGN; or 0 */
    uint16_t high[KERN_MAX_EXPERTS];

    void put(uint32_t expert, const void *matrix) {
        uint64_t units = (uintptr_t)matrix / KERN_EXPERT_ALIGN;
        low[expert] = (uint32_t)units, high[expert] = (uint16_t)(units >> 32);
    }

    DEVICE bool has(uint32_t expert) const { return low[expert] | high[expert]; }

    DEVICE const uint8_t *matrix(uint32_t expert, uint32_t which) const {
        uint64_t units = (uint64_t)high[expert] << 32 | low[expert];
        return (const uint8_t *)(units * KERN_EXPERT_ALIGN + which * distance);
    }
};

struct expert_gemv_job {
    const kern_choice *choices;
    uint32_t n_choices;   /* of all tokens */
    uint32_t row_choices; /* that share a row of x */
    uint32_t group_size;  /* at most */
    input in;
    quant_type type;
    uint32_t n_rows;
    bool gated;
    bool has_own_blocks; /* each choice does, and they are at most WARP */
    bool has_all;        /* of the experts */
    kern_gating gating;
    const float *scales[2], *biases[2];
    float *y;                          /* [n_choices][n_rows] */
    const kern_expert *device_experts; /* or NULL; it replaces `experts` */
    kern_expert_matrix pair[2];
    expert_table experts;

    DEVICE const uint8_t *matrix(uint32_t expert, uint32_t which) const {
        if (!device_experts) return experts.matrix(expert, which);
        return (const uint8_t *)__ldcg((const uint64_t *)&device_experts[expert] + pair[which]);
    }

    DEVICE bool has(uint32_t expert) const {
        return device_experts ? matrix(expert, 0) != nullptr : experts.has(expert);
    }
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
    group_share group = {me, (uint16_t)expert, me < job.n_choices && job.has(expert), 0, 0};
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
        uint32_t before = 0, total = 0, n_blocks = gridDim.x;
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

/* In place of a plan, if each choice has blocks of its own. It needs no barrier, and no
 * block's pipeline drains between two groups. The blocks that are left over get an empty share. */
DEVICE group_share only_share(const expert_gemv_job &job) {
    uint32_t lane = threadIdx.x % WARP;
    uint32_t expert = __ldcg(&job.choices[min(lane, job.n_choices - 1)].expert);
    bool is_due = lane < job.n_choices && (job.has_all || job.has(expert));
    uint32_t due = __ballot_sync(ALL_LANES, is_due);
    if (!due) return {};
    uint32_t n_blocks = gridDim.x / __popc(due), place = blockIdx.x / n_blocks;
    uint32_t mine = __ballot_sync(ALL_LANES, is_due && __popc(due & ((1u << lane) - 1)) == place);
    if (!mine) return {};
    uint32_t choice = __ffs(mine) - 1, n_pairs = row_pairs::count(job.n_rows, job.gated);
    uint32_t length = ceil_div(n_pairs, n_blocks), first = (blockIdx.x - place * n_blocks) * length;
    return {choice, (uint16_t)__shfl_sync(ALL_LANES, expert, choice), 1, first,
            min(first + length, n_pairs)};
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
    part.pairs.data = job.matrix(share.expert, lane_which());
    part.pairs.n_rows = job.n_rows;
    part.pairs.first = share.first + threadIdx.x / WARP;
    part.pairs.step = blockDim.x / WARP;
    part.pairs.end = share.end;
    part.pairs.gated = job.gated;
    part.scale = scales ? scales + share.expert : nullptr;
    part.biases = biases ? biases + share.expert * job.n_rows : nullptr;
    part.gating = job.gating;
    part.adds = false;
    part.y = job.y + member(lane_token()) * job.n_rows;
    return part;
}

template <class F, int N_TOKENS>
DEVICE void multiply_shares(const expert_gemv_job &job, group_share share, uint32_t n_shares,
                            const block_plan &plan, void *shared) {
#pragma unroll 1
    for (uint32_t i = 1;; share = plan.shares[i++]) {
        multiply_part<F, N_TOKENS>(part_of<N_TOKENS>(job, share), shared);
        if (i == n_shares) return;
        __syncthreads();
    }
}

/* For one token, the bound lets a block start beside one of routing. */
template <int N_TOKENS>
KERNEL(N_TOKENS == 1 ? MAX_THREADS * 5 / 4 : MAX_THREADS, 1)
void multiply(JOB(expert_gemv_job) job) {
    extern __shared__ uint4 memory[];
    __shared__ block_plan plan;
    /* Down starts only once gate and up have the choices, so it can plan and fetch ahead. */
    if (job.gated) await_inputs();
    group_share first;
    uint32_t n_shares;
    if (N_TOKENS == 1 && job.has_own_blocks) {
        first = only_share(job), n_shares = first.first < first.end;
    } else {
        make_plan<N_TOKENS>(job, plan);
        first = plan.shares[0], n_shares = plan.n_shares;
    }
    if (n_shares == 0) return await_inputs();
#define CASE(TYPE, F)                                                                              \
    if (job.type == TYPE) return multiply_shares<F, N_TOKENS>(job, first, n_shares, plan, memory);
    INT_FORMATS(CASE)
    FLOAT_FORMATS(CASE)
#undef CASE
}

bool fits(const kern_cuda *gpu, quant_type type, uint32_t group_size, uint32_t n_cols,
          unsigned n_warps) {
    size_t plan_bytes = round_up(sizeof(block_plan), CHUNK);
    return plan_bytes + block_bytes(type, group_size, n_cols, n_warps) <= gpu->block_shared_bytes;
}

/* With the experts that are not done and have the first one's distance, which then are done too.
 * Returns false if there are none. */
bool fill_table(const kern_experts &op, const kern_expert_matrix (&pair)[2], bool *is_done,
                expert_gemv_job *job, bool *has_more) {
    expert_table *table = &job->experts;
    bool has_any = *has_more = false;
    job->has_all = true;
    for (uint32_t i = 0; i < op.n_experts; i++) {
        const void *const *matrices = op.host_experts[i].matrices;
        ptrdiff_t distance = (intptr_t)matrices[pair[1]] - (intptr_t)matrices[pair[0]];
        bool is_due = matrices[pair[0]] && !is_done[i];
        if (is_due && !has_any) table->distance = distance, has_any = true;
        bool fits = is_due && distance == table->distance;
        table->put(i, fits ? matrices[pair[0]] : nullptr);
        is_done[i] |= fits;
        job->has_all &= fits;
        *has_more |= is_due && !fits;
    }
    return has_any;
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
    expert_gemv_job job = {op.choices,
                           n_choices,
                           is_down ? 1 : op.n_choices,
                           group_size,
                           in,
                           type,
                           is_down ? op.n_embd : op.n_ffn,
                           gated,
                           group_size == 1 && n_choices <= WARP &&
                               MIN_CHOICE_BLOCKS * n_choices <= gpu->n_multiprocessors,
                           false,
                           op.gating,
                           {op.scales[pair[0]], op.scales[pair[1]]},
                           {op.biases[pair[0]], op.biases[pair[1]]},
                           y,
                           op.device_experts,
                           {pair[0], pair[1]},
                           {}};
    size_t size = block_bytes(type, group_size, in.n_cols, n_warps);
    launch_shape shape = lone_blocks(gpu, gpu->n_multiprocessors, n_warps, size);
    auto kernel = group_size == 1 ? multiply<1> : multiply<MAX_TOKENS>;
    if (op.device_experts) return launch(gpu, kernel, shape, job, err);
    bool is_done[KERN_MAX_EXPERTS] = {}, has_more = true;
    while (has_more && fill_table(op, pair, is_done, &job, &has_more))
        if (launch(gpu, kernel, shape, job, err) < 0) return -1;
    return 0;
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

int expert_gemv(kern_cuda *gpu, const kern_experts &op, err *err) {
    float *hidden = (float *)op.scratch;
    int result = op.caps.gate > 0
                     ? multiply_capped(gpu, op, hidden, err)
                     : multiply_groups(gpu, op, {KERN_GATE, KERN_UP}, input_of(op), hidden, err);
    if (result < 0) return -1;
    input in = {hidden, nullptr, 0, op.n_ffn, op.n_ffn};
    return multiply_groups(gpu, op, {KERN_DOWN, KERN_DOWN}, in, op.outputs, err);
}
