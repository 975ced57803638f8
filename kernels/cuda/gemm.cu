/* Matrices times a batch of tokens, on tensor cores. Memory bandwidth limits it up to about 64
 * tokens, and the tensor cores beyond. These kernels work in halves. For quantized types, the host
 * side may launch those of gemm_int8.cu in the same way, or leave a few tokens to gemm_narrow.cu.
 *
 * `prepare` rounds x to halves, with a scale for each token. In `multiply`, a warp takes 32 rows
 * and a tile of tokens, 128 columns a step. A product does not care in which order columns come, so
 * each lane decodes whole groups straight into its operand registers, and x is laid out to match.
 * If that gives too few blocks, they share the columns too, and `reduce` adds up their sums.
 *
 * For a mixture, each tile has a matrix of its own, and its tokens lie anywhere in x and y. */
#include "kernels/cuda/gemm_tile.cuh"

#include <errno.h>

namespace {

constexpr int N_THREADS = ROW_WARPS * WARP;
constexpr int MIN_SPLIT_STEPS = 4;
constexpr int PREPARE_WARPS = 16, PREPARE_THREADS = PREPARE_WARPS * WARP;
constexpr int REDUCE_THREADS = 256;

/* One block a token. */
KERNEL(PREPARE_THREADS, 3)
void prepare(JOB(prepare_job) job) {
    __shared__ square_sum warp_squares[PREPARE_WARPS];
    __shared__ float warp_largest[PREPARE_WARPS];
    uint32_t lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, n_cols = job.in.n_cols;
    await_inputs();
    uint32_t token = job.rows ? job.rows[blockIdx.x] : blockIdx.x;
    if (token == NO_ROW) return;

    octet in;
    square_sum squares = {};
    float largest = 0;
    for (uint32_t col = threadIdx.x * 8; col < n_cols; col += blockDim.x * 8) {
        in.load(job.in, token, col);
        largest = fmaxf(largest, in.apply_gain(squares));
    }
    squares = squares.over_lanes(), largest = lanes_max(largest);
    if (lane == 0) warp_squares[warp] = squares, warp_largest[warp] = largest;
    __syncthreads();
    bool is_warp = lane < blockDim.x / WARP;
    squares = (is_warp ? warp_squares[lane] : square_sum{}).over_lanes();
    largest = lanes_max(is_warp ? warp_largest[lane] : 0);

    /* An outlier goes to the top of a half's range, which leaves the most room below it. */
    float scale = power_of_two_below(largest) * 0x1p-14f;
    if (threadIdx.x == 0) job.x.factors[token] = scale * squares.norm_factor(job.in);
    float inverse = __frcp_rn(scale);
    for (uint32_t col = threadIdx.x * 8; col < ceil_div(n_cols, STEP) * STEP;
         col += blockDim.x * 8) {
        in.load(job.in, token, col);
        in.apply_gain(squares);
        auto pair = [&](int i) { return half_pair(in.x[i] * inverse, in.x[i + 1] * inverse); };
        uint4 *to = job.x.first_token(col / STEP, col / 8 % 4, col / GROUP % 4);
        to[packed_x::place(token)] = {pair(0), pair(2), pair(4), pair(6)};
    }
}

/* A quad's rows in shared memory, one piece of each. A single buffer is enough: a step's weights
 * are in registers before its products begin, so the next piece arrives during those. */
template <class F>
struct quad_rows {
    static constexpr int PIECE = F::block_weights > STEP ? F::block_weights : STEP;
    static constexpr int PIECE_STEPS = PIECE / STEP;
    static constexpr int SLOT_BYTES = (F::chunks(PIECE) | 1) * CHUNK; /* odd, to spread banks */

    uint8_t *slots;      /* of the first row */
    const uint8_t *base; /* the chunk in which that starts */
    uint32_t first_skew, row_bytes;
    uint32_t last_row; /* of the matrix, counted from the first; later rows repeat it */

    DEVICE quad_rows(uint8_t *first_slot, const uint8_t *matrix, uint32_t n_rows, uint32_t n_cols,
                     uint32_t first_row)
        : slots(first_slot), row_bytes(F::bytes(n_cols)) {
        first_row = min(first_row, n_rows - 1);
        size_t start = (size_t)first_row * row_bytes;
        first_skew = F::aligned ? 0 : start % CHUNK;
        base = matrix + start - first_skew;
        last_row = n_rows - 1 - first_row;
    }

    DEVICE uint32_t offset(int i, uint32_t step) const {
        /* Hoisted, the rows' offsets would push other things out of registers. */
        uint32_t last = F::aligned ? unhoisted(last_row, step) : last_row;
        return first_skew + min(8 * i, last) * row_bytes + step / PIECE_STEPS * F::bytes(PIECE);
    }

    /* Past the end of a row come zero bytes, which are zero weights in every format. */
    DEVICE void fetch(uint32_t step) const {
        int mine = threadIdx.x % 4 * CHUNK, size = F::bytes(PIECE);
        if (F::block_weights < PIECE) size = min(size, row_bytes - step * size);
        constexpr bool WHOLE_CHUNKS = F::aligned && F::block_weights == PIECE;
#pragma unroll
        for (int i = 0; i < LANE_ROWS; i++) {
            uint32_t start = offset(i, step);
            int skew = F::aligned ? 0 : start % CHUNK;
            const uint8_t *from = base + (start - skew + mine);
            uint8_t *to = slots + 8 * i * SLOT_BYTES + mine;
#pragma unroll
            for (int at = 0; at < F::chunks(PIECE) * CHUNK; at += 4 * CHUNK)
                if (mine + at < F::chunks(PIECE) * CHUNK)
                    fetch_chunk(to + at, from + at,
                                WHOLE_CHUNKS ? CHUNK : max(0, min(skew + size - mine - at, CHUNK)));
        }
    }

    DEVICE auto unpack(int i, uint32_t step, const void *table) const {
        const uint8_t *piece =
            slots + 8 * i * SLOT_BYTES + (F::aligned ? 0 : offset(i, step) % CHUNK);
        return ::unpack<F>(piece, step % PIECE_STEPS * 4 + threadIdx.x % 4, table);
    }
};

/* A block's tokens, in shared memory. */
template <int TILE>
struct tile_tokens {
    static_assert(TILE <= N_THREADS && N_THREADS == 8 * packed_x::TOKEN_CHUNKS);
    static constexpr int N_EIGHTS = TILE / 8;
    alignas(CHUNK) uint32_t places[8][N_EIGHTS]; /* in packed x: [token % 8][token / 8] */
    uint32_t y_rows[TILE];                       /* NO_ROW past the last token */

    /* By the whole block, before a barrier. */
    DEVICE void list(const gemm_job &job) {
        uint32_t t = threadIdx.x;
        if (t >= TILE) return;
        token_rows rows(job, TILE, t);
        places[t % 8][t / 8] = packed_x::place(rows.x);
        y_rows[t] = rows.y;
    }

    DEVICE uint32_t x_row(uint32_t t) const { return packed_x::token_at(places[t % 8][t / 8]); }

    /* A step of their x, eight tokens at a time. */
    DEVICE void fetch(uint4 *shared, const packed_x &x, uint32_t step) const {
        uint32_t me = unhoisted(threadIdx.x, step), mine[N_EIGHTS]; /* to spare registers */
#pragma unroll
        for (int i = 0; i < N_EIGHTS; i++) mine[i] = places[me / 4 % 8][i];
        const uint4 *from = opaque(x.first_token(step, me / WARP, me % 4));
#pragma unroll
        for (int i = 0; i < N_EIGHTS; i++) fetch_chunk(shared + i * N_THREADS + me, from + mine[i]);
    }
};

/* Four columns of two of a lane's rows, times its four halves of x. */
DEVICE void add_products(float (&c)[4], four_halves upper, four_halves lower, uint2 x) {
    mma_halves(c, {upper.pairs[0], lower.pairs[0], upper.pairs[1], lower.pairs[1]}, x.x, x.y);
}

DEVICE void add_products(float (&c)[4], four_tf32 upper, four_tf32 lower, uint2 x) {
    const uint32_t *u = upper.bits, *l = lower.bits;
    mma_tf32(c, {u[0], l[0], u[1], l[1]}, __half22float2(bit_cast<half2>(x.x)));
    mma_tf32(c, {u[2], l[2], u[3], l[3]}, __half22float2(bit_cast<half2>(x.y)));
}

/* sums[n][h] are the tensor cores' c for tokens 8n ... and rows 16h ... of a warp. */
template <class F, int N, class Group>
DEVICE void multiply_step(float (&sums)[N][2][4], const Group (&w)[LANE_ROWS], const uint4 *tile) {
#pragma unroll
    for (int j = 0; j < 4; j++) {
        decltype(F::four(w[0], 0)) first[LANE_ROWS], last[LANE_ROWS];
#pragma unroll
        for (int i = 0; i < LANE_ROWS; i++)
            first[i] = F::four(w[i], 2 * j), last[i] = F::four(w[i], 2 * j + 1);
#pragma unroll
        for (int n = 0; n < N; n++) {
            uint4 x = tile[(4 * n + j) * WARP + threadIdx.x % WARP];
            uint2 x_first = make_uint2(x.x, x.y), x_last = make_uint2(x.z, x.w);
            add_products(sums[n][0], first[0], first[1], x_first);
            add_products(sums[n][1], first[2], first[3], x_first);
            add_products(sums[n][0], last[0], last[1], x_last);
            add_products(sums[n][1], last[2], last[3], x_last);
        }
    }
}

/* The blocks that a multiprocessor's registers hold. */
template <class F, int TILE>
constexpr int N_RESIDENT = F::block_weights == 1 || TILE > 64 ? 2
                           : TILE > 32                        ? 3
                                                              : 4;

template <class F, int TILE>
KERNEL(N_THREADS, (N_RESIDENT<F, TILE>))
void multiply(JOB(gemm_job) job) {
    constexpr int TILE_CHUNKS = TILE * packed_x::TOKEN_CHUNKS;
    extern __shared__ uint4 tiles[]; /* two of x, then tokens, the code table and the rows' slots */
    lane_rows mine(job);
    const void *matrix = block_matrix(job, mine.m);
    if (!matrix) return await_inputs();
    auto &tokens = *(tile_tokens<TILE> *)(tiles + 2 * TILE_CHUNKS);
    uint8_t *table = (uint8_t *)(&tokens + 1);
    uint8_t *slots = table + F::table_bytes + mine.in_block * quad_rows<F>::SLOT_BYTES;
    quad_rows<F> rows(slots, (const uint8_t *)matrix, job.w[mine.m].n_rows, job.n_cols, mine.first);

    uint32_t step = blockIdx.z * job.split_steps; /* even */
    uint32_t end_step = min(step + job.split_steps, ceil_div(job.n_cols, STEP));
    fetch_table<F>(table);
    rows.fetch(step);
    tokens.list(job);
    __syncthreads();
    await_inputs();
    tokens.fetch(tiles, job.x, step);

    float sums[TILE / 8][2][4] = {};
#pragma unroll 1
    for (; step < end_step; step++) {
        fetch_commit();
        fetch_wait<0>();
        __syncthreads();
        uint32_t next = step + 1;
        if (next < end_step) tokens.fetch(tiles + next % 2 * TILE_CHUNKS, job.x, next);

        decltype(rows.unpack(0, 0, table)) w[LANE_ROWS];
#pragma unroll
        for (int i = 0; i < LANE_ROWS; i++) w[i] = rows.unpack(i, step, table);
        __syncwarp();
        if (next < end_step && next % rows.PIECE_STEPS == 0) rows.fetch(next);
        multiply_step<F>(sums, w, tiles + step % 2 * TILE_CHUNKS);
    }
    store_sums(job, sums, tokens, 0, F::has_matrix_scale);
}

/* The grid is [matrix][results / (REDUCE_RESULTS * REDUCE_THREADS)]. */
constexpr int REDUCE_RESULTS = 4;

KERNEL(REDUCE_THREADS, 4)
void reduce(JOB(gemm_job) job) {
    const auto &w = job.w[blockIdx.y];
    uint32_t n_results = job.n_tokens * w.n_rows; /* few, or there would be no splits */
    uint32_t first = blockIdx.x * REDUCE_RESULTS * REDUCE_THREADS + threadIdx.x;
    uint32_t at[REDUCE_RESULTS];
    float *y[REDUCE_RESULTS];
#pragma unroll
    for (int i = 0; i < REDUCE_RESULTS; i++) {
        at[i] = first + i * REDUCE_THREADS < n_results ? first + i * REDUCE_THREADS : first;
        y[i] = w.y + at[i];
        if (w.y_stride != w.n_rows) y[i] += (size_t)(at[i] / w.n_rows) * (w.y_stride - w.n_rows);
    }
    await_inputs();
    if (first >= n_results) return;

    float old[REDUCE_RESULTS], sums[REDUCE_RESULTS] = {};
#pragma unroll
    for (int i = 0; i < REDUCE_RESULTS; i++) old[i] = job.result == outcome::store ? 0 : *y[i];
#pragma unroll 4
    for (uint32_t split = 0; split < job.n_splits; split++)
#pragma unroll
        for (int i = 0; i < REDUCE_RESULTS; i++) sums[i] += w.partial[split * n_results + at[i]];
#pragma unroll
    for (int i = 0; i < REDUCE_RESULTS; i++) *y[i] = combine(job, job.result, old[i], sums[i]);
}

/* Formats without all_tiles have every other size. */
constexpr int coarse_tile(int index) {
    return index | 1;
}

template <class F, int INDEX>
constexpr gemm_variant variant_of() {
    /* F32's groups leave no registers for the largest tile. */
    constexpr bool TOO_WIDE = F::bytes(GROUP) > 2 * GROUP && INDEX == N_TILE_SIZES - 1;
    constexpr int TILE = TILE_SIZES[F::all_tiles ? INDEX - TOO_WIDE : coarse_tile(INDEX)];
    constexpr size_t SIZE = 2 * TILE * STEP * sizeof(half) + sizeof(tile_tokens<TILE>) +
                            F::table_bytes + BLOCK_ROWS * quad_rows<F>::SLOT_BYTES;
    static_assert(SIZE <= MIN_SHARED_BYTES);
    return {multiply<F, TILE>, TILE, N_THREADS, N_RESIDENT<F, TILE>, SIZE, {}};
}

struct format_kernels {
    quant_type type;
    gemm_variant variants[N_TILE_SIZES];
};

#define KERNELS(type, F)                                                                           \
    {type, {variant_of<F, 0>(), variant_of<F, 1>(), variant_of<F, 2>(), variant_of<F, 3>()}},
const format_kernels all_kernels[] = {INT_FORMATS(KERNELS) FLOAT_FORMATS(KERNELS)};
#undef KERNELS

/* The smallest tile that holds the batch, or the largest. */
int tile_for(uint32_t n_tokens) {
    int tile = 0;
    while (tile < N_TILE_SIZES - 1 && n_tokens > (uint32_t)TILE_SIZES[tile]) tile++;
    return tile;
}

int find_variant(const kern_cuda *gpu, quant_type type, uint32_t n_tokens, uint32_t n_cols,
                 gemm_variant *v, err *err) {
    for (const format_kernels &kernels : all_kernels) {
        if (kernels.type != type) continue;
        int tile = tile_for(n_tokens);
        *v = gemm_path_of(gpu, type) == gemm_path::int8 ? gemm_int8_variant(type, n_cols, tile)
                                                        : kernels.variants[tile];
        return 0;
    }
    return err_set(err, ENOTSUP, "no GPU kernel for type %d", type);
}

int launch_variant(kern_cuda *gpu, const gemm_variant &v, dim3 grid, gemm_job job, err *err) {
    job.format = v.format;
    return launch(gpu, v.kernel, {grid, v.n_threads, v.shared_bytes}, job, err);
}

/* Offsets in scratch memory, which starts with the packed x. They grow with tokens and columns. */
struct gemm_scratch {
    uint32_t n_padded_tokens;
    size_t partial_at, n_partial_sums;

    gemm_scratch(uint32_t n_tokens, uint32_t n_cols) {
        /* Enough for the splits that fill the largest cards, with small tiles and with large. */
        constexpr size_t TOKEN_SUMS = 96 << 10, MAX_SUMS = 9 << 19;
        n_padded_tokens = round_up(n_tokens, TILE_SIZES[coarse_tile(tile_for(n_tokens))]);
        partial_at = packed_x::size(n_padded_tokens, n_cols);
        bool may_split = n_cols >= 2 * MIN_SPLIT_STEPS * STEP;
        n_partial_sums = may_split ? min_u64(n_tokens * TOKEN_SUMS, MAX_SUMS) : 0;
    }
};

/* Splits the columns among as many blocks as the card runs at once. */
void plan_splits(const kern_cuda *gpu, const gemm_variant &v, uint32_t n_blocks, void *scratch,
                 gemm_job *job) {
    gemm_scratch layout(job->n_tokens, job->n_cols);
    uint64_t n_results = 0;
    for (const auto &w : job->w) n_results += (uint64_t)job->n_tokens * w.n_rows;
    size_t by_memory = gpu->multiprocessor_shared_bytes / (v.shared_bytes + RESERVED_SHARED_BYTES);
    uint64_t n_at_once = gpu->n_multiprocessors * min_u64(v.n_resident, by_memory);

    uint32_t n_steps = div_up(job->n_cols, STEP);
    uint64_t wanted = min_u64(n_at_once / n_blocks, n_steps / MIN_SPLIT_STEPS);
    uint64_t allowed = max_u64(min_u64(wanted, layout.n_partial_sums / n_results), 1);
    job->split_steps = round_up(div_up(n_steps, allowed), 2); /* whole blocks of 256 */
    job->n_splits = div_up(n_steps, job->split_steps);
    if (job->n_splits == 1) return;

    float *partial = (float *)((uint8_t *)scratch + layout.partial_at);
    for (auto &w : job->w) {
        w.partial = partial;
        partial += (size_t)job->n_splits * job->n_tokens * w.n_rows;
    }
}

/* Matrices `first` to `end` of the operation, which have one type. Their tiles of rows are counted
 * through all of them. */
struct matrix_run {
    const kern_matmul &op;
    uint32_t first, end;
    outcome result;
};

int multiply_tiles(kern_cuda *gpu, const matrix_run &run, const gemm_variant &v, const packed_x &x,
                   uint32_t first_tile, uint32_t end_tile, err *err) {
    const kern_matmul &op = run.op;
    gemm_job job = {x, op.n_tokens, op.n_cols, run.result, op.gating, {}, 0, 0, {}};
    dim3 grid(div_up(op.n_tokens, v.tile), 0);
    uint64_t most_results = 0, n_parts = 0, n_before = 0;
    for (uint32_t m = run.first; m < run.end; m++) {
        const kern_matrix &w = op.w[m];
        auto row = [&](uint32_t tile) {
            return (uint32_t)min_u64(sub_or_zero(tile, n_before) * BLOCK_ROWS, w.n_rows);
        };
        uint32_t first_row = row(first_tile), n_rows = row(end_tile) - first_row;
        n_before += div_up(w.n_rows, BLOCK_ROWS);
        if (n_rows == 0) continue;
        grid.y += div_up(n_rows, BLOCK_ROWS);
        job.w[n_parts++] = {(const uint8_t *)w.data + first_row * quant_bytes(w.type, op.n_cols),
                            op.scales[m],
                            op.biases[m] ? op.biases[m] + first_row : nullptr,
                            op.y[run.result == outcome::store ? m : 0] + first_row,
                            n_rows,
                            w.n_rows,
                            grid.y,
                            nullptr};
        most_results = max_u64(most_results, (uint64_t)op.n_tokens * n_rows);
    }
    if (most_results == 0) return 0;
    plan_splits(gpu, v, grid.x * grid.y, op.scratch, &job);
    grid.z = job.n_splits;
    if (job.n_splits == 1) return launch_variant(gpu, v, grid, job, err);

    gemm_job parts = job;
    for (auto &w : parts.w) w.y_stride = w.n_rows;
    if (launch_variant(gpu, v, grid, parts, err) < 0) return -1;
    dim3 reduce_grid(div_up(most_results, REDUCE_RESULTS * REDUCE_THREADS), n_parts);
    return launch(gpu, reduce, {reduce_grid, REDUCE_THREADS, 0}, job, err);
}

/* A few blocks more than a whole number for each multiprocessor would keep the card nearly idle for
 * as long as a block takes. If that is long, their rows get a launch of their own, in which they
 * split the columns. Returns the tiles of rows that come before those. */
uint32_t count_even_tiles(const kern_cuda *gpu, const kern_matmul &op, const gemm_variant &v,
                          uint32_t n_tiles) {
    constexpr uint64_t MIN_BLOCK_WORK = 64 * 4096; /* tokens times columns */
    constexpr uint64_t MAX_BUSY_PERCENT = 25; /* both are estimates of where that surely pays */
    uint64_t n_columns = div_up(op.n_tokens, v.tile), n_blocks = n_tiles * n_columns;
    uint32_t n_even = round_down(n_blocks, gpu->n_multiprocessors) / n_columns;
    uint64_t n_left = (n_tiles - n_even) * n_columns;
    bool pays = (uint64_t)v.tile * op.n_cols > MIN_BLOCK_WORK &&
                100 * n_left <= MAX_BUSY_PERCENT * gpu->n_multiprocessors;
    return pays ? n_even : n_tiles;
}

int multiply_matrices(kern_cuda *gpu, const matrix_run &run, const packed_x &x, err *err) {
    gemm_variant v;
    if (find_variant(gpu, run.op.w[run.first].type, run.op.n_tokens, run.op.n_cols, &v, err) < 0)
        return -1;
    uint32_t n_tiles = 0;
    for (uint32_t m = run.first; m < run.end; m++)
        n_tiles += div_up(run.op.w[m].n_rows, BLOCK_ROWS);
    uint32_t n_even = count_even_tiles(gpu, run.op, v, n_tiles);
    if (multiply_tiles(gpu, run, v, x, 0, n_even, err) < 0) return -1;
    return multiply_tiles(gpu, run, v, x, n_even, n_tiles, err);
}

/* The matrices that gemm_narrow takes, or the others. */
kern_matmul part_of(const kern_cuda *gpu, const kern_matmul &op, bool narrow) {
    bool may_be_narrow = gpu->narrow_in_int8 && gemm_narrow_suits(op);
    kern_matmul part = op;
    part.n_matrices = 0;
    for (uint32_t m = 0; m < op.n_matrices; m++) {
        if (narrow != (may_be_narrow && is_quantized(op.w[m].type))) continue;
        uint32_t to = part.n_matrices++;
        part.w[to] = op.w[m], part.y[to] = op.y[m];
        part.biases[to] = op.biases[m], part.scales[to] = op.scales[m];
    }
    return part;
}

/* One launch for both matrices of gating leaves fewer multiprocessors idle at its end. It cannot
 * split columns, so it needs blocks enough without that. */
bool suits_pair(const kern_cuda *gpu, const kern_matmul &op) {
    if (op.epilogue != KERN_SWIGLU || op.w[0].type != op.w[1].type || op.scales[0] ||
        op.scales[1] || gemm_path_of(gpu, op.w[0].type) != gemm_path::int8)
        return false;
    uint64_t n_columns = div_up(op.n_tokens, TILE_SIZES[tile_for(op.n_tokens)]);
    return 2 * n_columns * div_up(op.w[0].n_rows, BLOCK_ROWS / 2) >= 3 * gpu->n_multiprocessors;
}

int multiply_pair(kern_cuda *gpu, const kern_matmul &op, const packed_x &x, err *err) {
    gemm_variant v = gemm_int8_variant(op.w[0].type, op.n_cols, tile_for(op.n_tokens));
    uint32_t n_rows = op.w[0].n_rows, n_steps = div_up(op.n_cols, STEP);
    dim3 grid(div_up(op.n_tokens, v.tile), div_up(n_rows, BLOCK_ROWS / 2));
    gemm_job job = {x, op.n_tokens, op.n_cols, outcome::gate_pair, op.gating, {}, 1, n_steps, {}};
    for (int m = 0; m < 2; m++)
        job.w[m] = {op.w[m].data, nullptr, nullptr, op.y[0], n_rows, n_rows, grid.y, nullptr};
    return launch_variant(gpu, v, grid, job, err);
}

int multiply_runs(kern_cuda *gpu, const kern_matmul &op, const packed_x &x, err *err) {
    for (uint32_t first = 0, end; first < op.n_matrices; first = end) {
        quant_type type = op.w[first].type;
        gemm_path path = gemm_path_of(gpu, type);
        bool is_packed = first > 0 && path == gemm_path_of(gpu, op.w[first - 1].type);
        if (!is_packed && gemm_prepare(gpu, path, input_of(op), op.n_tokens, nullptr, x, err) < 0)
            return -1;
        if (suits_pair(gpu, op)) return multiply_pair(gpu, op, x, err);
        end = first + 1;
        while (op.epilogue == KERN_STORE && end < op.n_matrices && op.w[end].type == type) end++;
        outcome result = op.epilogue == KERN_ADD                    ? outcome::add
                         : op.epilogue == KERN_SWIGLU && first == 1 ? outcome::gate
                                                                    : outcome::store;
        if (multiply_matrices(gpu, {op, first, end, result}, x, err) < 0) return -1;
    }
    return 0;
}

} // namespace

int gemm_load(kern_cuda *gpu, err *err) {
    for (const format_kernels &kernels : all_kernels)
        for (const gemm_variant &v : kernels.variants)
            if (load_kernels(gpu, err, v.kernel) < 0) return -1;
    return load_kernels(gpu, err, prepare, reduce);
}

size_t gemm_scratch_bytes(const kern_limits *limits) {
    gemm_scratch layout(limits->n_tokens, limits->n_cols);
    return layout.partial_at + layout.n_partial_sums * sizeof(float);
}

gemm_path gemm_path_of(const kern_cuda *gpu, quant_type type) {
    return gpu->tiles_in_int8 && is_quantized(type) ? gemm_path::int8 : gemm_path::f16;
}

int gemm_prepare(kern_cuda *gpu, gemm_path path, const input &in, uint32_t n_rows,
                 const uint32_t *rows, const packed_x &x, err *err) {
    if (path == gemm_path::int8) return gemm_int8_prepare(gpu, n_rows, {in, rows, x}, err);
    unsigned n_warps = min_u64(div_up(in.n_cols, 8 * WARP), PREPARE_WARPS);
    return launch(gpu, prepare, {n_rows, n_warps * WARP, 0}, prepare_job{in, rows, x}, err);
}

int gemm_tile_size(const kern_cuda *gpu, quant_type type, uint32_t n_tokens, err *err) {
    gemm_variant v;
    return find_variant(gpu, type, n_tokens, 0, &v, err) < 0 ? -1 : (int)v.tile;
}

int gemm_groups(kern_cuda *gpu, quant_type type, gemm_job job, err *err) {
    gemm_variant v;
    if (find_variant(gpu, type, job.n_tokens, job.n_cols, &v, err) < 0) return -1;
    job.w[0].end_tile = div_up(job.w[0].n_rows, BLOCK_ROWS);
    job.n_splits = 1;
    job.split_steps = div_up(job.n_cols, STEP);
    dim3 grid(job.groups.n_tiles, job.w[0].end_tile);
    return launch_variant(gpu, v, grid, job, err);
}

int gemm(kern_cuda *gpu, const kern_matmul *op, err *err) {
    gemm_scratch layout(op->n_tokens, op->n_cols);
    packed_x x(op->scratch, layout.n_padded_tokens, op->n_cols);
    kern_matmul narrow = part_of(gpu, *op, true);
    if (narrow.n_matrices && gemm_narrow(gpu, narrow, x, err) < 0) return -1;
    return multiply_runs(gpu, part_of(gpu, *op, false), x, err);
}
