/* Attention for a few tokens on a short context, where only latency counts: the steps that follow
 * the kernel before must be few.
 *
 * A block takes one head of one token. It fetches the old keys and values while that kernel still
 * runs, and makes the new ones that it sees for itself, so it waits for no other block. Slots are
 * counted back from the token's own, in rounds in which each thread has 8 columns of one slot. */
#include "kernels/cuda/attention.cuh"

namespace {

constexpr int SHORT_WARPS = 8, SHORT_THREADS = SHORT_WARPS * WARP;
constexpr int N_ROUNDS = 8;    /* of a run, which is in shared memory at once */
constexpr int MAX_RUNS = 4;    /* for a multiprocessor; beyond that, `attend` is faster */
constexpr int MAX_TOKENS = 32; /* the first run holds them */

constexpr uint32_t count_run_slots(uint32_t head_size) {
    return N_ROUNDS * SHORT_THREADS * 8 / head_size;
}

template <int D>
struct shared_run {
    static constexpr int LANES = D / 8, ROUND_SLOTS = SHORT_THREADS / LANES;
    static constexpr int SLOTS = N_ROUNDS * ROUND_SLOTS;
    static_assert(SLOTS >= MAX_TOKENS);

    half keys[SLOTS][D], values[SLOTS][D], query[D];
    float sums[SHORT_WARPS][D], highest[SHORT_WARPS], totals[SHORT_WARPS], factor;

    static DEVICE uint32_t row(int round) { return round * ROUND_SLOTS + threadIdx.x / LANES; }
    static DEVICE uint32_t col() { return threadIdx.x % LANES * 8; }
};

/* The slots that the block's token sees. The grid is [token][head]. */
struct token_view {
    kern_span span;
    const uint32_t *mask;
    int first_slot, own_slot;
    uint32_t kv_head;

    DEVICE token_view(const attention_job &job) : span(*job.op.spans) {
        mask = job.op.tables + span.masks_at + blockIdx.y * span.mask_words;
        first_slot = job.op.first_slots ? job.op.first_slots[blockIdx.y] : 0;
        own_slot = span.first_slot + blockIdx.y;
        kv_head = blockIdx.x / job.group;
    }

    DEVICE bool sees(int slot) const {
        if (slot < first_slot) return false;
        int node = slot - (int)span.tree_slot;
        return !span.mask_words || node < 0 || mask[node / 32] >> node % 32 & 1;
    }
};

/* Starts to fetch this thread's part of the stored slots from `last` back. Returns a bit for each
 * round in which it sees its slot. */
template <int D>
DEVICE uint32_t fetch_run(const attention_job &job, const token_view &view, int last,
                          shared_run<D> &run) {
    uint32_t pages[N_ROUNDS], seen = 0;
#pragma unroll
    for (int r = 0; r < N_ROUNDS; r++) {
        int slot = last - (int)run.row(r);
        pages[r] = job.page(view.span, max(slot, view.first_slot) / PAGE);
        seen |= view.sees(slot) << r;
    }
#pragma unroll
    for (int r = 0; r < N_ROUNDS; r++) {
        uint32_t slot = last - run.row(r), at = slot % PAGE * D + run.col();
        if (!(seen >> r & 1) || slot >= view.span.first_slot) continue;
        fetch_chunk(&run.keys[run.row(r)][run.col()], job.keys(pages[r], view.kv_head) + at);
        fetch_chunk(&run.values[run.row(r)][run.col()], job.values(pages[r], view.kv_head) + at);
    }
    fetch_commit();
    return seen;
}

/* By one warp. */
template <int D>
DEVICE void load_query(const attention_job &job, const float *head, shared_run<D> &run) {
    float2 q[D / 2 / WARP];
    float squares = 0;
#pragma unroll
    for (int i = 0; i < D / 2 / WARP; i++) {
        uint32_t pair = i * WARP + threadIdx.x % WARP;
        float2 x = gather_pair(job, head, pair);
        squares += x.x * x.x + x.y * x.y;
        q[i] = rotate(job.op, blockIdx.y, pair, times(x, load_gains(job, job.op.q_norm, pair)));
    }
    float factor = job.op.scale * (job.op.q_norm ? norm_factor(job.op, squares) : 1);
    factor = pack_query(q, factor, run.query);
    if (threadIdx.x % WARP == 0) run.factor = factor;
}

/* By the other warps. The first head of a group also stores its own token's, on `page`. */
template <int D>
DEVICE void load_new_slots(const attention_job &job, const token_view &view, uint32_t page,
                           shared_run<D> &run) {
#pragma unroll 1
    for (uint32_t i = threadIdx.x; i < (blockIdx.y + 1) * D / 2; i += SHORT_THREADS - WARP) {
        uint32_t back = i / (D / 2), pair = i % (D / 2);
        if (back && !view.sees(view.own_slot - back)) continue;
        kv_pair made = make_pair<D>(job, blockIdx.y - back, view.kv_head, pair);
        uint32_t key = saturated_pair(made.key), value = saturated_pair(made.value);
        ((uint32_t *)run.keys[back])[pair] = key;
        ((uint32_t *)run.values[back])[pair] = value;
        if (back || blockIdx.x != view.kv_head * job.group) continue;
        uint32_t at = view.own_slot % PAGE * D / 2 + pair;
        ((uint32_t *)job.keys(page, view.kv_head))[at] = key;
        ((uint32_t *)job.values(page, view.kv_head))[at] = value;
    }
}

DEVICE void load_halves(float (&to)[8], const half *shared) {
    uint4 chunk = *(const uint4 *)shared;
    uint32_t words[] = {chunk.x, chunk.y, chunk.z, chunk.w};
#pragma unroll
    for (int i = 0; i < 4; i++) {
        float2 pair = __half22float2(bit_cast<half2>(words[i]));
        to[2 * i] = pair.x, to[2 * i + 1] = pair.y;
    }
}

/* A thread's columns of the softmax over its slots. `highest` is the whole warp's. */
template <int D>
struct lane_softmax {
    static constexpr int LANES = shared_run<D>::LANES;
    float sums[8] = {}, total = 0, highest = -FLT_MAX;

    /* A row that is not seen may hold anything. */
    DEVICE void add(const shared_run<D> &run, uint32_t seen) {
        float q[8], x[8], scores[N_ROUNDS], top = highest;
        load_halves(q, run.query + run.col());
#pragma unroll
        for (int r = 0; r < N_ROUNDS; r++) {
            load_halves(x, run.keys[run.row(r)] + run.col());
            float dot = 0;
#pragma unroll
            for (int i = 0; i < 8; i++) dot += q[i] * x[i];
            dot = __fmul_rn(lanes_sum<LANES>(dot), run.factor);
            top = fmaxf(top, scores[r] = seen >> r & 1 ? dot : -INFINITY);
        }
#pragma unroll
        for (int step = LANES; step < WARP; step *= 2)
            top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, step));
        float fade = fast_exp2(highest - top);
        highest = top, total *= fade;
#pragma unroll
        for (float &sum : sums) sum *= fade;
#pragma unroll
        for (int r = 0; r < N_ROUNDS; r++) {
            float weight = fast_exp2(scores[r] - top);
            load_halves(x, run.values[run.row(r)] + run.col());
            total += weight;
#pragma unroll
            for (int i = 0; i < 8; i++) sums[i] += seen >> r & 1 ? weight * x[i] : 0;
        }
    }

    DEVICE void hand_over(shared_run<D> &run) {
#pragma unroll
        for (int step = LANES; step < WARP; step *= 2) {
            total += __shfl_xor_sync(ALL_LANES, total, step);
#pragma unroll
            for (float &sum : sums) sum += __shfl_xor_sync(ALL_LANES, sum, step);
        }
        uint32_t warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
        if (lane == 0) run.highest[warp] = highest, run.totals[warp] = total;
#pragma unroll
        for (int i = 0; i < 8; i++)
            if (lane < LANES) run.sums[warp][run.col() + i] = sums[i];
    }
};

/* Element threadIdx.x of the result. */
template <int D>
DEVICE float join_warps(const shared_run<D> &run, float sink) {
    float top = sink, sum = 0;
#pragma unroll
    for (float highest : run.highest) top = fmaxf(top, highest);
    float total = fast_exp2(sink - top);
#pragma unroll
    for (int warp = 0; warp < SHORT_WARPS; warp++) {
        float weight = fast_exp2(run.highest[warp] - top);
        sum += weight * run.sums[warp][threadIdx.x];
        total += weight * run.totals[warp];
    }
    return __fdividef(sum, total);
}

/* The bound leaves registers for a block of a product. */
template <int D>
KERNEL(SHORT_THREADS, 3)
void attend_short(JOB(attention_job) job) {
    extern __shared__ uint4 memory[];
    auto &run = *(shared_run<D> *)memory;
    const kern_attention &op = job.op;
    size_t head = blockIdx.y * op.n_heads + blockIdx.x;
    token_view view(job);
    if (op.q_norm && threadIdx.x < 2 * WARP)
        prefetch(threadIdx.x < WARP ? op.k_norm : op.q_norm, D * sizeof(float));
    float sink = op.sinks ? op.sinks[blockIdx.x] * (float)M_LOG2E : -INFINITY, gate = 0;
    uint32_t own_page = job.page(view.span, view.own_slot / PAGE);

    lane_softmax<D> softmax;
#pragma unroll 1
    for (int last = view.own_slot; last >= view.first_slot; last -= run.SLOTS) {
        uint32_t seen = fetch_run(job, view, last, run);
        if (last == view.own_slot) {
            await_inputs();
            if (op.is_gated && threadIdx.x < D) gate = job.query(head)[D + threadIdx.x];
            if (threadIdx.x / WARP == SHORT_WARPS - 1)
                load_query(job, job.query(head), run);
            else
                load_new_slots(job, view, own_page, run);
            __syncthreads();
        }
        fetch_wait<0>(); /* a thread reads only what it has fetched itself */
        softmax.add(run, seen);
    }
    softmax.hand_over(run);
    __syncthreads();
    if (threadIdx.x < D)
        op.out[head * D + threadIdx.x] = join_warps(run, sink) * (op.is_gated ? sigmoid(gate) : 1);
}

template <int D>
int launch_short(kern_cuda *gpu, const attention_job &job, err *err) {
    static_assert(sizeof(shared_run<D>) <= MIN_SHARED_BYTES);
    dim3 grid(job.op.n_heads, job.op.n_tokens);
    return launch(gpu, attend_short<D>, {grid, SHORT_THREADS, sizeof(shared_run<D>)}, job, err);
}

} // namespace

int attention_short_load(kern_cuda *gpu, err *err) {
    return load_kernels(gpu, err, attend_short<64>, attend_short<128>, attend_short<256>);
}

bool attention_is_short(const kern_cuda *gpu, const kern_attention &op, uint32_t n_pages) {
    uint32_t size = op.kv.head_size;
    if (!op.out || op.n_spans > 1 || op.n_tokens > MAX_TOKENS || op.cells || op.relative.table ||
        op.kv.latent_size || op.kv.type != QUANT_F16 || (size != 64 && size != 128 && size != 256))
        return false;
    uint64_t n_turns = div_up(op.n_tokens * op.n_heads, gpu->n_multiprocessors);
    return n_turns * div_up(n_pages * PAGE, count_run_slots(size)) <= MAX_RUNS;
}

int attention_short(kern_cuda *gpu, const attention_job &job, err *err) {
    if (gpu->written_states == job.op.kv.data) gpu->follows_operation = false;
    if (job.op.kv.head_size == 64) return launch_short<64>(gpu, job, err);
    return (job.op.kv.head_size == 128 ? launch_short<128> : launch_short<256>)(gpu, job, err);
}
