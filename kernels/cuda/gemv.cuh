/* A block's part of a matrix times a few tokens, for gemv.cu and the experts' kernels.
 *
 * The block rounds x to bytes in shared memory, with a scale for each group. Each warp then takes
 * two rows at a time (for gating, one of each matrix) and streams them through a ring of its own,
 * in pieces of one group a lane. The rings start to fill while the previous kernel is still ending,
 * and so does a format's code table.
 *
 * For unquantized matrices x stays in floats, and they need no rings.
 *
 * On an H100 the integer units limit this nearly as much as memory does. More warps and deeper
 * rings measured no faster. Prefetching the next product into L2 gained a dense model 2%, and cost
 * a mixture more than that. */
#ifndef NTX_KERNELS_CUDA_GEMV_CUH
#define NTX_KERNELS_CUDA_GEMV_CUH

#include "kernels/cuda/matmul.cuh"

#include <type_traits>

constexpr int MAX_TOKENS = 4;
constexpr int MAX_WARPS = 16, MAX_THREADS = MAX_WARPS * WARP;
constexpr int PIECE = WARP * GROUP; /* weights */
constexpr int RING_BYTES = 4608;    /* a warp's: two pieces of two Q8_0 rows, four of Q4_K */
constexpr int EARLY_STAGES = 2;     /* of a ring: more would hold up x, which queues behind them */
constexpr int ROW_LANES = WARP / 2; /* half a warp fetches each row, and stores its results */

/* The pairs of rows that fall to one warp. */
struct row_pairs {
    const uint8_t *data; /* the matrix of this lane's row */
    uint32_t n_rows, first, step, end;
    bool gated;

    static DEVICE uint32_t count(uint32_t n_rows, bool gated) {
        return gated ? n_rows : ceil_div(n_rows, 2);
    }

    /* An odd last row is its own partner. */
    DEVICE uint32_t row(uint32_t pair, uint32_t which) const {
        return gated ? pair : min(2 * pair + which, n_rows - 1);
    }
};

/* Lane ROW_LANES * which + token stores the results of that row of a pair, for that token. */
DEVICE uint32_t lane_which() {
    return threadIdx.x / ROW_LANES % 2;
}

DEVICE uint32_t lane_token() {
    return threadIdx.x % ROW_LANES;
}

/* What a block multiplies, as one of its lanes sees it. */
struct block_part {
    input in;
    uint32_t n_tokens;
    uint32_t x_rows; /* a byte for each token */
    row_pairs pairs;
    const float *scale, *biases; /* of pairs.data, or NULL */
    kern_gating gating;
    bool adds;
    float *y; /* of this lane's token */
};

/* Of matrix m, whose n_blocks take its pairs of rows in turn. */
DEVICE block_part product_part(const kern_matmul &op, uint32_t m, uint32_t block,
                               uint32_t n_blocks) {
    uint32_t n_rows = op.w[m].n_rows;
    bool gated = op.epilogue == KERN_SWIGLU;
    block_part part;
    part.in = input_of(op);
    part.n_tokens = op.n_tokens;
    part.x_rows = 0x03020100;
    part.pairs.data = (const uint8_t *)op.w[gated ? lane_which() : m].data;
    part.pairs.n_rows = n_rows;
    part.pairs.first = threadIdx.x / WARP * n_blocks + block;
    part.pairs.step = blockDim.x / WARP * n_blocks;
    part.pairs.end = row_pairs::count(n_rows, gated);
    part.pairs.gated = gated;
    part.scale = op.scales[gated ? lane_which() : m];
    part.biases = op.biases[m];
    part.gating = op.gating;
    part.adds = op.epilogue == KERN_ADD;
    part.y = op.y[m] + (size_t)lane_token() * n_rows;
    return part;
}

/* Each warp's sum of squares for each token. */
using warp_squares = square_sum[MAX_TOKENS][MAX_WARPS];

/* x for quantized matrices. It is split so that neighbouring groups lie in different banks. */
struct rounded_x {
    int4 *bytes;    /* [token][first 16, last 16][group] */
    float2 *scales; /* [token][group]: the scale, and the sum of the bytes */
    uint32_t n_groups;

    __host__ __device__ static uint32_t size(uint32_t n_tokens, uint32_t n_cols) {
        return ceil_div(n_tokens * (n_cols / GROUP) * (GROUP + sizeof(float2)), CHUNK) * CHUNK;
    }

    DEVICE rounded_x(uint32_t n_tokens, uint32_t n_cols, uint8_t *shared) {
        n_groups = n_cols / GROUP;
        bytes = (int4 *)shared;
        scales = (float2 *)(bytes + n_tokens * 2 * n_groups);
    }

    DEVICE int4 &half(uint32_t token, uint32_t which, uint32_t g) const {
        return bytes[(2 * token + which) * n_groups + g];
    }

    /* Four neighbouring lanes bring a group. */
    DEVICE void store(uint32_t token, uint32_t col, const float (&x)[8], float largest) {
        float scale = fmaxf(lanes_max<4>(largest), 0x1p-100f) * (1.0f / 127);
        float inverse = __frcp_rn(scale);
        uint32_t words[2] = {};
#pragma unroll
        for (int i = 0; i < 8; i++)
            words[i / 4] |= (uint32_t)(__float2int_rn(x[i] * inverse) & 0xff) << i % 4 * 8;
        int ones = EACH_BYTE;
        int sum = lanes_sum<4>(__dp4a((int)words[0], ones, __dp4a((int)words[1], ones, 0)));

        uint32_t g = col / GROUP;
        if (g >= n_groups) return;
        ((uint2 *)&half(token, col / 16 % 2, g))[col / 8 % 2] = {words[0], words[1]};
        if (col % GROUP == 0) scales[token * n_groups + g] = {scale, (float)sum};
    }
};

struct float_x {
    float *values;
    uint32_t n_cols;

    DEVICE float *at(uint32_t token, uint32_t col) const { return values + token * n_cols + col; }

    DEVICE void store(uint32_t token, uint32_t col, const float (&x)[8], float) {
        if (col >= n_cols) return;
        ((float4 *)at(token, col))[0] = {x[0], x[1], x[2], x[3]};
        ((float4 *)at(token, col))[1] = {x[4], x[5], x[6], x[7]};
    }
};

/* By the whole block. RMSNorm's factor is left for later, so one pass over x is enough. Each
 * token starts at another warp, so that short rows are loaded side by side. */
template <class X>
DEVICE void load_token(const input &source, uint32_t row, uint32_t token, X x,
                       warp_squares &squares) {
    constexpr int BATCH = 2; /* loads in flight */
    uint32_t n_cols = source.n_cols;
    uint32_t stride = blockDim.x * 8, lane = threadIdx.x % WARP;
    uint32_t n_warps = blockDim.x / WARP,
             warp = threadIdx.x / WARP + token * (n_warps / MAX_TOKENS);
    if (warp >= n_warps) warp -= n_warps;
    square_sum sum = {};
    for (uint32_t col = warp * WARP * 8; col < n_cols; col += BATCH * stride) {
        octet in[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++) in[i].load(source, row, col + i * stride + lane * 8);
#pragma unroll
        for (int i = 0; i < BATCH; i++)
            if (col + i * stride < n_cols)
                x.store(token, col + i * stride + lane * 8, in[i].x, in[i].apply_gain(sum));
    }
    if (!source.norm) return;
    sum = sum.over_lanes();
    if (lane == 0) squares[token][warp] = sum;
}

DEVICE float norm_factor(const input &in, uint32_t token, const warp_squares &squares) {
    if (!in.norm) return 1;
    uint32_t lane = threadIdx.x % WARP;
    square_sum sum = lane < blockDim.x / WARP ? squares[token][lane] : square_sum{};
    return sum.over_lanes().norm_factor(in);
}

/* A block's shared memory for quantized matrices: then come the rings, x and the code table. */
struct int_memory {
    warp_squares &squares;
    uint8_t *ring; /* this warp's */
    rounded_x x;
    uint8_t *table;

    DEVICE int_memory(void *shared, uint32_t n_tokens, uint32_t n_cols)
        : squares(*(warp_squares *)shared),
          ring((uint8_t *)(&squares + 1) + threadIdx.x / WARP * RING_BYTES),
          x(n_tokens, n_cols, (uint8_t *)(&squares + 1) + blockDim.x / WARP * RING_BYTES),
          table((uint8_t *)x.bytes + rounded_x::size(n_tokens, n_cols)) {}
};

/* A warp's pieces on their way, in the order in which it multiplies them. A ring is
 * [N_STAGES][2][SLOT_BYTES]. */
struct piece_ring {
    template <class F>
    static constexpr int SLOT_BYTES = F::chunks(PIECE) * CHUNK;
    template <class F>
    static constexpr int N_STAGES = RING_BYTES / (2 * SLOT_BYTES<F>);

    uint32_t oldest; /* that stage's offset */
    uint32_t next_pair;
    const uint8_t *from; /* this lane's first chunk of the next piece, but for its skew */
    int n_left;          /* bytes of that row */

    static DEVICE int my_offset() { return threadIdx.x % ROW_LANES * CHUNK; }

    template <class F>
    DEVICE void seek(const block_part &part, uint32_t pair) {
        uint32_t row_bytes = F::bytes(part.in.n_cols);
        next_pair = pair;
        from =
            part.pairs.data + my_offset() + (size_t)part.pairs.row(pair, lane_which()) * row_bytes;
        n_left = pair < part.pairs.end ? (int)row_bytes : -CHUNK;
    }

    /* Replaces the oldest stage. */
    template <class F>
    DEVICE void fetch(const block_part &part, uint8_t *ring) {
        static_assert(N_STAGES<F> >= EARLY_STAGES);
        constexpr int PIECE_BYTES = F::bytes(PIECE), STAGE_BYTES = 2 * SLOT_BYTES<F>;
        int skew = F::aligned ? 0 : (uintptr_t)from % CHUNK;
        int size = min(n_left, PIECE_BYTES) + skew - my_offset();
        uint8_t *to = ring + lane_which() * SLOT_BYTES<F> + my_offset() + oldest;
#pragma unroll
        for (int at = 0; at < SLOT_BYTES<F>; at += ROW_LANES * CHUNK)
            if (at < size) fetch_chunk(to + at, from - skew + at);
        fetch_commit();
        oldest = oldest == (N_STAGES<F> - 1) * STAGE_BYTES ? 0 : oldest + STAGE_BYTES;
        from += PIECE_BYTES, n_left -= PIECE_BYTES;
        if (n_left <= 0) seek<F>(part, next_pair + part.pairs.step);
    }

    /* By the whole block. The code table comes with the first stage. */
    DEVICE void start(quant_type type, const block_part &part, const int_memory &memory) {
        visit_format(type, [&](auto f) {
            using F = decltype(f);
            fetch_table<F>(memory.table);
            oldest = 0;
            seek<F>(part, part.pairs.first);
#pragma unroll 1
            for (int i = 0; i < EARLY_STAGES; i++) fetch<F>(part, memory.ring);
        });
    }

    template <class F>
    DEVICE void wait() const {
        fetch_wait<N_STAGES<F> - 1>();
        __syncwarp();
    }

    /* This lane's group in the oldest stage, which holds `row` from column `col` on. */
    template <class F>
    DEVICE int_group unpack(const int_memory &memory, uint32_t which, uint32_t row_at,
                            uint32_t col) const {
        uint32_t skew = F::aligned ? 0 : (row_at + F::bytes(col)) % CHUNK;
        const uint8_t *piece = memory.ring + which * SLOT_BYTES<F> + oldest + skew;
        return ::unpack<F>(piece, threadIdx.x % WARP, memory.table);
    }
};

/* The commonest type with half the integer instructions, for a lane that always has the same g. An
 * odd group's nibbles stay where they are, as unsigned bytes, and its scale makes up for that. */
struct q4_k_in_place : q4_k {
    static DEVICE int_group unpack(const block *blocks, uint32_t g) {
        const block &b = blocks[g / 8];
        uint32_t head[4], byte = g % 4; /* as in unpack_k */
        load_chunks(head, &b);
        bool is_whole = g % 8 < 4, is_odd = g % 2;
        /* The scale goes to the low half, and the min to the high one. */
        uint32_t high = __byte_perm(head[1], head[2], 0x400 + 0x101 * byte) >> (is_whole ? 0 : 2);
        uint32_t low = __byte_perm(head[3], 0, is_whole ? 0x4444 : 0x4440 + byte) * 0x1001;
        uint32_t bits = select_bits(is_whole ? 0x003f003f : 0x00300030, high, low & 0x000f000f);
        /* Under the byte 0x64, an unsigned byte u is the half 1024 + u. */
        float size = is_odd ? 1.0f / 16 : 1;
        float2 own =
            __half22float2(__hfma2(bit_cast<half2>(bits | 0x64006400), __floats2half2_rn(size, -1),
                                   __floats2half2_rn(-1024 * size, 1024)));
        float2 common = __half22float2(bit_cast<half2>(head[0]));

        int_group group = {{}, {common.x * own.x}, {common.y * own.y}};
        load_chunks(group.q, b.q + g % 8 / 2 * 32);
#pragma unroll
        for (uint32_t &q : group.q) q &= 15 * EACH_BYTE << 4 * is_odd;
        return group;
    }
};

template <class F>
DEVICE int dot16(const uint32_t *q, int4 x, int sum) {
    int words[] = {x.x, x.y, x.z, x.w};
#pragma unroll
    for (int i = 0; i < 4; i++)
        sum = std::is_same_v<F, q4_k_in_place> ? dp4a_unsigned(q[i], words[i], sum)
                                               : __dp4a((int)q[i], words[i], sum);
    return sum;
}

template <class F>
DEVICE float dot(const int_group &w, int4 first, int4 last, float x_sum) {
    float sum = F::has_two_scales
                    ? w.scale[0] * dot16<F>(w.q, first, 0) + w.scale[1] * dot16<F>(w.q + 4, last, 0)
                    : w.scale[0] * dot16<F>(w.q + 4, last, dot16<F>(w.q, first, 0));
    if (F::has_two_offsets) {
        const uint32_t ones[] = {EACH_BYTE, EACH_BYTE, EACH_BYTE, EACH_BYTE};
        float first_sum = dot16<F>(ones, first, 0);
        return sum + w.offset[0] * first_sum + w.offset[1] * (x_sum - first_sum);
    }
    return F::has_offset ? sum + w.offset[0] * x_sum : sum;
}

/* Adds up the lanes' sums. Each lane gets the one that it stores. */
template <int N_TOKENS>
DEVICE float gather(const float (&sums)[N_TOKENS][2], uint32_t n_tokens) {
    bool second = lane_which();
    float result = 0;
#pragma unroll
    for (int t = 0; t < N_TOKENS; t++) {
        if (t > 0 && t >= n_tokens) break;
        float mine = second ? sums[t][1] : sums[t][0], theirs = second ? sums[t][0] : sums[t][1];
        float sum = lanes_sum<ROW_LANES>(mine + __shfl_xor_sync(ALL_LANES, theirs, ROW_LANES));
        if (N_TOKENS == 1 || lane_token() == t) result = sum;
    }
    return result;
}

/* The result of a pair of rows that `gather` gives this lane. It is made before the products, which
 * hide its loads. */
struct lane_result {
    float *y;
    float residual, bias;
    bool exists;

    DEVICE lane_result(const block_part &part, uint32_t pair) {
        const row_pairs &pairs = part.pairs;
        uint32_t row = pairs.row(pair, lane_which());
        exists = lane_token() < part.n_tokens && !(lane_which() && row == pairs.row(pair, 0));
        y = part.y + row;
        residual = exists && part.adds ? *y : 0;
        bias = part.biases ? part.biases[row] : 0;
    }

    DEVICE void store(const block_part &part, float sum) const {
        sum += bias;
        if (part.pairs.gated)
            sum = apply_gating(part.gating, sum, __shfl_xor_sync(ALL_LANES, sum, ROW_LANES));
        if (exists) *y = residual + sum;
    }
};

/* By the whole block, once it has started the ring and stored x. */
template <class F, int N_TOKENS>
DEVICE void multiply_pieces(const block_part &part, const int_memory &memory, piece_ring weights) {
    const row_pairs &pairs = part.pairs;
    const rounded_x &x = memory.x;
    uint32_t n_tokens = N_TOKENS == 1 ? 1 : part.n_tokens, row_bytes = F::bytes(part.in.n_cols);
#pragma unroll 1
    for (int i = EARLY_STAGES; i < piece_ring::N_STAGES<F>; i++)
        weights.fetch<F>(part, memory.ring);
    if (F::table_bytes) weights.wait<F>();
    __syncthreads();
    float factors[N_TOKENS];
#pragma unroll
    for (int t = 0; t < N_TOKENS; t++)
        factors[t] = t < n_tokens ? norm_factor(part.in, t, memory.squares) : 0;
    float matrix_scale = F::has_matrix_scale && part.scale ? *part.scale : 1;

    for (uint32_t pair = pairs.first; pair < pairs.end; pair += pairs.step) {
        uint32_t rows_at[2] = {pairs.row(pair, 0) * row_bytes, pairs.row(pair, 1) * row_bytes};
        lane_result result(part, pair);
        float sums[N_TOKENS][2] = {};
#pragma unroll 1
        for (uint32_t col = 0; col < part.in.n_cols; col += PIECE) {
            weights.wait<F>();
            int_group w[2] = {weights.unpack<F>(memory, 0, rows_at[0], col),
                              weights.unpack<F>(memory, 1, rows_at[1], col)};
            __syncwarp();
            weights.fetch<F>(part, memory.ring);

            uint32_t g = col / GROUP + threadIdx.x % WARP;
#pragma unroll
            for (int t = 0; t < N_TOKENS; t++) {
                if (t >= n_tokens || g >= x.n_groups) break;
                int4 first = x.half(t, 0, g), last = x.half(t, 1, g);
                float2 scale = x.scales[t * x.n_groups + g];
                sums[t][0] += scale.x * factors[t] * dot<F>(w[0], first, last, scale.y);
                sums[t][1] += scale.x * factors[t] * dot<F>(w[1], first, last, scale.y);
            }
        }
        result.store(part, matrix_scale * gather(sums, n_tokens));
    }
}

template <int N_TOKENS>
DEVICE void multiply_rounded(quant_type type, const block_part &part, const int_memory &memory,
                             const piece_ring &weights) {
    visit_format(type, [&](auto f) {
        using F = std::conditional_t<std::is_same_v<decltype(f), q4_k>, q4_k_in_place, decltype(f)>;
        multiply_pieces<F, N_TOKENS>(part, memory, weights);
    });
}

template <class F>
DEVICE float dot_chunk(uint4 chunk, const float *x, float sum) {
    constexpr int N = CHUNK / F::block_bytes;
    uint32_t words[] = {chunk.x, chunk.y, chunk.z, chunk.w}, x_bits[N];
    load_chunks(x_bits, x);
#pragma unroll
    for (int i = 0; i < N; i++) sum += F::weight(words, i) * __uint_as_float(x_bits[i]);
    return sum;
}

/* Here half a warp takes each row, a chunk a lane. */
template <class F, int N_TOKENS>
DEVICE void multiply_floats(const block_part &part, void *shared) {
    warp_squares &squares = *(warp_squares *)shared;
    const input &in = part.in;
    const row_pairs &pairs = part.pairs;
    constexpr int BATCH = 8, CHUNK_WEIGHTS = CHUNK / F::block_bytes;
    uint32_t n_chunks = in.n_cols / CHUNK_WEIGHTS, which = lane_which();
    auto row = [&](uint32_t pair) {
        return (const uint4 *)pairs.data + (size_t)pairs.row(pair, which) * n_chunks;
    };
    uint32_t n_tokens = N_TOKENS == 1 ? 1 : part.n_tokens;
    /* In a matrix so small that a warp has one pair of rows, nothing else hides memory's latency.
     */
    constexpr int LINE_CHUNKS = CACHE_LINE_BYTES / CHUNK;
    if (pairs.first < pairs.end && pairs.step >= pairs.end)
        for (uint32_t at = threadIdx.x % ROW_LANES * LINE_CHUNKS; at < n_chunks;
             at += ROW_LANES * LINE_CHUNKS)
            prefetch_line(row(pairs.first) + at);
    await_inputs();

    float_x x = {(float *)(&squares + 1), in.n_cols};
#pragma unroll 1
    for (uint32_t t = 0; t < n_tokens; t++)
        load_token(in, part.x_rows >> 8 * t & 0xff, t, x, squares);
    __syncthreads();
    float factor = 0; /* of this lane's token */
#pragma unroll 1
    for (uint32_t t = 0; t < n_tokens; t++) {
        float found = norm_factor(in, t, squares);
        if (N_TOKENS == 1 || t == lane_token()) factor = found;
    }

    for (uint32_t pair = pairs.first; pair < pairs.end; pair += pairs.step) {
        lane_result result(part, pair);
        const uint4 *chunks = row(pair);
        float sums[N_TOKENS] = {}, mine = 0;
#pragma unroll 1
        for (uint32_t at = threadIdx.x % ROW_LANES; at < n_chunks; at += BATCH * ROW_LANES) {
            uint4 w[BATCH];
#pragma unroll
            for (int i = 0; i < BATCH; i++)
                w[i] = __ldcs(chunks + min(at + i * ROW_LANES, n_chunks - 1));
#pragma unroll
            for (int i = 0; i < BATCH * N_TOKENS; i++) {
                uint32_t t = i % N_TOKENS, chunk = at + i / N_TOKENS * ROW_LANES;
                if (chunk < n_chunks && t < n_tokens)
                    sums[t] =
                        dot_chunk<F>(w[i / N_TOKENS], x.at(t, chunk * CHUNK_WEIGHTS), sums[t]);
            }
        }
#pragma unroll
        for (int t = 0; t < N_TOKENS; t++) {
            float sum = lanes_sum<ROW_LANES>(sums[t]);
            if (N_TOKENS == 1 || t == lane_token()) mine = sum;
        }
        result.store(part, factor * mine);
    }
}

/* `shared` has block_bytes, and is free again after a barrier. */
template <int N_TOKENS>
DEVICE void multiply_part(quant_type type, const block_part &part, void *shared) {
#define CASE(TYPE, F)                                                                              \
    if (type == TYPE) return multiply_floats<F, N_TOKENS>(part, shared);
    FLOAT_FORMATS(CASE)
#undef CASE
    uint32_t n_tokens = N_TOKENS == 1 ? 1 : part.n_tokens;
    int_memory memory(shared, n_tokens, part.in.n_cols);
    piece_ring weights;
    weights.start(type, part, memory);
    await_inputs();
#pragma unroll 1
    for (uint32_t t = 0; t < n_tokens; t++)
        load_token(part.in, part.x_rows >> 8 * t & 0xff, t, memory.x, memory.squares);
    multiply_rounded<N_TOKENS>(type, part, memory, weights);
}

/* With more, tensor cores are faster. */
inline uint32_t most_tokens(quant_type type) {
    return is_quantized(type) ? MAX_TOKENS : 1;
}

inline size_t table_bytes_of(quant_type type) {
#define CASE(TYPE, F)                                                                              \
    if (type == TYPE) return F::table_bytes;
    INT_FORMATS(CASE)
#undef CASE
    return 0;
}

/* Of shared memory. */
inline size_t block_bytes(quant_type type, uint32_t n_tokens, uint32_t n_cols, unsigned n_warps) {
    size_t for_ints =
        table_bytes_of(type) + n_warps * RING_BYTES + rounded_x::size(n_tokens, n_cols);
    size_t for_floats = n_tokens * n_cols * sizeof(float);
    return sizeof(warp_squares) + (is_quantized(type) ? for_ints : for_floats);
}

/* No two blocks may share a multiprocessor, or it would hold up the rest. This also keeps the next
 * product's blocks out until these end, so that their first fetches fill the gap. */
inline launch_shape lone_blocks(const kern_cuda *gpu, unsigned n_blocks, unsigned n_warps,
                                size_t shared_bytes) {
    return {n_blocks, n_warps * WARP, max_u64(shared_bytes, gpu->multiprocessor_shared_bytes / 2)};
}

#endif
