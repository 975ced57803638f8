/* Quantized matrices times 5 to 64 tokens. Memory bandwidth limits it, and the scaling of groups
 * nearly does. int8.cuh has the arithmetic.
 *
 * A block takes 32 rows (for gating, 16 of each matrix), and each of its warps a step of them at a
 * time. So even a small matrix keeps the whole card reading, and no sum is split between blocks.
 * Weights come through a ring in shared memory, and x from L2 straight to registers. In a small
 * product each warp rounds its own x, which spares the launch that would pack it. */
#include "kernels/cuda/int8.cuh"

#include <type_traits>

namespace {

constexpr int BLOCK_ROWS = 2 * MMA_ROWS;
constexpr int BLOCK_TOKENS = 32; /* at most; blockIdx.x counts them, and blockIdx.y rows */
constexpr int MAX_STEP_BYTES = q8_0::bytes(STEP);
constexpr int N_STAGES = 2;   /* of the ring; on an H100, three measured no faster */
constexpr int MAX_WARPS = 16; /* of a multiprocessor, at 128 registers a thread */

/* On an H100, rounding x in each block takes less time than a launch that packs it, up to so many
 * tokens, and so many of their steps on one multiprocessor. */
constexpr uint32_t MAX_ROUNDED_TOKENS = 16, MAX_ROUNDED_STEPS = 192;

struct narrow_job {
    kern_matmul op;
    packed_x x;
    bool is_packed;
    uint32_t end_block[KERN_MAX_MATRICES]; /* counting through the matrices */
    row_format formats[KERN_MAX_MATRICES]; /* a piece has a step for each warp */
};

/* Of each matrix. */
__host__ __device__ uint32_t rows_per_block(const kern_matmul &op) {
    return op.epilogue == KERN_SWIGLU ? MMA_ROWS : BLOCK_ROWS;
}

DEVICE uint32_t first_token() {
    return blockIdx.x * BLOCK_TOKENS;
}

/* Shared memory has one for each warp, then the code table and the ring. */
struct warp_memory {
    union {
        unpacked_rows w[2];
        float sums[BLOCK_TOKENS][BLOCK_ROWS + 4]; /* padded, to spread banks */
    };
    square_sum squares[BLOCK_TOKENS]; /* of the x that it has rounded */
};

/* A lane's part of a step of 8N tokens. */
template <int N>
struct lane_x {
    uint2 planes[HALVES_PLANE][N];

    static DEVICE uint2 load(const packed_x &x, uint32_t step, int n, int plane) {
        const uint2 *mine = plane_of(x, step, 0) + (4 * first_token() + threadIdx.x % WARP);
        return mine[plane * 4 * x.n_tokens + n * WARP];
    }

    DEVICE void load(const packed_x &x, uint32_t step) {
#pragma unroll
        for (int plane = 0; plane < HALVES_PLANE; plane++)
#pragma unroll
            for (int n = 0; n < N; n++) planes[plane][n] = load(x, step, n, plane);
    }

    /* Groups past the end of a row repeat its last, and meet weights that are zero. */
    DEVICE void round(const kern_matmul &op, uint32_t step, square_sum *squares) {
        uint32_t g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
        auto load_halves = [&](float(&to)[8], const float *row, int group) {
            const float4 *from =
                (const float4 *)(row + min(step * STEP + group * GROUP, op.n_cols - GROUP)) + t;
            float4 first = from[0], last = from[4];
            to[0] = first.x, to[1] = first.y, to[2] = first.z, to[3] = first.w;
            to[4] = last.x, to[5] = last.y, to[6] = last.z, to[7] = last.w;
        };
#pragma unroll
        for (int n = 0; n < N; n++) {
            const float *row = op.x + min(first_token() + 8 * n + g, op.n_tokens - 1) * op.n_cols;
            square_sum sum = {};
            planes[SCALES_PLANE][n] = {};
#pragma unroll
            for (int group = 0; group < 4; group++) {
                octet in = {{}, {1, 1, 1, 1, 1, 1, 1, 1}};
                load_halves(in.x, row, group);
                if (op.norm) load_halves(in.gain, op.norm, group);
                square_sum more = {};
                rounded_octet mine(in.x, in.apply_gain(more));
                if (step * STEP + group * GROUP < op.n_cols) sum.add(more);
                planes[group][n] = {mine.words[0], mine.words[1]};
                uint2 scales = {__float_as_uint(mine.scale),
                                tf32_bits(mine.scale * lanes_sum<4>(mine.sum()))};
                if (t == group) planes[SCALES_PLANE][n] = scales;
            }
            sum = {lanes_sum<4>(sum.plain), lanes_sum<4>(sum.shrunk)};
            if (t == 0) squares[8 * n + g].add(sum);
        }
    }

    DEVICE float2 scales(int n, int group) const {
        float mine = __uint_as_float(planes[SCALES_PLANE][n].x);
        int source = threadIdx.x % 4 * 8 + group;
        return {__shfl_sync(ALL_LANES, mine, source), __shfl_sync(ALL_LANES, mine, source + 4)};
    }
};

/* bytes(h, group) is the tensor cores' operand for w[h]. */
template <bool TWO_SCALES, int N, class Bytes>
DEVICE void add_groups(float (&sums)[N][2][4], const unpacked_rows *w, const lane_x<N> &x,
                       Bytes bytes) {
#pragma unroll
    for (int group = 0; group < 4; group++) {
        group_operand<TWO_SCALES> a[] = {{bytes(0, group), w[0], group},
                                         {bytes(1, group), w[1], group}};
#pragma unroll
        for (int n = 0; n < N; n++) {
            float2 scales = x.scales(n, group);
            for (int h = 0; h < 2; h++) a[h].add_products(sums[n][h], x.planes[group][n], scales);
        }
    }
}

/* Shared memory's bandwidth would limit the commonest type, were its bytes unpacked there. But 32
 * bytes of its blocks are two groups, in the order in which the tensor cores want them. */
struct q4_k_nibbles {
    uint4 pairs[2][2];

    DEVICE q4_k_nibbles(const slot_step &from, uint32_t) {
        uint32_t lane = threadIdx.x % WARP;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const uint8_t *slot =
                from.slots + (i / 2 * MMA_ROWS + lane % MMA_ROWS) * from.pieces.slot_bytes;
            const uint8_t *q =
                ((const block_q4_k *)slot)[from.step / 2].q + from.step % 2 * STEP / 2;
            pairs[i / 2][i % 2] = load_tile_rows(q + i % 2 * GROUP + lane / MMA_ROWS * CHUNK);
        }
    }

    DEVICE uint4 operator()(int h, int group) const {
        auto mine = [&](uint32_t both) { return both >> group % 2 * 4 & 15 * EACH_BYTE; };
        uint4 pair = pairs[h][group / 2];
        return {mine(pair.x), mine(pair.y), mine(pair.z), mine(pair.w)};
    }
};

/* The same for the type that comes with it. Its blocks are only even, so each lane loads its own
 * words, of rows g and g + 8. The bytes are those of q6_k::unpack. */
struct q6_k_bits {
    uint32_t low[2][2][4], high[2][4]; /* [h], for `low` [group % 2], and as in an operand */

    DEVICE q6_k_bits(const slot_step &from, uint32_t row_bytes) {
        uint32_t g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
        uint32_t skew = (g * row_bytes + from.piece * from.pieces.size) % CHUNK; /* every 8 rows */
        const auto &b =
            ((const block_q6_k *)(from.slots + g * from.pieces.slot_bytes + skew))[from.step / 2];
        uint32_t shift = shared_address(&b) % 4;
        auto word = [&](const uint8_t *run, int h, int i) {
            const uint32_t *at = (const uint32_t *)(run - shift + i / 2 * CHUNK +
                                                    (2 * h + i % 2) * 8 * from.pieces.slot_bytes) +
                                 t;
            return __funnelshift_r(at[0], shift ? at[1] : 0, 8 * shift);
        };
#pragma unroll
        for (int i = 0; i < 8; i++) {
            high[i / 4][i % 4] = word(b.high + from.step % 2 * 32, i / 4, i % 4);
            for (int j = 0; j < 2; j++)
                low[i / 4][j][i % 4] = word(b.low + from.step % 2 * 64 + j * 32, i / 4, i % 4);
        }
    }

    DEVICE uint4 operator()(int h, int group) const {
        auto mine = [&](int i) {
            uint32_t nibbles = low[h][group % 2][i];
            return q6_k::join(high[h][i] << (6 - 2 * group),
                              group / 2 ? nibbles >> 2 : nibbles << 2);
        };
        return {mine(0), mine(1), mine(2), mine(3)};
    }
};

/* A warp's steps of the block's rows. Those two types have a copy of the loop to themselves, and
 * all others share that of QUANT_F32. */
template <quant_type TYPE, int N>
DEVICE void add_steps(float (&sums)[N][2][4], const narrow_job &job, uint32_t m, uint32_t first_row,
                      uint32_t warp, warp_memory *warps) {
    const kern_matmul &op = job.op;
    constexpr bool IS_Q4_K = TYPE == QUANT_Q4_K, IS_KNOWN = TYPE != QUANT_F32;
    using F = std::conditional_t<IS_Q4_K, q4_k, q6_k>;
    row_format format = IS_KNOWN ? row_format_of<F>(TYPE, op.n_cols, 1) : job.formats[m];
    format.pieces = job.formats[m].pieces;
    uint32_t n_steps = ceil_div(op.n_cols, STEP), n_warps = blockDim.x / WARP;
    uint32_t half_bytes = MMA_ROWS * format.pieces.slot_bytes;
    uint8_t *table = (uint8_t *)(warps + n_warps), *ring = table + format.table_bytes;
    warp_memory &mine = warps[warp];

    bool gated = op.epilogue == KERN_SWIGLU;
    const row_range halves[] = {
        {format, op.w[m].data, op.w[m].n_rows, first_row},
        {format, op.w[m + gated].data, op.w[m].n_rows, gated ? first_row : first_row + MMA_ROWS}};
    uint32_t n_lanes = 2 * n_warps, row = threadIdx.x / n_lanes, lane = threadIdx.x % n_lanes;
    auto stage = [&](uint32_t piece) { return ring + piece % N_STAGES * 2 * half_bytes; };
    auto fetch = [&](uint32_t piece) {
        /* A round brings 32 bytes of each step, which has 72 in Q4_K and at most MAX_STEP_BYTES.
         * One more round makes up for starting at a line. */
        constexpr int N_ROUNDS = IS_Q4_K ? 4 : 6;
        uint32_t alignment = n_lanes * CHUNK < CACHE_LINE_BYTES ? CHUNK : CACHE_LINE_BYTES;
#pragma unroll
        for (int h = 0; h < 2; h++)
            if (piece * n_warps < n_steps)
                halves[h].fetch<N_ROUNDS>(stage(piece) + h * half_bytes, format, piece, row, lane,
                                          n_lanes, alignment);
        fetch_commit();
    };
    fetch_table(table, format);
#pragma unroll 1
    for (uint32_t piece = 0; piece < N_STAGES; piece++) fetch(piece);
    mine.squares[threadIdx.x % WARP] = {};
    __syncwarp();
    await_inputs();

#pragma unroll 1
    for (uint32_t piece = 0; piece * n_warps < n_steps; piece++) {
        uint32_t step = piece * n_warps + warp;
        lane_x<N> x;
        if (job.is_packed || 8 * N > MAX_ROUNDED_TOKENS)
            x.load(job.x, min(step, n_steps - 1));
        else
            x.round(op, step, mine.squares);
        if (piece == 0)
            fetch_wait<N_STAGES - 1>();
        else
            fetch_wait<N_STAGES - 2>();
        __syncthreads();
        if (piece > 0) fetch(piece - 1 + N_STAGES);
        slot_step from = {stage(piece), format.pieces, piece, warp};
        if (step >= n_steps) continue;

        if constexpr (IS_KNOWN) {
            std::conditional_t<IS_Q4_K, q4_k_nibbles, q6_k_bits> bytes(from, format.row_bytes);
#pragma unroll
            for (int h = 0; h < 2; h++, from.slots += half_bytes)
                unpack_rows<F, false>(mine.w[h], from, format.row_bytes, table);
            __syncwarp();
            add_groups<F::has_two_scales>(sums, mine.w, x, bytes);
        } else {
            from.step = unhoisted(warp, piece); /* to spare registers */
            visit_format(format.type, [&](auto f) {
                static_assert(decltype(f)::bytes(2 * STEP) <= 2 * MAX_STEP_BYTES);
#pragma unroll 1
                for (int h = 0; h < 2; h++, from.slots += half_bytes)
                    unpack_rows<decltype(f)>(mine.w[h], from, format.row_bytes, table);
            });
            __syncwarp();
            auto bytes = [&](int h, int group) { return mine.w[h].operand(group); };
            if (format.has_two_scales)
                add_groups<true>(sums, mine.w, x, bytes);
            else
                add_groups<false>(sums, mine.w, x, bytes);
        }
        add_offsets(sums, mine.w, format, [&](int n, int plane) {
            return plane == HALVES_PLANE ? x.load(job.x, step, n, plane) : x.planes[plane][n];
        });
    }
}

/* Adds up the warps' sums. A warp takes a token at a time, and a lane a row. */
DEVICE void store_results(const narrow_job &job, uint32_t m, uint32_t first_row,
                          const warp_memory *warps) {
    const kern_matmul &op = job.op;
    bool gated = op.epilogue == KERN_SWIGLU;
    uint32_t lane = threadIdx.x % WARP, n_rows = op.w[m].n_rows, n_warps = blockDim.x / WARP;
    uint32_t row = first_row + (gated ? lane % MMA_ROWS : lane);
    const float *matrix_scale = op.scales[gated ? lane / MMA_ROWS : m];
    float scale = matrix_scale && op.w[m].type == QUANT_NVFP4 ? *matrix_scale : 1;
    bool exists = row < n_rows && !(gated && lane >= MMA_ROWS);
    float bias = exists && op.biases[m] ? op.biases[m][row] : 0;
    uint32_t n_tokens = min(op.n_tokens - first_token(), BLOCK_TOKENS);
    float factors =
        op.norm && job.is_packed && lane < n_tokens ? job.x.factors[first_token() + lane] : 1;
    __syncthreads();
    if (op.norm && !job.is_packed) {
        square_sum squares = {};
#pragma unroll 2
        for (uint32_t warp = 0; warp < n_warps; warp++) squares.add(warps[warp].squares[lane]);
        factors = squares.norm_factor(input_of(op));
    }
#pragma unroll 1
    for (uint32_t token = threadIdx.x / WARP; token < n_tokens; token += n_warps) {
        float *y = op.y[m] + (size_t)(first_token() + token) * n_rows + row;
        float residual = exists && op.epilogue == KERN_ADD ? *y : 0, sum = 0;
#pragma unroll 1
        for (uint32_t warp = 0; warp < n_warps; warp += 2)
            sum += warps[warp].sums[token][lane] + warps[warp + 1].sums[token][lane];
        sum = sum * (__shfl_sync(ALL_LANES, factors, token) * scale) + bias;
        if (gated) sum = apply_gating(op.gating, sum, __shfl_xor_sync(ALL_LANES, sum, MMA_ROWS));
        if (exists) *y = residual + sum;
    }
}

/* For 8N tokens. */
template <int N>
KERNEL((MAX_WARPS * WARP), 1)
void multiply(JOB(narrow_job) job) {
    extern __shared__ uint4 memory[];
    warp_memory *warps = (warp_memory *)memory;
    uint32_t m = 0;
    while (blockIdx.y >= job.end_block[m]) m++;
    uint32_t first_row = (blockIdx.y - (m ? job.end_block[m - 1] : 0)) * rows_per_block(job.op);
    uint32_t warp = warp_index();

    float sums[N][2][4] = {};
    if (job.formats[m].type == QUANT_Q4_K)
        add_steps<QUANT_Q4_K>(sums, job, m, first_row, warp, warps);
    else if (job.formats[m].type == QUANT_Q6_K)
        add_steps<QUANT_Q6_K>(sums, job, m, first_row, warp, warps);
    else
        add_steps<QUANT_F32>(sums, job, m, first_row, warp, warps);

    __syncwarp();
    uint32_t g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
#pragma unroll
    for (int i = 0; i < 8 * N; i++)
        warps[warp].sums[i / 8 * 8 + 2 * t + i % 2][i % 8 / 2 * 8 + g] =
            sums[i / 8][i % 8 / 4][i % 4];
    store_results(job, m, first_row, warps);
}

size_t shared_bytes(const kern_matmul &op, uint32_t n_warps) {
    size_t most = 0;
    for (uint32_t m = 0; m < op.n_matrices; m++) {
        row_format format = row_format_of(op.w[m].type, op.n_cols, n_warps);
        most = max_u64(most, format.table_bytes + N_STAGES * BLOCK_ROWS * format.pieces.slot_bytes);
    }
    return n_warps * sizeof(warp_memory) + most;
}

/* A block's warps: an even number, so that a piece has whole blocks of weights. If there are blocks
 * enough, several share a multiprocessor, and one reads while another starts or ends. Fewer than
 * MIN_WARPS would read less than a line of each row at a time. */
uint32_t count_warps(const kern_cuda *gpu, const kern_matmul &op, uint32_t n_rounds) {
    constexpr uint32_t MIN_WARPS = 4;
    uint32_t n_steps = div_up(op.n_cols, STEP);
    for (uint32_t n_resident = min_u64(n_rounds, MAX_WARPS / MIN_WARPS);; n_resident--) {
        size_t room = gpu->multiprocessor_shared_bytes / n_resident - RESERVED_SHARED_BYTES;
        uint32_t n_warps = round_down(MAX_WARPS / n_resident, 2);
        while (n_warps > MIN_WARPS && shared_bytes(op, n_warps) > room) n_warps -= 2;
        if (n_resident > 1 && shared_bytes(op, n_warps) > room) continue;
        return round_up(div_up(n_steps, div_up(n_steps, n_warps)), 2);
    }
}

} // namespace

int gemm_narrow_load(kern_cuda *gpu, err *err) {
    return load_kernels(gpu, err, multiply<1>, multiply<2>, multiply<4>);
}

/* Each BLOCK_TOKENS unpack the weights anew. On an H100, tiles beat that in a large product. */
bool gemm_narrow_suits(const kern_matmul &op) {
    constexpr uint64_t MAX_WEIGHTS = 32 << 20;
    if (op.epilogue == KERN_SWIGLU && op.w[0].type != op.w[1].type) return false;
    uint64_t n_rows = 0;
    for (uint32_t m = 0; m < op.n_matrices; m++) n_rows += op.w[m].n_rows;
    return op.n_tokens <= (n_rows * op.n_cols <= MAX_WEIGHTS ? 2 : 1) * BLOCK_TOKENS;
}

int gemm_narrow(kern_cuda *gpu, const kern_matmul &op, const packed_x &x, err *err) {
    narrow_job job = {op, x, false, {}, {}};
    uint32_t n_blocks = 0, n_outputs = op.epilogue == KERN_STORE ? op.n_matrices : 1;
    for (uint32_t m = 0; m < n_outputs; m++)
        job.end_block[m] = n_blocks += div_up(op.w[m].n_rows, rows_per_block(op));
    if (n_blocks == 0) return 0;
    dim3 grid(div_up(op.n_tokens, BLOCK_TOKENS), n_blocks);
    uint32_t n_rounds = div_up(grid.x * grid.y, gpu->n_multiprocessors);
    uint32_t n_tokens = op.n_tokens <= 8 ? 8 : op.n_tokens <= 16 ? 16 : BLOCK_TOKENS;
    uint32_t n_warps = count_warps(gpu, op, n_rounds);
    job.is_packed = n_tokens > MAX_ROUNDED_TOKENS ||
                    n_rounds * div_up(op.n_cols, STEP) * n_tokens > MAX_ROUNDED_STEPS;
    for (uint32_t m = 0; m < n_outputs; m++) {
        job.formats[m] = row_format_of(op.w[m].type, op.n_cols, n_warps);
        job.is_packed |= job.formats[m].has_two_offsets;
    }
    if (job.is_packed &&
        gemm_prepare(gpu, gemm_path::int8, input_of(op), op.n_tokens, nullptr, x, err) < 0)
        return -1;
    auto kernel = n_tokens == 8 ? multiply<1> : n_tokens == 16 ? multiply<2> : multiply<4>;
    return launch(gpu, kernel, {grid, n_warps * WARP, shared_bytes(op, n_warps)}, job, err);
}
