/* A few tokens' experts whose rows take at most 2 KiB, in two launches: gate and up, then down.
 * Unpacking limits it about as much as memory does.
 *
 * A warp of gemv.cuh would spend more on fetching such a row and on adding up its lanes than on the
 * products. Here a block copies a strip of whole rows at once, and a row has one to eight lanes.
 * Several blocks share a multiprocessor, so some compute while others wait for their strips. */
#include "kernels/cuda/expert_strips.cuh"

#include "kernels/cuda/expert_gemv.cuh"

namespace {

constexpr int N_THREADS = 4 * WARP, MAX_ROW_LANES = 8;
constexpr uint32_t MAX_CHOICES = 2 * WARP; /* of all tokens */
/* With these, any card's multiprocessor holds a block, and usually several. */
constexpr size_t MAX_STRIP_BYTES = 32 << 10;
constexpr uint32_t MAX_COLS = 4096;

struct strips_job {
    const kern_choice *choices;
    uint32_t n_choices;   /* of all tokens */
    uint32_t row_choices; /* that share a row of x */
    uint32_t group_size;  /* at most */
    input in;
    quant_type type;
    uint32_t n_rows, row_lanes;
    uint32_t n_matrices; /* gate and up, or down alone */
    uint32_t slot_bytes; /* in shared memory, for a strip of one */
    kern_gating gating;
    const float *scales[2], *biases[2];
    float *y; /* [n_choices][n_rows] */
    expert_table experts;
};
static_assert(sizeof(strips_job) <= 4096);

/* The choices of one expert that share a pass over its matrices. The first leads them. */
struct choice_group {
    uint32_t expert, n_members = 0;
    uint32_t members = 0; /* a byte for each */

    /* By each whole warp. It has no members unless the block's choice leads. */
    DEVICE choice_group(const strips_job &job) {
        uint32_t lane = threadIdx.x % WARP, me = blockIdx.x;
        auto expert_of = [&](uint32_t choice) {
            return choice < job.n_choices ? __ldcg(&job.choices[choice].expert) : UINT32_MAX;
        };
        uint32_t low = expert_of(lane), high = expert_of(WARP + lane);
        expert = expert_of(me);
        uint64_t same = (uint64_t)__ballot_sync(ALL_LANES, high == expert) << WARP |
                        __ballot_sync(ALL_LANES, low == expert);
        uint64_t later = same >> me << me;
        if (__popcll(same ^ later) % job.group_size || !job.experts.has(expert)) return;
        for (; later && n_members < job.group_size; later &= later - 1)
            members |= (__ffsll((long long)later) - 1) << 8 * n_members++;
    }

    DEVICE uint32_t member(uint32_t i) const { return members >> 8 * i & 0xff; }
};

/* The block's rows, and this lane's. A row of gate and the same of up have neighbouring lanes. */
struct strip {
    uint32_t first_row, n_rows, which, my_row;

    DEVICE strip(const strips_job &job) {
        uint32_t most_rows = N_THREADS / (job.row_lanes * job.n_matrices);
        first_row = blockIdx.y * most_rows;
        n_rows = min(most_rows, job.n_rows - first_row);
        which = threadIdx.x / job.row_lanes % job.n_matrices;
        my_row = threadIdx.x / job.row_lanes / job.n_matrices;
    }

    /* Starts to copy them. Returns where this lane's will be; spare lanes repeat the last. */
    DEVICE const uint8_t *fetch(const strips_job &job, uint32_t expert, uint32_t row_bytes,
                                uint8_t *slots) const {
        const uint8_t *starts[2];
#pragma unroll
        for (int m = 0; m < 2; m++)
            starts[m] = job.experts.matrix(expert, job.n_matrices == 1 ? KERN_DOWN : m) +
                        first_row * row_bytes;
#pragma unroll
        for (int m = 0; m < 2; m++) {
            uint32_t skew = (uintptr_t)starts[m] % CHUNK;
            uint32_t size = m < job.n_matrices ? skew + n_rows * row_bytes : 0;
#pragma unroll 4
            for (uint32_t at = threadIdx.x * CHUNK; at < size; at += N_THREADS * CHUNK)
                fetch_chunk(slots + m * job.slot_bytes + at, starts[m] - skew + at);
        }
        return slots + which * job.slot_bytes + (uintptr_t)(which ? starts[1] : starts[0]) % CHUNK +
               min(my_row, n_rows - 1) * row_bytes;
    }
};

template <class F>
DEVICE void multiply_row(float (&sums)[MAX_TOKENS], const uint8_t *row, uint32_t row_lanes,
                         const rounded_x &x, uint32_t n_tokens, const void *table) {
    auto add = [&](const int_group &w, uint32_t t, uint32_t g) {
        rounded_group mine = x.at(t, g);
        sums[t] = fmaf(mine.scale.x, dot<F>(w, mine), sums[t]);
    };
#pragma unroll 2
    for (uint32_t g = threadIdx.x & (row_lanes - 1); g < x.n_groups; g += row_lanes) {
        int_group w = unpack<F>(row, g, table);
        add(w, 0, g);
#pragma unroll
        for (int t = 1; t < MAX_TOKENS && t < n_tokens; t++) add(w, t, g);
    }
}

/* The grid is [strip][choice]. Shared memory has x, the strips and the code table. */
KERNEL(N_THREADS, 6)
void multiply(JOB(strips_job) job) {
    extern __shared__ uint4 memory[];
    __shared__ warp_squares squares;
    /* Down starts only once gate and up have the choices, so it can fetch ahead. */
    bool is_gated = job.n_matrices == 2;
    if (is_gated) await_inputs();
    choice_group group(job);
    if (group.n_members == 0) return await_inputs();

    rounded_x x(job.in.n_cols, (uint8_t *)memory);
    uint8_t *slots = (uint8_t *)memory + rounded_x::size(job.group_size, job.in.n_cols);
    uint8_t *table = slots + job.n_matrices * job.slot_bytes;
    uint32_t row_bytes = 0;
    bool has_scale = false;
    visit_format(job.type, [&](auto f) {
        using F = decltype(f);
        fetch_table<F>(table);
        row_bytes = F::bytes(job.in.n_cols), has_scale = F::has_matrix_scale;
    });
    strip mine(job);
    const uint8_t *my_row = mine.fetch(job, group.expert, row_bytes, slots);
    fetch_commit();
    await_inputs();

#pragma unroll 1
    for (uint32_t t = 0; t < group.n_members; t++)
        load_token(job.in, group.member(t) / job.row_choices, t, x, squares);
    uint32_t row = mine.first_row + min(mine.my_row, mine.n_rows - 1);
    const float *scales = job.scales[mine.which], *biases = job.biases[mine.which];
    float scale = has_scale && scales ? scales[group.expert] : 1;
    float bias = biases ? biases[group.expert * job.n_rows + row] : 0;
    fetch_wait<0>();
    __syncthreads();

    float sums[MAX_TOKENS] = {};
    visit_format(job.type, [&](auto f) {
        multiply_row<decltype(f)>(sums, my_row, job.row_lanes, x, group.n_members, table);
    });
    bool stores = mine.my_row < mine.n_rows && threadIdx.x % (job.row_lanes * job.n_matrices) == 0;
#pragma unroll
    for (int t = 0; t < MAX_TOKENS && t < group.n_members; t++) {
        float sum = sums[t];
        for (uint32_t step = 1; step < job.row_lanes; step *= 2)
            sum += __shfl_xor_sync(ALL_LANES, sum, step);
        sum = fmaf(sum * norm_factor(job.in, t, squares), scale, bias);
        if (is_gated)
            sum = apply_gating(job.gating, sum, __shfl_xor_sync(ALL_LANES, sum, job.row_lanes));
        if (stores) job.y[group.member(t) * job.n_rows + row] = sum;
    }
}

/* As few as keep a block's strips within their limit. */
uint32_t count_row_lanes(quant_type type, uint32_t n_cols) {
    uint32_t count = 1;
    while (N_THREADS * quant_bytes(type, n_cols) > count * MAX_STRIP_BYTES) count *= 2;
    return count;
}

int multiply_strips(kern_cuda *gpu, const kern_experts &op, kern_expert_matrix first, input in,
                    float *y, err *err) {
    bool is_down = first == KERN_DOWN;
    kern_expert_matrix last = is_down ? KERN_DOWN : KERN_UP;
    quant_type type = op.types[first];
    uint32_t n_matrices = is_down ? 1 : 2, row_lanes = count_row_lanes(type, in.n_cols);
    uint32_t strip_rows = N_THREADS / (row_lanes * n_matrices);
    strips_job job = {op.choices,
                      op.n_tokens * op.n_choices,
                      is_down ? 1 : op.n_choices,
                      (uint32_t)min_u64(op.n_tokens, MAX_TOKENS),
                      in,
                      type,
                      is_down ? op.n_embd : op.n_ffn,
                      row_lanes,
                      n_matrices,
                      (uint32_t)round_up(strip_rows * quant_bytes(type, in.n_cols), CHUNK) +
                          2 * CHUNK,
                      op.gating,
                      {op.scales[first], op.scales[last]},
                      {op.biases[first], op.biases[last]},
                      y,
                      {}};
    launch_shape shape = {dim3(job.n_choices, div_up(job.n_rows, strip_rows)), N_THREADS,
                          rounded_x::size(job.group_size, in.n_cols) + n_matrices * job.slot_bytes +
                              table_bytes_of(type)};
    return job.experts.for_each_set(op, [&] { return launch(gpu, multiply, shape, job, err); });
}

} // namespace

int expert_strips_load(kern_cuda *gpu, err *err) {
    return load_kernels(gpu, err, multiply);
}

/* With too few strips to give each multiprocessor several, nothing would hide their latency. */
bool expert_strips_suits(const kern_cuda *gpu, const kern_experts &op) {
    constexpr uint32_t MIN_BLOCKS_EACH = 3;
    auto is_short = [](quant_type type, uint32_t n_cols) {
        return is_quantized(type) && n_cols <= MAX_COLS &&
               count_row_lanes(type, n_cols) <= MAX_ROW_LANES;
    };
    uint64_t n_choices = (uint64_t)op.n_tokens * op.n_choices;
    if (op.n_tokens == 1 || n_choices > MAX_CHOICES || op.caps.gate > 0 ||
        !is_short(op.types[KERN_GATE], op.n_embd) || !is_short(op.types[KERN_DOWN], op.n_ffn))
        return false;
    uint64_t n_lanes = n_choices * 2 * op.n_ffn * count_row_lanes(op.types[KERN_GATE], op.n_embd);
    return n_lanes / N_THREADS >= MIN_BLOCKS_EACH * gpu->n_multiprocessors;
}

int expert_strips(kern_cuda *gpu, const kern_experts &op, err *err) {
    float *hidden = (float *)op.scratch;
    if (multiply_strips(gpu, op, KERN_GATE, input_of(op), hidden, err) < 0) return -1;
    input in = {hidden, nullptr, 0, op.n_ffn, op.n_ffn};
    return multiply_strips(gpu, op, KERN_DOWN, in, op.outputs, err);
}
