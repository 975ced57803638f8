/* A mixture's experts for one token, in one launch. Latency limits it, so if all experts are in
 * VRAM that launch also routes and mixes.
 *
 * 1. Each block scores a few experts and posts their keys. Then each chooses for itself.
 * 2. Each chosen expert has a team of blocks, and so may a shared one. It multiplies by gate and
 *    up, and posts the hidden values.
 * 3. Each block takes the same rows of every expert's down, which arrive while it waits for those
 *    values. So it has all that it needs to mix these rows.
 *
 * Blocks can wait for each other since each has a multiprocessor to itself, which only MPS could
 * deny it. */
#include "kernels/cuda/expert_gemv.cuh"
#include "kernels/cuda/mailbox.cuh"
#include "kernels/cuda/route.cuh"

#include <algorithm>

namespace {

constexpr uint32_t MIN_TEAM_BLOCKS = 2;   /* with fewer, too many blocks could be left over */
constexpr uint32_t MAX_HIDDEN = 20480;    /* of all experts; larger ones hide their latency */
constexpr uint32_t MAX_BLOCK_PAIRS = 128; /* up to which per_block_pairs divides exactly */
constexpr uint32_t MAX_SCORED = 16;       /* by one block */

struct alignas(CACHE_LINE_BYTES) mixture_mail {
    uint32_t hidden[MAX_HIDDEN];     /* of each due expert, end to end */
    uint32_t keys[KERN_MAX_EXPERTS]; /* in the order of the threads that have their experts */
    uint32_t shared_weight;
};

__device__ mailboxes<mixture_mail> mail;

enum { ROUTED, SHARED };

struct down_product {
    const uint8_t *data; /* of the shared expert */
    const float *scales, *biases;
    float *y;
    quant_type type;
    uint32_t n_cols;
};

struct token_job {
    /* The routed ones have the first expert's scales and biases, and no data. Their down has the
     * first choice's y, and their gate and up have none. Without a shared expert, its n_cols are 0.
     */
    kern_matmul gate_up[2];
    down_product down[2];
    const kern_choice *choices;
    uint32_t n_choices, n_embd;
    uint32_t n_routed_blocks, n_routed_warps; /* in gate and up, and in down */
    uint32_t block_pairs, per_block_pairs;    /* of down's rows, and 2^20 / that, rounded up */
    uint32_t outputs_at, down_table_bytes;    /* in shared memory */
    bool is_x_ready;                          /* before the last kernel has ended */

    bool routes, mixes_shared, overwrites;
    kern_route route;
    float *y; /* to mix into, or NULL */
    expert_table experts;
};
static_assert(sizeof(token_job) <= 4096);

struct due_expert {
    kern_expert weights;
    uint32_t index, choice;
    float weight;
};

/* The chosen experts that are present, in the order of their choices, and then the shared one. */
struct due_experts {
    uint32_t count; /* without the shared one */
    due_expert at[KERN_MAX_CHOICES + 1];
};

/* Choosing */

/* Of its rank, and then by the lower expert. */
using ranking = unsigned long long;

/* It lies where the rings will be, and the block's rows of the router follow it. */
struct alignas(CHUNK) choosing_memory {
    uint32_t warp_best[MAX_WARPS], n_candidates;
    ranking candidates[KERN_MAX_EXPERTS];
    float sums[MAX_SCORED][SCORE_WARPS];
    square_sum squares[SCORE_WARPS];

    DEVICE float *router_rows() { return (float *)(this + 1); }
};

__host__ __device__ uint32_t count_scores(const kern_route &op) {
    return op.n_experts + !!op.shared_router;
}

/* Calls visit(k, expert) for the block's k-th expert, if this thread's half of the block has it. */
template <class Visit>
DEVICE void for_my_scores(const kern_route &op, Visit visit) {
    constexpr uint32_t N_HALVES = MAX_WARPS / SCORE_WARPS;
    for (uint32_t k = warp_index() / SCORE_WARPS; blockIdx.x + k * gridDim.x < count_scores(op);
         k += N_HALVES)
        visit(k, blockIdx.x + k * gridDim.x);
}

template <class Visit>
DEVICE void for_my_cols(const kern_route &op, Visit visit) {
    constexpr uint32_t N_THREADS = SCORE_WARPS * WARP;
#pragma unroll 1
    for (uint32_t col = threadIdx.x % N_THREADS * 8; col < op.n_embd; col += N_THREADS * 8)
        visit(col);
}

/* A thread fetches what it will read itself. */
DEVICE void fetch_router(const kern_route &op, choosing_memory &memory) {
    for_my_scores(op, [&](uint32_t k, uint32_t expert) {
        for_my_cols(op, [&](uint32_t col) {
            for (uint32_t at = col; at < col + 8; at += CHUNK / sizeof(float))
                fetch_chunk(memory.router_rows() + k * op.n_embd + at, router_row(op, expert) + at);
        });
    });
    fetch_commit();
}

/* What all blocks will soon read, from wherever it has gone since the last token. */
DEVICE void prefetch_for_routing(const token_job &job) {
    const kern_route &op = job.route;
    uint32_t warp = threadIdx.x / WARP;
    if (warp == 0 && op.norm) prefetch(op.norm, op.n_embd * sizeof(float));
    if (warp == 2 || warp == 3) prefetch(mail.boxes[warp % 2].keys, sizeof mail.boxes->keys);
}

/* With the bits of route.cu's. */
DEVICE void post_scores(const kern_route &op, choosing_memory &memory, mixture_mail &box) {
    input in = {op.x, op.norm, op.norm_eps, op.n_embd, op.n_embd};
    uint32_t warp = threadIdx.x / WARP % SCORE_WARPS, mine = blockIdx.x + threadIdx.x * gridDim.x;
    float bias = op.bias && mine < op.n_experts ? op.bias[mine] : 0;
    for_my_scores(op, [&](uint32_t k, uint32_t) {
        float sum = 0, w[8];
        square_sum squares = {};
        for_my_cols(op, [&](uint32_t col) {
            octet token;
            token.load(in, 0, col);
            fetch_wait<0>();
            load_eight(w, memory.router_rows() + k * op.n_embd + col);
            token.apply_gain(squares);
#pragma unroll
            for (int i = 0; i < 8; i++) sum = fmaf(w[i], token.x[i], sum);
        });
        memory.sums[k][warp] = lanes_sum(sum);
        if (k == 0) memory.squares[warp] = squares.over_lanes();
    });
    __syncthreads();
    if (mine >= count_scores(op)) return;
    float sum = 0;
    square_sum squares = {};
#pragma unroll
    for (int i = 0; i < SCORE_WARPS; i++)
        sum += memory.sums[threadIdx.x][i], squares.add(memory.squares[i]);
    float factor = squares.norm_factor(in);
    if (mine < op.n_experts)
        post_word(&box.keys[mine % MAX_WARPS * WARP + mine / MAX_WARPS],
                  key_of(fmaf(sum, factor, bias)));
    else
        post_word(&box.shared_weight, word_of(sigmoid(sum * factor)));
}

/* What a thread knows of its own expert. Neighbours lie in different warps. */
struct own_expert {
    uint32_t index;
    kern_expert weights;
    float rank_bias;

    /* As parameters, a warp's entries of the table would be read one by one. */
    DEVICE own_expert(const token_job &job)
        : index(threadIdx.x % WARP * MAX_WARPS + threadIdx.x / WARP) {
        static_assert(KERN_MAX_EXPERTS == MAX_THREADS);
        const expert_table &table = *opaque(&job.experts);
        const uint8_t *gate = table.gate(index);
        weights = {
            {gate, gate + table.distance(index, KERN_UP), gate + table.distance(index, KERN_DOWN)}};
        const kern_route &op = job.route;
        rank_bias = op.rank_bias && index < op.n_experts ? op.rank_bias[index] : 0;
    }
};

/* By the whole block, before a barrier. It leaves scores in place of the weights. Only experts that
 * match the best one of the n_choices-th best warp can be chosen, and these few are sorted by
 * counting. */
DEVICE void choose_due(const kern_route &op, const own_expert &mine, const mixture_mail &box,
                       choosing_memory &memory, due_experts &due) {
    uint32_t key = mine.index < op.n_experts ? await_word(&box.keys[threadIdx.x]) : 0;
    float score = from_ordered_bits(key);
    if (key && op.rank_bias) key = key_of(sigmoid_rank(score, mine.rank_bias));
    memory.warp_best[threadIdx.x / WARP] = __reduce_max_sync(ALL_LANES, key);
    memory.n_candidates = 0;
    __syncthreads();

    /* Each half of a warp counts in half of the list. */
    uint32_t best = memory.warp_best[threadIdx.x % MAX_WARPS], others[MAX_WARPS / 2], n_above = 0;
    load_chunks(others, memory.warp_best + lane_which() * (MAX_WARPS / 2));
#pragma unroll
    for (uint32_t other : others) n_above += other > best;
    n_above += __shfl_xor_sync(ALL_LANES, n_above, ROW_LANES);
    uint32_t bar = __reduce_min_sync(ALL_LANES, n_above < op.n_choices ? best : UINT32_MAX);
    bool is_candidate = key && key >= bar;
    ranking own = (ranking)key << 32 | ~mine.index;
    if (is_candidate) memory.candidates[atomicAdd(&memory.n_candidates, 1)] = own;
    __syncthreads();

    if (!is_candidate) return;
    uint32_t place = 0;
#pragma unroll 4
    for (uint32_t i = 0; i < memory.n_candidates; i++) place += memory.candidates[i] > own;
    if (place < op.n_choices) due.at[place] = {mine.weights, mine.index, place, score};
}

/* By one warp, while the first weights are on their way. */
DEVICE void weigh_due(const kern_route &op, const mixture_mail &box, due_experts &due) {
    uint32_t lane = threadIdx.x % WARP;
    auto &mine = due.at[min(lane, op.n_choices - 1)];
    float weight = op.rank_bias ? weigh_by_share(op, sigmoid(mine.weight))
                                : weigh_by_softmax(op, mine.index, mine.weight);
    float shared_weight = op.shared_router ? float_of(await_word(&box.shared_weight)) : 1;
    if (lane <= op.n_choices) due.at[lane].weight = lane < op.n_choices ? weight : shared_weight;
    if (blockIdx.x != 0) return;
    if (lane < op.n_choices) op.choices[lane] = {mine.index, weight};
    if (op.shared_router) *op.shared_weights = shared_weight;
}

/* By the first warp, if another kernel has chosen. Returns how many are present. */
DEVICE uint32_t list_due(const token_job &job, due_experts &due) {
    uint32_t lane = threadIdx.x, expert = __ldcg(&job.choices[min(lane, job.n_choices - 1)].expert);
    kern_expert mine;
#pragma unroll
    for (int m = 0; m < KERN_EXPERT_MATRICES; m++) mine.matrices[m] = job.experts.matrix(expert, m);
    bool is_due = lane < job.n_choices && mine.matrices[KERN_GATE];
    uint32_t all_due = __ballot_sync(ALL_LANES, is_due);
    if (is_due) due.at[__popc(all_due & ((1u << lane) - 1))] = {mine, expert, lane, 0};
    return __popc(all_due);
}

DEVICE void end_due(const token_job &job, uint32_t count, due_experts &due) {
    const kern_matrix *w = job.gate_up[SHARED].w;
    due.count = count;
    due.at[count] = {{{w[KERN_GATE].data, w[KERN_UP].data, job.down[SHARED].data}}, 0, 0, 0};
}

/* Gate and up */

/* For numbers below 2^16. */
DEVICE uint32_t small_quotient(uint32_t a, uint32_t b) {
    return (uint32_t)__fdividef(a + 0.5f, b);
}

struct gated_pairs {
    uint32_t first, step, end;

    DEVICE uint32_t row(uint32_t pair, uint32_t) const { return pair; }
};

/* A block's part of one expert. */
struct gate_up_part {
    input in;
    uint32_t n_tokens;
    gated_pairs pairs;
    const kern_matmul &op;
    const due_expert &expert;
    const uint8_t *data;
    uint32_t *hidden;

    DEVICE const uint8_t *matrix(uint32_t) const { return data; }
    DEVICE uint32_t first_group(uint32_t) const { return 0; }

    DEVICE float matrix_scale(uint32_t) const {
        return op.scales[lane_which()] ? op.scales[lane_which()][expert.index] : 1;
    }

    DEVICE auto result_of(uint32_t row, bool) const {
        const float *biases = lane_which() ? op.biases[1] : op.biases[0];
        float bias = biases && row < pairs.end ? biases[expert.index * pairs.end + row] : 0;
        return [=](float sum) {
            sum += bias;
            sum = 0 + apply_gating(op.gating, sum, __shfl_xor_sync(ALL_LANES, sum, ROW_LANES));
            if (row >= pairs.end || lane_which()) return;
            post_word(hidden + row, word_of(sum));
            if (op.y[0]) op.y[0][row] = sum;
        };
    }
};

/* The due experts share the routed blocks equally. A block that is left over has no pairs. */
DEVICE gate_up_part my_gate_up(const token_job &job, const kern_matmul &op, const due_experts &due,
                               uint32_t *hidden) {
    uint32_t n_routed = job.n_routed_blocks, n_rows = op.w[0].n_rows;
    uint32_t place = due.count, block = blockIdx.x - n_routed, n_blocks = gridDim.x - n_routed;
    if (blockIdx.x < n_routed) {
        n_blocks = small_quotient(n_routed, max(due.count, 1));
        place = min(small_quotient(blockIdx.x, n_blocks), due.count);
        block = place < due.count ? blockIdx.x - place * n_blocks : n_rows;
    }
    return {input_of(op),
            1,
            {warp_index() * n_blocks + block, MAX_WARPS * n_blocks, n_rows},
            op,
            due.at[place],
            (const uint8_t *)due.at[place].weights.matrices[lane_which()],
            hidden + place * job.down[ROUTED].n_cols};
}

/* Down */

/* The block's rows of all due experts are counted as one run of pairs. */
struct down_pairs {
    uint32_t first, step, end;
    uint32_t first_row;
    const token_job &job;

    DEVICE uint32_t place(uint32_t pair) const { return pair * job.per_block_pairs >> 20; }

    DEVICE uint32_t row(uint32_t pair, uint32_t which) const {
        return first_row + 2 * (pair - place(pair) * job.block_pairs) + which;
    }
};

/* A warp's part, which is of the routed experts or of the shared one. */
struct down_part {
    input in;
    uint32_t n_tokens;
    down_pairs pairs;
    const down_product &op;
    const due_experts &due;
    float *outputs; /* in shared memory, two for each pair */

    DEVICE const due_expert &expert_of(uint32_t pair) const {
        return due.at[min(pairs.place(pair), KERN_MAX_CHOICES)];
    }

    DEVICE const uint8_t *matrix(uint32_t pair) const {
        return (const uint8_t *)expert_of(pair).weights.matrices[KERN_DOWN];
    }

    DEVICE uint32_t first_group(uint32_t pair) const {
        return pairs.place(pair) * (pairs.job.down[ROUTED].n_cols / GROUP);
    }

    DEVICE float matrix_scale(uint32_t pair) const {
        return op.scales ? op.scales[expert_of(pair).index] : 1;
    }

    DEVICE auto result_of(uint32_t pair, bool) const {
        uint32_t row = pairs.row(pair, lane_which()), n_rows = pairs.job.n_embd;
        const due_expert &expert = expert_of(pair);
        float bias = op.biases && pair < pairs.end ? op.biases[expert.index * n_rows + row] : 0;
        return [=, &expert](float sum) {
            if (pair < pairs.end)
                op.y[expert.choice * n_rows + row] = outputs[2 * pair + lane_which()] = sum + bias;
        };
    }
};

/* If the last block with rows has too few, it repeats some of the one before. */
DEVICE down_part my_down(const token_job &job, const due_experts &due, void *shared) {
    uint32_t n_each = job.block_pairs, warp = warp_index(), n_routed = due.count * n_each;
    uint32_t first_row = 2 * blockIdx.x * n_each;
    bool is_shared = warp >= job.n_routed_warps;
    down_pairs pairs = {warp, job.n_routed_warps, n_routed, min(first_row, job.n_embd - 2 * n_each),
                        job};
    if (is_shared) {
        pairs.first = n_routed + warp - job.n_routed_warps;
        pairs.step = MAX_WARPS - job.n_routed_warps;
        pairs.end = n_routed + n_each;
    }
    if (first_row >= job.n_embd) pairs.end = 0;
    const down_product &op = job.down[is_shared];
    float *outputs = (float *)((uint8_t *)shared + job.outputs_at);
    return {{nullptr, nullptr, 0, op.n_cols, 0}, 1, pairs, op, due, outputs};
}

/* By the whole block. */
DEVICE void await_hidden(const uint32_t *hidden, uint32_t n_cols, rounded_x x) {
    constexpr int BATCH = 2, STRIDE = MAX_THREADS * 8;
    uint32_t mine = threadIdx.x % WARP * 8;
#pragma unroll 1
    for (uint32_t col = warp_index() * WARP * 8; col < n_cols; col += BATCH * STRIDE) {
        float values[BATCH][8];
        await_floats(values, hidden, col + mine, STRIDE, n_cols);
#pragma unroll
        for (int i = 0; i < BATCH; i++)
            if (i == 0 || col + i * STRIDE < n_cols) x.store(0, col + i * STRIDE + mine, values[i]);
    }
}

/* With the bits of mix.cu's. A thread takes a row. */
DEVICE void mix_row(const token_job &job, const down_part &part, float *y, float old) {
    const due_experts &due = part.due;
    auto output = [&](uint32_t place) {
        return part.outputs[2 * place * job.block_pairs + threadIdx.x];
    };
    float sum = 0;
    for (uint32_t place = 0; place < due.count; place++)
        sum = fmaf(due.at[place].weight, output(place), sum);
    *y =
        old + (job.mixes_shared ? fmaf(due.at[due.count].weight, output(due.count), sum) : sum + 0);
}

/* The bound lets a block start beside one of routing. */
KERNEL(MAX_THREADS * 5 / 4, 1)
void multiply(JOB(token_job) job) {
    extern __shared__ uint4 shared[];
    __shared__ due_experts due;
    const kern_matmul &gate_up = job.gate_up[blockIdx.x >= job.n_routed_blocks];
    int_memory first(shared, 1, gate_up.n_cols);
    uint32_t turn;
    if (job.routes) {
        auto &choosing = *(choosing_memory *)(&first.squares + 1);
        fetch_router(job.route, choosing);
        if (blockIdx.x == 0) prefetch_for_routing(job);
        own_expert mine(job);
        if (threadIdx.x == 0) end_due(job, job.n_choices, due);
        await_inputs();
        turn = mail.my_turn();
        post_scores(job.route, choosing, mail.boxes[turn]);
        load_token(input_of(gate_up), 0, 0, first.x, first.squares);
        choose_due(job.route, mine, mail.boxes[turn], choosing, due);
    } else {
        if (job.is_x_ready)
            __threadfence(); /* L1 may have an older x */
        else
            await_inputs();
        load_token(input_of(gate_up), 0, 0, first.x, first.squares);
        await_inputs();
        turn = mail.my_turn();
        if (warp_index() == 0) end_due(job, list_due(job, due), due);
    }
    __syncthreads();

    mixture_mail &box = mail.boxes[turn];
    gate_up_part part = my_gate_up(job, gate_up, due, box.hidden);
    piece_ring weights;
    weights.start(gate_up.w[0].type, part, first);
    uint32_t n_hidden = due.count * job.down[ROUTED].n_cols + job.down[SHARED].n_cols;
    if (blockIdx.x == gridDim.x - 1 && threadIdx.x < WARP)
        prefetch(box.hidden, n_hidden * sizeof *box.hidden);
    if (job.routes && warp_index() == MAX_WARPS - 1) weigh_due(job.route, box, due);
    mail.end_turn(turn);
    multiply_rounded<1>(gate_up.w[0].type, part, first, weights);

    down_part down = my_down(job, due, shared);
    int_memory second(shared, 1, n_hidden);
    weights.start(down.op.type, down, second, false);
    uint32_t row = down.pairs.first_row + threadIdx.x;
    bool mixes =
        job.y && threadIdx.x < 2 * job.block_pairs && row >= 2 * blockIdx.x * job.block_pairs;
    float old = mixes && !job.overwrites ? job.y[row] : 0;
    __syncthreads();
    if (job.down_table_bytes) {
        visit_format(job.down[ROUTED].type,
                     [&](auto f) { fetch_table<decltype(f)>(second.table); });
        fetch_commit();
    }
    await_hidden(box.hidden, n_hidden, second.x);
    if (job.down_table_bytes) fetch_wait<0>();
    multiply_rounded<1>(down.op.type, down, second, weights);
    if (job.y) __syncthreads();
    if (mixes) mix_row(job, down, job.y + row, old);
}

unsigned count_blocks(const kern_cuda *gpu) {
    return min_u64(gpu->n_multiprocessors, MAX_MAILBOX_BLOCKS);
}

/* All but the experts. Returns the bytes of shared memory. */
size_t describe(const kern_cuda *gpu, const kern_experts &op, token_job *job) {
    memset(job, 0, sizeof *job);
    kern_matmul &first = job->gate_up[ROUTED];
    first.n_tokens = 1, first.n_cols = op.n_embd, first.w[0].n_rows = op.n_ffn;
    first.x = op.x, first.norm = op.norm, first.norm_eps = op.norm_eps;
    first.epilogue = KERN_SWIGLU, first.gating = op.gating;
    for (int m : {KERN_GATE, KERN_UP})
        first.w[m].type = op.types[m], first.scales[m] = op.scales[m],
        first.biases[m] = op.biases[m];
    job->down[ROUTED] = {nullptr,    op.scales[KERN_DOWN], op.biases[KERN_DOWN],
                         op.outputs, op.types[KERN_DOWN],  op.n_ffn};
    job->choices = op.choices, job->n_choices = op.n_choices, job->n_embd = op.n_embd;
    job->n_routed_blocks = count_blocks(gpu), job->n_routed_warps = MAX_WARPS;
    size_t size = block_bytes(op.types[KERN_GATE], 1, op.n_embd, MAX_WARPS);

    if (const kern_matmul *down = op.shared[1]) {
        const kern_matmul &gate_up = job->gate_up[SHARED] = *op.shared[0];
        job->down[SHARED] = {(const uint8_t *)down->w[0].data,
                             down->scales[0],
                             down->biases[0],
                             down->y[0],
                             down->w[0].type,
                             down->n_cols};
        double routed = routed_share(op);
        job->n_routed_blocks =
            max_u64(round_down((uint64_t)(count_blocks(gpu) * routed), op.n_choices), op.n_choices);
        job->n_routed_warps = max_u64((uint64_t)(MAX_WARPS * routed), 1);
        size = max_u64(size, block_bytes(gate_up.w[0].type, 1, gate_up.n_cols, MAX_WARPS));
    }
    uint32_t n_hidden = op.n_choices * op.n_ffn + job->down[SHARED].n_cols;
    job->block_pairs = div_up(op.n_embd / 2, count_blocks(gpu));
    job->per_block_pairs = div_up(1 << 20, job->block_pairs);
    job->down_table_bytes = table_bytes_of(op.types[KERN_DOWN]);
    job->outputs_at = block_bytes(op.types[KERN_DOWN], 1, n_hidden, MAX_WARPS);
    return max_u64(size, job->outputs_at + (op.n_choices + 1) * job->block_pairs * sizeof(float2));
}

bool is_shared_plain(const kern_experts &op) {
    const kern_matmul &down = *op.shared[1];
    quant_type type = down.w[0].type;
    return down.x == op.shared[0]->y[0] && down.n_cols == op.shared[0]->w[0].n_rows && !down.norm &&
           down.epilogue == KERN_STORE && down.w[0].n_rows == op.n_embd &&
           (type == op.types[KERN_DOWN] || table_bytes_of(type) == 0);
}

/* Returns whether the launch that would have routed does it all. */
bool take_route(kern_cuda *gpu, launch_shape shape, token_job &job) {
    kern_route op;
    if (!job.experts.has_all || !is_route_held(gpu, &op) || op.choices != job.choices ||
        op.n_tokens > 1 || op.guess.choices || op.host_choices || op.host_x || op.weighs_by_root ||
        op.sigmoid.n_groups)
        return false;
    size_t n_scored = div_up(count_scores(op), shape.grid.x);
    if (n_scored > MAX_SCORED ||
        sizeof(choosing_memory) + n_scored * op.n_embd * sizeof(float) > MAX_WARPS * RING_BYTES)
        return false;
    job.routes = true, job.route = op;
    relaunch(gpu, multiply, shape, job);
    return true;
}

} // namespace

int expert_token_load(kern_cuda *gpu, err *err) {
    return load_kernels(gpu, err, multiply);
}

bool expert_token_suits(const kern_cuda *gpu, const kern_experts &op) {
    token_job job;
    return op.n_tokens == 1 && op.caps.gate == 0 && is_quantized(op.types[KERN_GATE]) &&
           is_quantized(op.types[KERN_DOWN]) &&
           MIN_TEAM_BLOCKS * op.n_choices <= count_blocks(gpu) &&
           (!op.shared[0] || is_shared_plain(op)) &&
           describe(gpu, op, &job) + sizeof(due_experts) <= gpu->block_shared_bytes &&
           op.n_choices * op.n_ffn + job.down[SHARED].n_cols <= MAX_HIDDEN &&
           job.block_pairs <= MAX_BLOCK_PAIRS;
}

int expert_token(kern_cuda *gpu, const kern_experts &op, err *err) {
    token_job job;
    launch_shape shape = lone_blocks(gpu, count_blocks(gpu), MAX_WARPS, describe(gpu, op, &job));
    return job.experts.for_each_set(op, [&] {
        if (take_route(gpu, shape, job)) return 0;
        job.is_x_ready = gpu->has_just_routed;
        return launch(gpu, multiply, shape, job, err);
    });
}

bool expert_token_takes_mix(kern_cuda *gpu, const kern_mix &op) {
    token_job job;
    launch_shape shape;
    if (!is_held(gpu, multiply, &shape, &job) || !job.routes || job.y || op.n_tokens > 1 ||
        op.choices != job.choices || op.outputs != job.down[ROUTED].y)
        return false;
    const float *weights = job.route.shared_router ? job.route.shared_weights : nullptr;
    if (op.shared && (op.shared != job.down[SHARED].y || op.shared_weights != weights))
        return false;
    job.y = op.y, job.mixes_shared = op.shared, job.overwrites = op.overwrites;
    relaunch(gpu, multiply, shape, job);
    return true;
}
