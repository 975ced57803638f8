/* gemm.cu's tiles on INT8 tensor cores, which on GeForce cards are four times as fast as those for
 * halves with sums in floats. int8.cuh has the arithmetic.
 *
 * `prepare` rounds x to bytes as gemv does. In each step of `multiply`, the block first unpacks 128
 * columns of its rows, and then a warp multiplies 32 rows by its share of the tokens. */
#include "kernels/cuda/gemm_tile.cuh"
#include "kernels/cuda/int8.cuh"

namespace {

constexpr int PREPARE_OCTETS = 16 * WARP;         /* that a block loads at once */
constexpr int SECTOR_BYTES = 32, QUAD_ROUNDS = 4; /* in which a quad fetches a piece of a row */

/* Four neighbouring lanes bring a group. */
DEVICE void pack_octet(const packed_x &x, uint32_t token, uint32_t col, const float (&values)[8],
                       float largest, bool exists) {
    rounded_octet mine(values, largest);
    float scale = mine.scale;
    int my_half = lanes_sum<2>(mine.sum());
    int other_half = __shfl_xor_sync(ALL_LANES, my_half, 2);
    if (!exists) return;

    uint32_t step = col / STEP, group = col / GROUP % 4, octet = col / 8 % 4;
    uint32_t *bytes = (uint32_t *)(plane_of(x, step, group) + 4 * token + octet % 2 * 2);
    bytes[octet / 2] = mine.words[0], bytes[2 + octet / 2] = mine.words[1];
    if (octet > 0) return;
    plane_of(x, step, SCALES_PLANE)[4 * token + group] = {
        __float_as_uint(scale), tf32_bits(scale * (my_half + other_half))};
    plane_of(x, step, HALVES_PLANE)[4 * token + group] = {tf32_bits(scale * my_half),
                                                          tf32_bits(scale * other_half)};
}

/* The grid is [part of the columns][token], with one part if there is RMSNorm. A thread takes BATCH
 * octets at a time. */
template <int BATCH>
KERNEL(PREPARE_OCTETS / BATCH, 2 * BATCH)
void prepare(JOB(prepare_job) job) {
    __shared__ square_sum warp_squares[PREPARE_OCTETS / BATCH / WARP];
    uint32_t lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    uint32_t end = ceil_div(job.in.n_cols, STEP) * STEP, stride = blockDim.x * 8;
    if (job.in.norm && blockIdx.x == 0 && warp == 0)
        prefetch(job.in.norm, job.in.n_cols * sizeof(float));
    await_inputs();
    uint32_t token = job.rows ? job.rows[blockIdx.x] : blockIdx.x;
    if (token == NO_ROW) return;

    square_sum squares = {};
    for (uint32_t first = blockIdx.y * BATCH * stride + warp * WARP * 8; first < end;
         first += gridDim.y * BATCH * stride) {
        octet in[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++) in[i].load(job.in, token, first + i * stride + lane * 8);
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            uint32_t col = first + i * stride + lane * 8;
            pack_octet(job.x, token, col, in[i].x, in[i].apply_gain(squares), col < end);
        }
    }
    if (job.in.norm) {
        squares = squares.over_lanes();
        if (lane == 0) warp_squares[warp] = squares;
        __syncthreads();
        squares = (lane < blockDim.x / WARP ? warp_squares[lane] : square_sum{}).over_lanes();
    }
    if (threadIdx.x == 0 && blockIdx.y == 0) job.x.factors[token] = squares.norm_factor(job.in);
}

/* Shared memory has this, two steps of x, the code table and the rows' slots. */
template <int TILE>
struct tile_memory {
    unpacked_rows w[BLOCK_ROWS / MMA_ROWS];
    float x_scales[4][TILE]; /* [group][token], so that a lane's two tokens are neighbours */
    uint32_t x_rows[TILE], y_rows[TILE];

    DEVICE uint32_t x_row(uint32_t t) const { return x_rows[t]; }
};

__host__ __device__ uint32_t count_planes(const row_format &format) {
    return format.has_two_offsets ? N_PLANES : HALVES_PLANE;
}

/* `x` is this lane's part of the warp's first tokens, and the same for x_scales. */
template <bool TWO_SCALES, int TILE, int N>
DEVICE void add_groups(float (&sums)[N][2][4], const unpacked_rows *w, const uint2 *x,
                       const float *x_scales) {
#pragma unroll
    for (int group = 0; group < 4; group++) {
        group_operand<TWO_SCALES> a[] = {{w[0].operand(group), w[0], group},
                                         {w[1].operand(group), w[1], group}};
#pragma unroll
        for (int n = 0; n < N; n++) {
            uint2 bytes = x[group * 4 * TILE + n * WARP];
            float2 scales = *(const float2 *)(x_scales + group * TILE + 8 * n);
            for (int h = 0; h < 2; h++) a[h].add_products(sums[n][h], bytes, scales);
        }
    }
}

/* As store_sums, where a warp has 16 rows of the gate's matrix and the same of the other. */
template <int N, int TILE>
DEVICE void store_gated(const gemm_job &job, const float (&sums)[N][2][4],
                        const tile_memory<TILE> &tile, uint32_t warp_token) {
    uint32_t first_token = warp_token + threadIdx.x % 4 * 2;
    uint32_t first_row = (blockIdx.y * ROW_WARPS + threadIdx.x / WARP % ROW_WARPS) * MMA_ROWS +
                         threadIdx.x % WARP / 4;
    float factors[N][2];
#pragma unroll
    for (int i = 0; i < 2 * N; i++)
        factors[i / 2][i % 2] = job.x.factors[tile.x_row(first_token + i / 2 * 8 + i % 2)];
#pragma unroll
    for (int n = 0; n < N; n++)
#pragma unroll
        for (int i = 0; i < 4; i++) {
            uint32_t y_row = tile.y_rows[first_token + 8 * n + i % 2], row = first_row + i / 2 * 8;
            float factor = factors[n][i % 2];
            float value = apply_gating(job.gating, sums[n][0][i] * factor, sums[n][1][i] * factor);
            if (y_row != NO_ROW && row < job.w[0].n_rows)
                job.w[0].y[(size_t)y_row * job.w[0].y_stride + row] = value;
        }
}

/* TOKEN_WARPS share each 32 rows. A warp fetches and unpacks one or two parts of MMA_ROWS. */
template <int TILE, int TOKEN_WARPS, int N_RESIDENT>
KERNEL((TOKEN_WARPS * ROW_WARPS * WARP), N_RESIDENT)
void multiply(JOB(gemm_job) job) {
    constexpr int WARP_TOKENS = TILE / TOKEN_WARPS, WARP_PARTS = 2 / TOKEN_WARPS;
    constexpr int PLANE_CHUNKS = 2 * TILE; /* one for each of the first threads */
    extern __shared__ uint4 memory[];
    const row_format &format = job.format;
    auto &tile = *(tile_memory<TILE> *)memory;
    uint32_t step_chunks = count_planes(format) * PLANE_CHUNKS;
    uint4 *x = (uint4 *)(&tile + 1);
    uint8_t *table = (uint8_t *)(x + 2 * step_chunks);

    lane_rows mine(job);
    const void *matrix = block_matrix(job, mine.m);
    if (!matrix) return await_inputs();
    uint32_t me = threadIdx.x, warp = me / WARP, first_part = warp * WARP_PARTS;
    bool is_pair = job.result == outcome::gate_pair;
    uint32_t part_bytes = MMA_ROWS * format.pieces.slot_bytes;
    uint8_t *slots = table + format.table_bytes + first_part * part_bytes;
    auto rows_of = [&](uint32_t part) {
        uint32_t first = mine.first - mine.in_block;
        return row_range(format, is_pair ? job.w[part % 2].data : matrix, job.w[mine.m].n_rows,
                         is_pair ? first / 2 + part / 2 * MMA_ROWS : first + part * MMA_ROWS);
    };
    auto fetch_rows = [&](uint32_t step) {
        uint32_t lane = unhoisted(me, step) % WARP; /* to spare registers */
        uint32_t piece = step >> (format.pieces.n_steps - 1);
#pragma unroll
        for (int i = 0; i < 2 * WARP_PARTS; i++) {
            row_range rows = rows_of(first_part + i / 2);
            rows.fetch<QUAD_ROUNDS>(slots + i / 2 * part_bytes, format, piece, lane / 4 + i % 2 * 8,
                                    lane % 4, 4, SECTOR_BYTES);
        }
    };
    auto fetch_x = [&](uint32_t step) {
        if (me >= PLANE_CHUNKS) return;
        const uint4 *from = (uint4 *)plane_of(job.x, step, 0) + (2 * tile.x_rows[me / 2] + me % 2);
#pragma unroll
        for (int plane = 0; plane < N_PLANES; plane++)
            if (plane < count_planes(format))
                fetch_chunk(x + step % 2 * step_chunks + plane * PLANE_CHUNKS + me,
                            from + plane * 2 * job.x.n_tokens);
    };

    uint32_t step = blockIdx.z * job.split_steps; /* even */
    uint32_t end_step = min(step + job.split_steps, ceil_div(job.n_cols, STEP));
    fetch_table(table, format);
    fetch_rows(step);
    if (me < TILE) {
        token_rows token(job, TILE, me);
        tile.x_rows[me] = token.x, tile.y_rows[me] = token.y;
    }
    __syncthreads();
    await_inputs();
    fetch_x(step);

    uint32_t first_token = warp / ROW_WARPS * WARP_TOKENS;
    bool has_tokens = tile.y_rows[first_token] != NO_ROW;
    float sums[WARP_TOKENS / 8][2][4] = {};
#pragma unroll 1
    for (; step < end_step; step++) {
        fetch_commit();
        fetch_wait<0>();
        __syncthreads();
        uint32_t next = step + 1;
        if (next < end_step) fetch_x(next);

        const uint4 *planes = x + step % 2 * step_chunks;
        if (me < PLANE_CHUNKS) {
            uint4 two = planes[SCALES_PLANE * PLANE_CHUNKS + me];
            tile.x_scales[me % 2 * 2][me / 2] = __uint_as_float(two.x);
            tile.x_scales[me % 2 * 2 + 1][me / 2] = __uint_as_float(two.z);
        }
        visit_format(format.type, [&](auto f) {
            using F = decltype(f);
            constexpr row_pieces PIECES = pieces_of<F>(1);
            static_assert(PIECES.size + SECTOR_BYTES <= QUAD_ROUNDS * 4 * CHUNK);
            slot_step from = {slots, PIECES, step / PIECES.n_steps, step % PIECES.n_steps};
#pragma unroll 1
            for (int i = 0; i < WARP_PARTS; i++, from.slots += part_bytes)
                unpack_rows<F>(tile.w[first_part + i], from, format.row_bytes, table);
        });
        __syncthreads();
        if (next < end_step && !(next & (format.pieces.n_steps - 1))) fetch_rows(next);
        if (!has_tokens) continue;

        const unpacked_rows *w = tile.w + warp % ROW_WARPS * 2;
        const uint2 *my_x = (const uint2 *)planes + 4 * first_token + me % WARP;
        const float *my_scales = tile.x_scales[0] + first_token + me % 4 * 2;
        add_offsets(sums, w, format,
                    [&](int n, int plane) { return my_x[plane * 4 * TILE + n * WARP]; });
        if (format.has_two_scales)
            add_groups<true, TILE>(sums, w, my_x, my_scales);
        else
            add_groups<false, TILE>(sums, w, my_x, my_scales);
    }
    if (!has_tokens) return;
    if (is_pair) return store_gated(job, sums, tile, first_token);
    store_sums<4>(job, sums, tile, first_token, format.type == QUANT_NVFP4);
}

/* Without the shared memory that depends on the type. */
template <int INDEX, int TOKEN_WARPS, int N_RESIDENT>
constexpr gemm_variant variant_of() {
    constexpr int TILE = TILE_SIZES[INDEX];
    return {multiply<TILE, TOKEN_WARPS, N_RESIDENT>,
            TILE,
            TOKEN_WARPS * ROW_WARPS * WARP,
            N_RESIDENT,
            sizeof(tile_memory<TILE>),
            {}};
}

const gemm_variant variants[N_TILE_SIZES] = {variant_of<0, 1, 4>(), variant_of<1, 1, 4>(),
                                             variant_of<2, 2, 2>(), variant_of<3, 2, 2>()};

} // namespace

int gemm_int8_load(kern_cuda *gpu, err *err) {
    for (const gemm_variant &v : variants)
        if (load_kernels(gpu, err, v.kernel) < 0) return -1;
    return load_kernels(gpu, err, prepare<1>, prepare<2>);
}

/* While the blocks cannot fill the card, only a thread's latency counts. */
int gemm_int8_prepare(kern_cuda *gpu, uint32_t n_rows, const prepare_job &job, err *err) {
    unsigned n_octets = job.in.n_cols / 8, batch = n_rows < gpu->n_multiprocessors / 2 ? 1 : 2;
    dim3 grid(n_rows, job.in.norm ? 1 : div_up(n_octets, PREPARE_OCTETS));
    unsigned n_warps = div_up(min_u64(n_octets, PREPARE_OCTETS), batch * WARP);
    return launch(gpu, batch == 1 ? prepare<1> : prepare<2>, {grid, n_warps * WARP, 0}, job, err);
}

gemm_variant gemm_int8_variant(quant_type type, uint32_t n_cols, int tile_index) {
    gemm_variant v = variants[tile_index];
    v.format = row_format_of(type, n_cols, 1);
    v.shared_bytes += 2 * count_planes(v.format) * v.tile * 2 * CHUNK + v.format.table_bytes +
                      BLOCK_ROWS * v.format.pieces.slot_bytes;
    return v;
}
