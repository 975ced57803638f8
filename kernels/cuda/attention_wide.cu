/* Attention with heads of up to 512, and with a latent cache. A warp has no registers for such a
 * row of results, nor has a block memory for a page of such keys and values.
 *
 * So four warps share 16 query rows, and each takes a quarter of the columns. They keep their
 * quarters of the queries in registers, add up their scores through shared memory, and then each
 * gathers its quarter of the values. A block is two such teams, and takes half a page at a step. */
#include "kernels/cuda/attention.cuh"

namespace {

constexpr int N_QUARTERS = 4, N_TEAMS = WIDE_TILE_ROWS / WARP_ROWS;
constexpr int WIDE_WARPS = N_TEAMS * N_QUARTERS, WIDE_THREADS = WIDE_WARPS * WARP;
constexpr int STEP_SLOTS = PAGE / 2, PAGE_STEPS = PAGE / STEP_SLOTS;
constexpr int VALUE_COLS = KERN_MAX_HEAD_SIZE / N_QUARTERS;

template <bool IS_LATENT>
constexpr int KEY_SIZE = IS_LATENT ? KERN_MAX_KEY_SIZE : KERN_MAX_HEAD_SIZE;

/* The buffers hold a step's keys and its values; in a latent cache, they take turns with the keys.
 * The queries pass through the second one before any of that. */
template <int D>
struct wide_tiles {
    half buffers[2][STEP_SLOTS][D + PAD];
    float4 scores[N_TEAMS][N_QUARTERS][STEP_SLOTS / 8][WARP];
    float factors[WIDE_TILE_ROWS]; /* as in row_notes */
    static_assert(WIDE_TILE_ROWS == STEP_SLOTS);
};

/* The half of a plane that a step takes, of which `slots` exist. */
template <int D, bool Q8>
DEVICE void fetch_step(half (&to)[STEP_SLOTS][D + PAD], const half *plane, uint32_t row_size,
                       uint32_t first_slot, slot_range slots) {
    constexpr int ROW_THREADS = WIDE_THREADS / STEP_SLOTS;
    constexpr int CHUNK_VALUES = Q8 ? CHUNK : CHUNK / sizeof(half);
    uint32_t row = threadIdx.x / ROW_THREADS, slot = first_slot + row;
#pragma unroll
    for (int first = 0; first < D; first += ROW_THREADS * CHUNK_VALUES) {
        uint32_t col = first + threadIdx.x % ROW_THREADS * CHUNK_VALUES;
        if (col >= D) break;
        bool exists = slots.has(slot) && col < row_size;
        uint32_t at = exists ? slot * row_size + col : 0;
        if constexpr (Q8) {
            uint4 q = exists ? ((const uint4 *)plane)[at / CHUNK] : uint4{};
            half scale =
                exists ? plane[PAGE / 2 * row_size + at / KERN_KV_BLOCK] : __ushort_as_half(0);
            expand_chunk(&to[row][col], q, scale);
        } else {
            fetch_chunk(&to[row][col], plane + at, exists ? CHUNK : 0);
        }
    }
}

/* A warp rotates a row at a time. Rows past the tile's end repeat its last one. */
template <bool IS_LATENT, int D>
DEVICE void load_wide_queries(const attention_job &job, const query_tile &t,
                              wide_tiles<D> &shared) {
    constexpr int LANE_PAIRS = D / 2 / WARP;
    const kern_attention &op = job.op;
    uint32_t lane = threadIdx.x % WARP, n_rows = ceil_div(t.n_rows, WARP_ROWS) * WARP_ROWS;
#pragma unroll 2
    for (uint32_t row = threadIdx.x / WARP; row < n_rows; row += WIDE_WARPS) {
        size_t head = t.head(op, min(row, t.n_rows - 1));
        const float *own = op.q + head * job.value_size;
        float2 q[LANE_PAIRS];
        float squares = 0;
#pragma unroll
        for (int i = 0; i < LANE_PAIRS; i++) {
            uint32_t pair = i * WARP + lane;
            float2 x = IS_LATENT
                           ? latent_pair(op.kv, op.q_turned + head * op.q_turned_stride, own, pair)
                           : gather_pair(job, own, pair);
            squares += x.x * x.x + x.y * x.y;
            if (!IS_LATENT) x = times(x, load_gains(job, op.q_norm, pair));
            q[i] = rotate(op, t.span.first_token + t.token(row), pair, x);
        }
        float factor = op.q_norm ? op.scale * norm_factor(op, squares) : op.scale;
        factor = pack_query(q, factor, shared.buffers[1][row]);
        if (lane == 0) shared.factors[row] = factor;
    }
}

template <int D>
struct quarter_rows : running_softmax<VALUE_COLS, STEP_SLOTS> {
    static constexpr int KEY_COLS = D / N_QUARTERS;
    using buffer = half[STEP_SLOTS][D + PAD];
    uint4 queries[KEY_COLS / 16];

    static DEVICE uint32_t team() { return threadIdx.x / WARP / N_QUARTERS; }
    static DEVICE uint32_t quarter() { return threadIdx.x / WARP % N_QUARTERS; }
    static DEVICE uint32_t row(int r) {
        return team() * WARP_ROWS + threadIdx.x % WARP / 4 + 8 * r;
    }

    DEVICE void take_queries(const buffer &from) {
        uint32_t lane = threadIdx.x % WARP, col = quarter() * KEY_COLS + lane / 16 * 8;
#pragma unroll
        for (int i = 0; i < KEY_COLS / 16; i++)
            queries[i] = load_tile_rows(&from[team() * WARP_ROWS + lane % 16][col + 16 * i]);
    }

    /* Leaves this quarter's share of the scores for the team. */
    DEVICE void score(const buffer &keys, wide_tiles<D> &shared) {
        uint32_t lane = threadIdx.x % WARP, slot = lane / 16 * 8 + lane % 8;
        uint32_t col = quarter() * KEY_COLS + lane / 8 % 2 * 8;
        memset(scores, 0, sizeof scores);
#pragma unroll
        for (int i = 0; i < KEY_COLS / 16; i++)
#pragma unroll
            for (int n = 0; n < STEP_SLOTS / 8; n += 2) {
                uint4 k = load_tile_rows(&keys[slot + 8 * n][col + 16 * i]);
                mma_halves(scores[n], queries[i], k.x, k.y);
                mma_halves(scores[n + 1], queries[i], k.z, k.w);
            }
#pragma unroll
        for (int n = 0; n < STEP_SLOTS / 8; n++)
            shared.scores[team()][quarter()][n][lane] = {scores[n][0], scores[n][1], scores[n][2],
                                                         scores[n][3]};
    }

    /* In the same order for all four, so that they get the same weights. */
    DEVICE void sum_scores(const wide_tiles<D> &shared) {
        memset(scores, 0, sizeof scores);
#pragma unroll
        for (int n = 0; n < STEP_SLOTS / 8; n++)
#pragma unroll
            for (int i = 0; i < N_QUARTERS; i++) {
                float4 part = shared.scores[team()][i][n][threadIdx.x % WARP];
                scores[n][0] += part.x, scores[n][1] += part.y;
                scores[n][2] += part.z, scores[n][3] += part.w;
            }
    }

    DEVICE void finish(const attention_job &job, const query_tile &t, int r) const {
        uint32_t first = quarter() * VALUE_COLS + threadIdx.x % 4 * 2;
        float sum = lanes_sum<4>(total[r]);
        if (row(r) >= t.n_rows) return;
        bool split = job.n_splits > 1;
        size_t head = t.head(job.op, row(r));
        float *to = split ? job.partial(head, blockIdx.z) : job.op.out + head * job.value_size;
        float factor = split ? 1 : __fdividef(1, sum);
#pragma unroll
        for (int n = 0; n < VALUE_COLS / 8; n++)
            if (8 * n + first < job.value_size)
                *(float2 *)(to + 8 * n + first) = {out[n][2 * r] * factor,
                                                   out[n][2 * r + 1] * factor};
        if (split && first == 0) *(float2 *)(to + job.value_size) = {highest[r], sum};
    }
};

/* Steps count from the sequence's start. Each buffer is filled while the other is in use. */
template <bool IS_LATENT, bool Q8>
KERNEL(WIDE_THREADS, 1)
void attend_wide(JOB(attention_job) job) {
    constexpr int D = KEY_SIZE<IS_LATENT>;
    extern __shared__ uint4 memory[];
    auto &shared = *(wide_tiles<D> *)memory;
    const kern_attention &op = job.op;
    query_tile t(job, WIDE_TILE_ROWS);
    uint32_t first_step = max(t.first_page * PAGE_STEPS, t.first_slot / STEP_SLOTS);
    uint32_t end_step = min(t.end_page * PAGE_STEPS, ceil_div(t.end_slot, STEP_SLOTS));
    auto fetch = [&](uint32_t buffer, uint32_t step, size_t side_halves) {
        if (step < end_step) {
            uint32_t index = step / PAGE_STEPS, start = index * PAGE;
            slot_range slots = {max(t.first_slot, start) - start, t.end_slot - start};
            fetch_step<D, Q8>(shared.buffers[buffer],
                              job.keys(job.page(t.span, index), t.kv_head) + side_halves,
                              job.row_size, step % PAGE_STEPS * STEP_SLOTS, slots);
        }
        fetch_commit();
    };
    await_inputs();

    fetch(0, first_step, 0);
    load_wide_queries<IS_LATENT>(job, t, shared);
    __syncthreads();
    quarter_rows<D> rows;
    bool has_rows = rows.team() * WARP_ROWS < t.n_rows;
    if (has_rows) rows.take_queries(shared.buffers[1]);
    uint32_t tokens[2] = {t.token(rows.row(0)), t.token(rows.row(1))}, window_starts[2] = {};
#pragma unroll
    for (int r = 0; r < 2; r++)
        if (op.first_slots) window_starts[r] = t.window_start(op, rows.row(r));
    uint32_t value_col = op.kv.head_size - job.value_size + rows.quarter() * VALUE_COLS;

    for (uint32_t step = first_step; step < end_step; step++) {
        uint32_t keys = IS_LATENT ? (step - first_step) % 2 : 0, index = step / PAGE_STEPS;
        fetch_wait<0>();
        __syncthreads(); /* the keys are there, and all are done with the other buffer */
        fetch(1 - keys, step + IS_LATENT, IS_LATENT ? 0 : job.layer_halves / 2);
        if (has_rows) rows.score(shared.buffers[keys], shared);
        __syncthreads();
        if (!IS_LATENT) fetch(0, step + 1, 0);
        if (has_rows) {
            rows.sum_scores(shared);
#pragma unroll
            for (int r = 0; r < 2; r++) {
                uint64_t visible = t.visible(op.tables, tokens[r], index) &
                                   ~slots_below(window_starts[r] - index * PAGE);
                rows.weigh(r, shared.factors[rows.row(r)],
                           visible >> step % PAGE_STEPS * STEP_SLOTS);
            }
        }
        if (!IS_LATENT) {
            fetch_wait<1>();
            __syncthreads();
        }
        if (has_rows) rows.blend(shared.buffers[IS_LATENT ? keys : 1], value_col);
    }
    rows.finish(job, t, 0);
    rows.finish(job, t, 1);
}

/* As fetch_step, in which each row has a cell of its own, or none. A compressed key is halves in
 * any cache. */
template <int D, bool Q8>
DEVICE void gather_step(half (&to)[STEP_SLOTS][D + PAD], const attention_job &job, uint32_t cell,
                        bool is_listed) {
    constexpr int ROW_THREADS = WIDE_THREADS / STEP_SLOTS, CHUNK_HALVES = CHUNK / sizeof(half);
    uint32_t row = threadIdx.x / ROW_THREADS, slot = cell % PAGE;
    bool is_compressed = cell >> KERN_CELL_BITS;
    if (Q8 && !is_compressed)
        return fetch_step<D, true>(to, job.keys(cell / PAGE, 0), job.row_size, slot - row,
                                   {slot, slot + is_listed});
    const half *key = is_compressed ? (const half *)kern_compressed_row(job.op.compressed, cell)
                                    : job.keys(cell / PAGE, 0) + slot * job.row_size;
#pragma unroll
    for (int first = 0; first < D; first += ROW_THREADS * CHUNK_HALVES) {
        uint32_t col = first + threadIdx.x % ROW_THREADS * CHUNK_HALVES;
        bool exists = is_listed && col < job.row_size;
        fetch_chunk(&to[row][col], key + (exists ? col : 0), exists ? CHUNK : 0);
    }
}

/* To a list of cells in a latent cache. The grid is [split][1][token][tile of the token's heads].
 */
template <bool Q8>
KERNEL(WIDE_THREADS, 1)
void attend_latent_cells(JOB(attention_job) job) {
    constexpr int D = KEY_SIZE<true>;
    extern __shared__ uint4 memory[];
    auto &shared = *(wide_tiles<D> *)memory;
    const kern_attention &op = job.op;
    uint32_t n_tiles = ceil_div(job.group, WIDE_TILE_ROWS), token = blockIdx.x / n_tiles;
    query_tile t(job, token, blockIdx.x % n_tiles * WIDE_TILE_ROWS);
    t.n_rows = min(job.group - t.first_row, WIDE_TILE_ROWS);
    await_inputs();

    /* A thread looks up its row's cell a step before it fetches that. */
    const uint32_t *list = op.cells + (size_t)token * op.cells_stride;
    uint32_t begin = blockIdx.z * job.split_pages * PAGE;
    uint32_t end = min(begin + job.split_pages * PAGE, list[0]);
    uint32_t row = threadIdx.x / (WIDE_THREADS / STEP_SLOTS),
             cell = list[1 + min(begin + row, end - 1)];
    auto fetch = [&](uint32_t buffer, uint32_t first) {
        if (first < end) gather_step<D, Q8>(shared.buffers[buffer], job, cell, first + row < end);
        fetch_commit();
        cell = list[1 + min(first + STEP_SLOTS + row, end - 1)];
    };
    fetch(0, begin);
    load_wide_queries<true>(job, t, shared);
    __syncthreads();
    quarter_rows<D> rows;
    bool has_rows = rows.team() * WARP_ROWS < t.n_rows;
    if (has_rows) rows.take_queries(shared.buffers[1]);
#pragma unroll
    for (int r = 0; r < 2; r++)
        if (op.sinks && blockIdx.z == 0) {
            rows.highest[r] = op.sinks[t.own_head(rows.row(r))] * (float)M_LOG2E;
            rows.total[r] = threadIdx.x % 4 == 0;
        }
    uint32_t value_col = op.kv.head_size - job.value_size + rows.quarter() * VALUE_COLS;

    for (uint32_t first = begin, keys = 0; first < end; first += STEP_SLOTS, keys = 1 - keys) {
        fetch_wait<0>();
        __syncthreads();
        fetch(1 - keys, first + STEP_SLOTS);
        if (has_rows) rows.score(shared.buffers[keys], shared);
        __syncthreads();
        if (!has_rows) continue;
        rows.sum_scores(shared);
#pragma unroll
        for (int r = 0; r < 2; r++)
            rows.weigh(r, shared.factors[rows.row(r)], slots_below(end - first));
        rows.blend(shared.buffers[keys], value_col);
    }
    rows.finish(job, t, 0);
    rows.finish(job, t, 1);
}

template <bool IS_LATENT>
int launch_wide(kern_cuda *gpu, const attention_job &job, dim3 grid, err *err) {
    constexpr size_t SIZE = sizeof(wide_tiles<KEY_SIZE<IS_LATENT>>);
    static_assert(SIZE <= MIN_SHARED_BYTES);
    bool is_q8 = job.op.kv.type == QUANT_Q8_0;
    return launch_in_parts(gpu,
                           is_q8 ? attend_wide<IS_LATENT, true> : attend_wide<IS_LATENT, false>,
                           {grid, WIDE_THREADS, SIZE}, job, err);
}

} // namespace

int attention_wide_load(kern_cuda *gpu, err *err) {
    return load_kernels(gpu, err, attend_wide<false, false>, attend_wide<false, true>,
                        attend_wide<true, false>, attend_wide<true, true>,
                        attend_latent_cells<false>, attend_latent_cells<true>);
}

int attention_wide(kern_cuda *gpu, const attention_job &job, dim3 grid, err *err) {
    return job.op.kv.latent_size ? launch_wide<true>(gpu, job, grid, err)
                                 : launch_wide<false>(gpu, job, grid, err);
}

int attention_sparse_latent(kern_cuda *gpu, attention_job *job, err *err) {
    dim3 grid = plan_cell_blocks(gpu, job, WIDE_TILE_ROWS);
    bool is_q8 = job->op.kv.type == QUANT_Q8_0;
    return launch(gpu, is_q8 ? attend_latent_cells<true> : attend_latent_cells<false>,
                  {grid, WIDE_THREADS, sizeof(wide_tiles<KEY_SIZE<true>>)}, *job, err);
}
