/* Quantized weights times x in bytes, on INT8 tensor cores: what gemm_int8.cu and gemm_narrow.cu
 * share.
 *
 * A group of weights is scale * q + offset, and a group of x is x_scale * p, so their product is
 *     x_scale * scale * dot(q, p) + offset * sum(x).
 * One instruction gives the dot products of one group for 16 rows and 8 tokens, and two FMAs scale
 * each of those. The offsets of a step's four groups are a small product of their own, in TF32.
 *
 * A lane unpacks whole groups, but the tensor cores want each spread over four lanes, so weights go
 * back through shared memory. There all types look alike, and one kernel serves them all. */
#ifndef NTX_KERNELS_CUDA_INT8_CUH
#define NTX_KERNELS_CUDA_INT8_CUH

#include "kernels/cuda/gemm.cuh"

constexpr int MMA_ROWS = 16;

/* Packed x is [step][plane][token][t < 4], of two words each, which lane 4 * token + t takes.
 * Planes 0 to 3 are the step's groups, and have words t and t + 4 of their bytes. */
enum {
    SCALES_PLANE = 4, /* group t's scale, and its sum in TF32 */
    HALVES_PLANE,     /* the sums of its halves, which only types with two offsets need */
    N_PLANES
};

DEVICE uint2 *plane_of(const packed_x &x, uint32_t step, uint32_t plane) {
    static_assert(N_PLANES * 4 * sizeof(uint2) <= packed_x::TOKEN_CHUNKS * CHUNK);
    return (uint2 *)x.chunks + (size_t)(step * N_PLANES + plane) * x.n_tokens * 4;
}

/* Tensor cores cut off what TF32 lacks, so this makes them round. */
DEVICE uint32_t tf32_bits(float x) {
    return __float_as_uint(x) + (1 << 12);
}

/* Pieces have at least `min_steps`, and whole blocks. */
template <class F>
__host__ __device__ constexpr row_pieces pieces_of(uint32_t min_steps) {
    uint32_t n_weights = F::block_weights > min_steps * STEP ? F::block_weights : min_steps * STEP;
    return {n_weights / STEP, F::bytes(n_weights), (F::chunks(n_weights) | 1) * CHUNK};
}

template <class F>
__host__ __device__ row_format row_format_of(quant_type type, uint32_t n_cols, uint32_t min_steps) {
    return {type,           F::has_offset,    F::has_two_scales,      F::has_two_offsets,
            F::table_bytes, F::bytes(n_cols), pieces_of<F>(min_steps)};
}

inline row_format row_format_of(quant_type type, uint32_t n_cols, uint32_t min_steps) {
#define CASE(TYPE, F)                                                                              \
    if (type == TYPE) return row_format_of<F>(type, n_cols, min_steps);
    INT_FORMATS(CASE)
#undef CASE
    return {};
}

DEVICE void fetch_table(void *table, const row_format &format) {
    if (format.table_bytes == 0) return;
#define CASE(TYPE, F)                                                                              \
    if (format.type == TYPE) fetch_table<F>(table);
    INT_FORMATS(CASE)
#undef CASE
}

/* A step of MMA_ROWS rows, in shared memory. */
struct unpacked_rows {
    struct {
        uint4 q[8];
        uint32_t offsets[4]; /* one in TF32, or two halves; they also spread the banks */
    } rows[MMA_ROWS];
    /* [half][group][g], for rows g and g + 8. With one scale, the second half has none. */
    float2 scales[2][4][8];

    DEVICE uint4 operand(uint32_t group) const {
        uint32_t lane = threadIdx.x % WARP;
        return load_tile_rows(&rows[lane % MMA_ROWS].q[2 * group + lane / MMA_ROWS]);
    }
};

/* Up to MMA_ROWS rows of a matrix, which come to shared memory a piece at a time, each to a slot.
 * The slots of missing rows hold anything, which stays in those rows' results. */
struct row_range {
    const uint8_t *first; /* at a multiple of CHUNK */
    uint32_t n_rows;

    DEVICE row_range(const row_format &format, const void *matrix, uint32_t matrix_rows,
                     uint32_t row)
        : first((const uint8_t *)matrix + (size_t)row * format.row_bytes),
          n_rows(row < matrix_rows ? min(matrix_rows - row, MMA_ROWS) : 0) {}

    /* By n_lanes neighbouring lanes, in at most N_ROUNDS. They begin at a multiple of `alignment`,
     * so that what they ask of L2 together lies in as few of its lines as can be. */
    template <int N_ROUNDS>
    DEVICE void fetch(uint8_t *slots, const row_format &format, uint32_t piece, uint32_t row,
                      uint32_t lane, uint32_t n_lanes, uint32_t alignment) const {
        uint32_t at = piece * format.pieces.size, start = row * format.row_bytes + at;
        uint32_t size = min(format.pieces.size, format.row_bytes - at);
        uint32_t end = row < n_rows ? start % CHUNK + size : 0;
        int mine = lane * CHUNK - (start & (alignment - CHUNK));
        const uint8_t *from = opaque(first + ((start & -alignment) + lane * CHUNK));
        uint8_t *to = slots + row * format.pieces.slot_bytes + mine;
#pragma unroll
        for (uint32_t round = 0; round < N_ROUNDS; round++) {
            uint32_t next = round * n_lanes * CHUNK;
            if (mine + next < end) fetch_chunk(to + next, from + next);
        }
    }
};

/* A warp's step, and where the piece with it is. */
struct slot_step {
    const uint8_t *slots;
    row_pieces pieces;
    uint32_t piece, step; /* the latter within the former */
};

/* Lane 4g + t takes group t of rows g and g + 8. */
template <class F, bool WITH_BYTES = true>
DEVICE void unpack_rows(unpacked_rows &to, const slot_step &from, uint32_t row_bytes,
                        const void *table) {
    uint32_t g = threadIdx.x % WARP / 4, t = threadIdx.x % 4, group = 4 * from.step + t;
    uint32_t at = from.piece * from.pieces.size;
    int_group w[2];
#pragma unroll
    for (int i = 0; i < 2; i++) {
        uint32_t row = g + 8 * i, skew = F::aligned ? 0 : (row * row_bytes + at) % CHUNK;
        w[i] = unpack<F>(from.slots + row * from.pieces.slot_bytes + skew, group, table);
        if (F::block_weights < STEP && at + F::bytes(group * GROUP) >= row_bytes)
            w[i].scale[0] = w[i].scale[1] = w[i].offset[0] = 0;
    }
#pragma unroll
    for (int i = 0; i < 2; i++) {
        auto &row = to.rows[g + 8 * i];
        const uint32_t *q = w[i].q;
        if (WITH_BYTES) row.q[2 * t] = {q[0], q[1], q[2], q[3]};
        if (WITH_BYTES) row.q[2 * t + 1] = {q[4], q[5], q[6], q[7]};
        if (F::has_two_offsets)
            row.offsets[t] = half_pair(w[i].offset[0], w[i].offset[1]);
        else if (F::has_offset)
            row.offsets[t] = tf32_bits(w[i].offset[0]);
    }
    to.scales[0][t][g] = {w[0].scale[0], w[1].scale[0]};
    if (F::has_two_scales) to.scales[1][t][g] = {w[0].scale[1], w[1].scale[1]};
}

/* One group of MMA_ROWS rows. */
template <bool TWO_SCALES>
struct group_operand {
    uint4 q;
    float2 first, last, start; /* the halves' scales, and what undoes the bias; of two rows */

    DEVICE group_operand(uint4 bytes, const unpacked_rows &w, int group) : q(bytes) {
        uint32_t g = threadIdx.x % WARP / 4;
        first = w.scales[0][group][g];
        last = TWO_SCALES ? w.scales[1][group][g] : float2{};
        start = TWO_SCALES ? float2{-DOT_BIAS * (first.x + last.x), -DOT_BIAS * (first.y + last.y)}
                           : float2{-DOT_BIAS * first.x, -DOT_BIAS * first.y};
    }

    /* The scales are those of the lane's two tokens in c. */
    DEVICE void add_products(float (&c)[4], uint2 x, float2 x_scales) const {
        uint32_t bias = __float_as_uint(DOT_BIAS), dots[4], last_dots[4];
        if (TWO_SCALES) {
            mma_bytes(dots, uint2{q.x, q.y}, x.x, bias);
            mma_bytes(last_dots, uint2{q.z, q.w}, x.y, bias);
        } else {
            mma_bytes(dots, q, x, bias);
        }
#pragma unroll
        for (int i = 0; i < 4; i++) {
            float dot = fmaf(__uint_as_float(dots[i]), i / 2 ? first.y : first.x,
                             i / 2 ? start.y : start.x);
            if (TWO_SCALES) dot = fmaf(__uint_as_float(last_dots[i]), i / 2 ? last.y : last.x, dot);
            c[i] = fmaf(dot, i % 2 ? x_scales.y : x_scales.x, c[i]);
        }
    }
};

/* Of a step. sums[n][h] are the tensor cores' c for tokens 8n ... and w[h], and x(n, plane) is this
 * lane's part of those tokens. */
template <int N, class X>
DEVICE void add_offsets(float (&sums)[N][2][4], const unpacked_rows *w, const row_format &format,
                        X x) {
    if (!format.has_offset) return;
    uint32_t g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
    uint2 offsets[2];
#pragma unroll
    for (int h = 0; h < 2; h++) offsets[h] = {w[h].rows[g].offsets[t], w[h].rows[g + 8].offsets[t]};
    if (!format.has_two_offsets) {
#pragma unroll
        for (int n = 0; n < N; n++) {
            uint32_t sum = x(n, SCALES_PLANE).y;
            for (int h = 0; h < 2; h++) mma_tf32(sums[n][h], offsets[h], sum);
        }
        return;
    }
#pragma unroll
    for (int h = 0; h < 2; h++) {
        float2 upper = __half22float2(bit_cast<half2>(offsets[h].x));
        float2 lower = __half22float2(bit_cast<half2>(offsets[h].y));
        uint4 a = bit_cast<uint4>(float4{upper.x, lower.x, upper.y, lower.y});
#pragma unroll
        for (int n = 0; n < N; n++) mma_tf32(sums[n][h], a, bit_cast<float2>(x(n, HALVES_PLANE)));
    }
}

#endif
