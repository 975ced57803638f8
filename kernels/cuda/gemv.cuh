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
 * rings measured no faster. */
#ifndef NTX_KERNELS_CUDA_GEMV_CUH
#define NTX_KERNELS_CUDA_GEMV_CUH

#include "kernels/cuda/gemv_input.cuh"

#include <type_traits>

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

/* A warp stores the results of several pairs together. A lane has one row of a pair, for one token,
 * and the pair's turn among those. */
DEVICE uint32_t lane_which() {
    return thread_index() / ROW_LANES % 2;
}

template <int N_TOKENS>
DEVICE uint32_t lane_token() {
    return thread_index() % N_TOKENS;
}

template <int N_TOKENS>
DEVICE uint32_t lane_turn() {
    return thread_index() % ROW_LANES / N_TOKENS;
}

/* What a block multiplies, as one of its lanes sees it. The loops for quantized matrices take any
 * type that has its first three members and its functions. */
struct block_part {
    input in;
    uint32_t n_tokens;
    row_pairs pairs;
    uint32_t x_rows;             /* a byte for each token */
    const float *scale, *biases; /* of pairs.data, or NULL */
    kern_gating gating;
    bool adds;
    float *y; /* of this lane's token */

    DEVICE const uint8_t *matrix(uint32_t) const { return pairs.data; }
    DEVICE float matrix_scale(uint32_t) const { return scale ? *scale : 1; }
    DEVICE uint32_t first_group(uint32_t) const { return 0; } /* of x */

    /* Returns what takes this lane's sum for a pair, which may lie past the end. It is made before
     * the products, which hide its loads. */
    DEVICE auto result_of(uint32_t pair, bool has_token) const {
        uint32_t row = pairs.row(min(pair, pairs.end - 1), lane_which());
        bool exists = has_token && pair < pairs.end && !(lane_which() && row == pairs.row(pair, 0));
        float residual = exists && adds ? y[row] : 0, bias = biases ? biases[row] : 0;
        return [=](float sum) {
            sum += bias;
            if (pairs.gated)
                sum = apply_gating(gating, sum, __shfl_xor_sync(ALL_LANES, sum, ROW_LANES));
            if (exists) y[row] = residual + sum;
        };
    }
};

/* Of matrix m, whose n_blocks take its pairs of rows in turn. In y, tokens lie y_rows apart. */
template <int N_TOKENS>
DEVICE block_part product_part(const kern_matmul &op, uint32_t m, uint32_t block, uint32_t n_blocks,
                               uint32_t y_rows) {
    uint32_t n_rows = op.w[m].n_rows, token = lane_token<N_TOKENS>();
    bool gated = op.epilogue == KERN_SWIGLU;
    block_part part;
    part.in = input_of(op);
    part.n_tokens = op.n_tokens;
    part.x_rows = 0x03020100;
    part.pairs.data = (const uint8_t *)op.w[gated ? lane_which() : m].data;
    part.pairs.n_rows = n_rows;
    part.pairs.first = warp_index() * n_blocks + block;
    part.pairs.step = blockDim.x / WARP * n_blocks;
    part.pairs.end = row_pairs::count(n_rows, gated);
    part.pairs.gated = gated;
    part.scale = op.scales[gated ? lane_which() : m];
    part.biases = op.biases[m];
    part.gating = op.gating;
    part.adds = op.epilogue == KERN_ADD;
    part.y = op.y[m] + (size_t)token * y_rows;
    return part;
}

/* A block's shared memory for quantized matrices: then come the rings, x and the code table. */
struct int_memory {
    warp_squares &squares;
    uint8_t *ring; /* this warp's */
    rounded_x x;
    uint8_t *table;

    DEVICE int_memory(void *shared, uint32_t n_tokens, uint32_t n_cols)
        : squares(*kept_shared((warp_squares *)shared)),
          ring((uint8_t *)(&squares + 1) + thread_index() / WARP * RING_BYTES),
          x(n_cols, (uint8_t *)(&squares + 1) + blockDim.x / WARP * RING_BYTES),
          table((uint8_t *)x.groups + rounded_x::size(n_tokens, n_cols)) {}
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
    uint8_t *to;         /* that chunk's place in the first stage */
    int n_left;          /* bytes of that row */

    static DEVICE int my_offset() { return thread_index() % ROW_LANES * CHUNK; }

    template <class F, class Part>
    DEVICE void seek(const Part &part, uint32_t pair) {
        uint32_t row_bytes = F::bytes(part.in.n_cols);
        next_pair = pair;
        from = part.matrix(pair) + my_offset() +
               (size_t)part.pairs.row(pair, lane_which()) * row_bytes;
        n_left = pair < part.pairs.end ? (int)row_bytes : -CHUNK;
    }

    /* Replaces the oldest stage. */
    template <class F, class Part>
    DEVICE void fetch(const Part &part) {
        static_assert(N_STAGES<F> >= EARLY_STAGES);
        constexpr int PIECE_BYTES = F::bytes(PIECE), STAGE_BYTES = 2 * SLOT_BYTES<F>;
        int skew = F::aligned ? 0 : (uintptr_t)from % CHUNK;
        int size = min(n_left, PIECE_BYTES) + skew - my_offset();
        uint8_t *mine = kept_shared(to + oldest);
#pragma unroll
        for (int at = 0; at < SLOT_BYTES<F>; at += ROW_LANES * CHUNK)
            if (at < size) fetch_chunk(mine + at, from - skew + at);
        fetch_commit();
        oldest = oldest == (N_STAGES<F> - 1) * STAGE_BYTES ? 0 : oldest + STAGE_BYTES;
        from += PIECE_BYTES, n_left -= PIECE_BYTES;
        if (n_left <= 0) seek<F>(part, next_pair + part.pairs.step);
    }

    /* The code table comes with the first stage, if the whole block calls this for it. */
    template <class Part>
    DEVICE void start(quant_type type, const Part &part, const int_memory &memory,
                      bool with_table = true) {
        visit_format(type, [&](auto f) {
            using F = decltype(f);
            if (with_table) fetch_table<F>(memory.table);
            oldest = 0;
            to = kept_shared(memory.ring + lane_which() * SLOT_BYTES<F> + my_offset());
            seek<F>(part, part.pairs.first);
#pragma unroll 1
            for (int i = 0; i < EARLY_STAGES; i++) fetch<F>(part);
        });
    }

    template <class F>
    DEVICE void wait() const {
        fetch_wait<N_STAGES<F> - 1>();
        __syncwarp();
    }

    /* This lane's group in the oldest stage, which holds `row` from column `col` on. `block` is
     * where that group's would lie in the first, without a skew. */
    template <class F>
    DEVICE int_group unpack(const uint8_t *block, const uint8_t *table, uint32_t which,
                            uint32_t row_at, uint32_t col) const {
        uint32_t skew = F::aligned ? 0 : (row_at + F::bytes(col)) % CHUNK;
        return ::unpack<F>(block + which * SLOT_BYTES<F> + oldest + skew,
                           thread_index() % (F::block_weights / GROUP), table);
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
DEVICE int dot16(const uint32_t *q, const uint2 *x, int sum) {
    uint32_t words[] = {x[0].x, x[0].y, x[1].x, x[1].y};
#pragma unroll
    for (int i = 0; i < 4; i++)
        sum = std::is_same_v<F, q4_k_in_place> ? dp4a_unsigned(q[i], words[i], sum)
                                               : __dp4a((int)q[i], (int)words[i], sum);
    return sum;
}

/* But for x's scale. */
template <class F>
DEVICE float dot(const int_group &w, const rounded_group &x) {
    const uint2 *first = x.bytes, *last = x.bytes + 2;
    float sum = F::has_two_scales
                    ? w.scale[0] * dot16<F>(w.q, first, 0) + w.scale[1] * dot16<F>(w.q + 4, last, 0)
                    : w.scale[0] * dot16<F>(w.q + 4, last, dot16<F>(w.q, first, 0));
    if (F::has_two_offsets) {
        const uint32_t ones[] = {EACH_BYTE, EACH_BYTE, EACH_BYTE, EACH_BYTE};
        float first_sum = dot16<F>(ones, first, 0);
        return sum + w.offset[0] * first_sum + w.offset[1] * (x.scale.y - first_sum);
    }
    return F::has_offset ? sum + w.offset[0] * x.scale.y : sum;
}

/* Adds up the lanes' sums. Each lane gets that of its row and its token. */
template <int N_TOKENS>
DEVICE float gather(const float (&sums)[N_TOKENS][2], uint32_t n_tokens) {
    bool second = lane_which();
    float result = 0;
#pragma unroll
    for (int t = 0; t < N_TOKENS; t++) {
        if (t > 0 && t >= n_tokens) break;
        float mine = second ? sums[t][1] : sums[t][0], theirs = second ? sums[t][0] : sums[t][1];
        float sum = lanes_sum<ROW_LANES>(mine + __shfl_xor_sync(ALL_LANES, theirs, ROW_LANES));
        if (lane_token<N_TOKENS>() == t) result = sum;
    }
    return result;
}

/* multiply(pair) returns the sum of this lane's row and token. */
template <int N_TOKENS, bool HAS_SCALE, class Part, class Multiply>
DEVICE void for_my_pairs(const Part &part, Multiply multiply) {
    const auto &pairs = part.pairs;
#pragma unroll 1
    for (uint32_t pair = pairs.first; pair < pairs.end;) {
        uint32_t mine = pair + lane_turn<N_TOKENS>() * pairs.step;
        uint32_t end = min(pair + ROW_LANES / N_TOKENS * pairs.step, pairs.end);
        auto store = part.result_of(mine, N_TOKENS == 1 || lane_token<N_TOKENS>() < part.n_tokens);
        float result = 0, scale = HAS_SCALE ? part.matrix_scale(min(mine, end - 1)) : 1;
#pragma unroll 1
        do {
            float sum = multiply(pair);
            if (pair == mine) result = sum;
        } while ((pair += pairs.step) < end);
        store(HAS_SCALE ? __fmul_rn(scale, result) : result);
    }
}

/* By the whole block, once it has started the ring and stored x. Warps may differ in F. */
template <class F, int N_TOKENS, class Part>
DEVICE void multiply_pieces(const Part &part, const int_memory &memory, piece_ring weights) {
    uint32_t n_tokens = N_TOKENS == 1 ? 1 : part.n_tokens, n_cols = part.in.n_cols;
    uint32_t lane = thread_index() % WARP, row_bytes = F::bytes(n_cols);
#pragma unroll 1
    for (int i = EARLY_STAGES; i < piece_ring::N_STAGES<F>; i++) weights.fetch<F>(part);
    if (F::table_bytes) weights.wait<F>();
    __barrier_sync(0);
    float factors[N_TOKENS];
#pragma unroll
    for (int t = 0; t < N_TOKENS; t++)
        factors[t] = t < n_tokens ? norm_factor(part.in, t, memory.squares) : 0;
    const uint8_t *block = kept_shared(memory.ring + F::bytes(lane * GROUP));
    const rounded_group *my_x = kept_shared(&memory.x.at(0, lane));

    for_my_pairs<N_TOKENS, F::has_matrix_scale>(part, [&](uint32_t pair) {
        uint32_t rows_at[2] = {part.pairs.row(pair, 0) * row_bytes,
                               part.pairs.row(pair, 1) * row_bytes};
        const rounded_group *groups = my_x + part.first_group(pair);
        float sums[N_TOKENS][2] = {};
        uint32_t col = 0;
#pragma unroll 1
        do {
            weights.wait<F>();
            int_group w[2] = {weights.unpack<F>(block, memory.table, 0, rows_at[0], col),
                              weights.unpack<F>(block, memory.table, 1, rows_at[1], col)};
            __syncwarp();
            weights.fetch<F>(part);
#pragma unroll
            for (int t = 0; t < N_TOKENS; t++) {
                if (t >= n_tokens || col + lane * GROUP >= n_cols) break;
                rounded_group x = groups[t * memory.x.n_groups];
                sums[t][0] += x.scale.x * factors[t] * dot<F>(w[0], x);
                sums[t][1] += x.scale.x * factors[t] * dot<F>(w[1], x);
            }
            groups += WARP;
        } while ((col += PIECE) < n_cols);
        return gather(sums, n_tokens);
    });
}

template <int N_TOKENS, class Part>
DEVICE void multiply_rounded(quant_type type, const Part &part, const int_memory &memory,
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
template <class F, int N_TOKENS, class Await>
DEVICE void multiply_floats(const block_part &part, void *shared, Await await_x) {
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
        for (uint32_t at = thread_index() % ROW_LANES * LINE_CHUNKS; at < n_chunks;
             at += ROW_LANES * LINE_CHUNKS)
            prefetch_line(row(pairs.first) + at);
    await_x();

    float_x x = {(float *)(&squares + 1), in.n_cols};
#pragma unroll 1
    for (uint32_t t = 0; t < n_tokens; t++)
        load_token(in, part.x_rows >> 8 * t & 0xff, t, x, squares);
    __syncthreads();
    float factor = 0; /* of this lane's token */
#pragma unroll 1
    for (uint32_t t = 0; t < n_tokens; t++) {
        float found = norm_factor(in, t, squares);
        if (N_TOKENS == 1 || t == lane_token<N_TOKENS>()) factor = found;
    }

    for_my_pairs<N_TOKENS, false>(part, [&](uint32_t pair) {
        const uint4 *chunks = row(pair);
        float sums[N_TOKENS] = {}, mine = 0;
#pragma unroll 1
        for (uint32_t at = thread_index() % ROW_LANES; at < n_chunks; at += BATCH * ROW_LANES) {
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
            if (N_TOKENS == 1 || t == lane_token<N_TOKENS>()) mine = sum;
        }
        return factor * mine;
    });
}

/* `shared` has block_bytes, and is free again after a barrier. Before await_x(), each warp writes
 * only its own ring there, and the code table. */
template <int N_TOKENS, class Await>
DEVICE void multiply_part(quant_type type, const block_part &part, void *shared, Await await_x) {
#define CASE(TYPE, F)                                                                              \
    if (__builtin_expect(type == TYPE, false))                                                     \
        return multiply_floats<F, N_TOKENS>(part, shared, await_x);
    FLOAT_FORMATS(CASE)
#undef CASE
    uint32_t n_tokens = N_TOKENS == 1 ? 1 : part.n_tokens;
    int_memory memory(shared, n_tokens, part.in.n_cols);
    piece_ring weights;
    weights.start(type, part, memory);
    await_x();
#pragma unroll 1
    for (uint32_t t = 0; t < n_tokens; t++)
        load_token(part.in, part.x_rows >> 8 * t & 0xff, t, memory.x, memory.squares);
    multiply_rounded<N_TOKENS>(type, part, memory, weights);
}

template <int N_TOKENS>
DEVICE void multiply_part(quant_type type, const block_part &part, void *shared) {
    multiply_part<N_TOKENS>(type, part, shared, [] { await_inputs(); });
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
