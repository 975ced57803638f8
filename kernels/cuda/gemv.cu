/* Quantized matrices times a few tokens, in one launch. Memory bandwidth limits it.
 *
 * Each multiprocessor runs one block, on one of the matrices. The block rounds x to bytes in shared
 * memory, with a scale for each group. Each warp then takes two rows at a time (for SwiGLU, one of
 * each matrix) and streams them through a ring of its own, in pieces of one group a lane. The rings
 * fill while the kernel before is still running. */
#include "kernels/cuda/matmul.cuh"

namespace {

constexpr int MAX_TOKENS = 4;
constexpr int MAX_WARPS = 16, MIN_WARPS = 6;
constexpr int PIECE = WARP * GROUP; /* weights */
constexpr int RING_BYTES = 4608;    /* a warp's: two pieces of two Q8_0 rows, four of Q4_K */
constexpr int ROW_LANES = WARP / 2; /* half a warp fetches each row, and stores its results */

struct gemv_job {
    kern_matmul op;
    uint32_t first_block[KERN_MAX_MATRICES + 1]; /* of each matrix */
};

/* The rounded x. It is split so that lanes with neighbouring groups use different banks. */
struct rounded_x {
    square_sum *squares; /* [MAX_TOKENS][MAX_WARPS] */
    int4 *bytes;         /* [token][first 16, last 16][group] */
    float2 *scales;      /* [token][group]: the scale, and the sum of the bytes */
    uint32_t n_groups;

    static size_t size(const kern_matmul &op) {
        return MAX_TOKENS * MAX_WARPS * sizeof(square_sum) +
               op.n_tokens * (op.n_cols / GROUP) * (GROUP + sizeof(float2));
    }

    DEVICE rounded_x(const kern_matmul &op, uint8_t *shared) {
        n_groups = op.n_cols / GROUP;
        squares = (square_sum *)shared;
        bytes = (int4 *)(squares + MAX_TOKENS * MAX_WARPS);
        scales = (float2 *)(bytes + op.n_tokens * 2 * n_groups);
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
        int4 *sixteen = &bytes[(token * 2 + col / 16 % 2) * n_groups + g];
        ((uint2 *)sixteen)[col / 8 % 2] = {words[0], words[1]};
        if (col % GROUP == 0) scales[token * n_groups + g] = {scale, (float)sum};
    }

    /* By the whole block. RMSNorm's factor is left for later, so one pass over x is enough. */
    DEVICE void fill(const kern_matmul &op, uint32_t token) {
        constexpr int BATCH = 2; /* loads in flight */
        uint32_t stride = blockDim.x * 8, lane = threadIdx.x % WARP;
        square_sum sum = {};
        for (uint32_t col = (threadIdx.x - lane) * 8; col < op.n_cols; col += BATCH * stride) {
            octet in[BATCH];
#pragma unroll
            for (int i = 0; i < BATCH; i++) in[i].load(op, token, col + i * stride + lane * 8);
#pragma unroll
            for (int i = 0; i < BATCH; i++)
                if (col + i * stride < op.n_cols)
                    store(token, col + i * stride + lane * 8, in[i].x, in[i].apply_gain(sum));
        }
        if (!op.norm) return;
        sum = sum.over_lanes();
        if (lane == 0) squares[token * MAX_WARPS + threadIdx.x / WARP] = sum;
    }

    DEVICE float norm_factor(const kern_matmul &op, uint32_t token) const {
        if (!op.norm) return 1;
        uint32_t lane = threadIdx.x % WARP;
        square_sum sum = {};
        if (lane < blockDim.x / WARP) sum = squares[token * MAX_WARPS + lane];
        return sum.over_lanes().norm_factor(op);
    }
};

/* The pairs of rows that fall to one warp. */
struct row_pairs {
    const uint8_t *data; /* the matrix of this lane's row */
    float *y;
    uint32_t n_rows, first, step, end;
    bool gated;

    DEVICE row_pairs(const gemv_job &job, uint32_t m) {
        gated = job.op.epilogue == KERN_SWIGLU;
        data = (const uint8_t *)job.op.w[gated ? threadIdx.x / ROW_LANES % 2 : m].data;
        y = job.op.y[m];
        n_rows = job.op.w[m].n_rows;
        uint32_t n_blocks = job.first_block[m + 1] - job.first_block[m];
        first = threadIdx.x / WARP * n_blocks + blockIdx.x - job.first_block[m];
        step = blockDim.x / WARP * n_blocks;
        end = gated ? n_rows : ceil_div(n_rows, 2);
    }

    /* An odd last row is its own partner. */
    DEVICE uint32_t row(uint32_t pair, uint32_t which) const {
        return gated ? pair : min(2 * pair + which, n_rows - 1);
    }
};

/* A warp's pieces on their way, in the order in which it multiplies them. */
template <class F>
struct ring {
    static constexpr int SLOT_BYTES = F::chunks(PIECE) * CHUNK;
    static constexpr int N_STAGES = RING_BYTES / (2 * SLOT_BYTES);
    static_assert(N_STAGES >= 2);

    uint8_t *slots; /* [N_STAGES][2][SLOT_BYTES] */
    uint32_t row_bytes;
    uint32_t next_pair, next_at = 0; /* what to fetch, and its offset in the rows */
    uint32_t stage = 0;              /* the oldest */

    /* Replaces the oldest stage. */
    DEVICE void fetch(const row_pairs &pairs) {
        if (next_pair < pairs.end) {
            uint32_t which = threadIdx.x / ROW_LANES % 2, mine = threadIdx.x % ROW_LANES * CHUNK;
            size_t start = (size_t)pairs.row(next_pair, which) * row_bytes + next_at;
            uint32_t skew = F::aligned ? 0 : start % CHUNK;
            uint32_t size = skew + min(F::bytes(PIECE), row_bytes - next_at);
            const uint8_t *from = pairs.data + start - skew + mine;
            uint8_t *to = slots + (2 * stage + which) * SLOT_BYTES + mine;
#pragma unroll
            for (int at = 0; at < SLOT_BYTES; at += ROW_LANES * CHUNK)
                if (mine + at < size) fetch_chunk(to + at, from + at);
            next_at += F::bytes(PIECE);
            if (next_at >= row_bytes) next_at = 0, next_pair += pairs.step;
        }
        fetch_commit();
        stage = stage == N_STAGES - 1 ? 0 : stage + 1;
    }

    DEVICE void wait() const {
        fetch_wait<N_STAGES - 1>();
        __syncwarp();
    }

    /* This lane's group in the oldest stage, which holds `row` from column `col` on. */
    DEVICE int_group unpack(uint32_t which, uint32_t row, uint32_t col) const {
        uint32_t skew = F::aligned ? 0 : (row * row_bytes + F::bytes(col)) % CHUNK;
        const uint8_t *piece = slots + (2 * stage + which) * SLOT_BYTES + skew;
        return F::unpack((const typename F::block *)piece, threadIdx.x % WARP);
    }
};

DEVICE int dot16(const uint32_t *q, int4 x, int sum) {
    sum = __dp4a((int)q[0], x.x, sum);
    sum = __dp4a((int)q[1], x.y, sum);
    sum = __dp4a((int)q[2], x.z, sum);
    return __dp4a((int)q[3], x.w, sum);
}

template <class F>
DEVICE float dot(const int_group &w, int4 first, int4 last, float x_sum) {
    float sum = F::has_two_scales
                    ? w.scale[0] * dot16(w.q, first, 0) + w.scale[1] * dot16(w.q + 4, last, 0)
                    : w.scale[0] * dot16(w.q + 4, last, dot16(w.q, first, 0));
    return F::has_offset ? sum + w.offset * x_sum : sum;
}

/* Adds up the lanes' sums. Lane ROW_LANES * which + token gets that row's and token's. */
template <int N_TOKENS>
DEVICE float gather(const float (&sums)[N_TOKENS][2]) {
    bool second = threadIdx.x / ROW_LANES % 2;
    float result = 0;
#pragma unroll
    for (int t = 0; t < N_TOKENS; t++) {
        float mine = second ? sums[t][1] : sums[t][0], theirs = second ? sums[t][0] : sums[t][1];
        float sum = lanes_sum<ROW_LANES>(mine + __shfl_xor_sync(ALL_LANES, theirs, ROW_LANES));
        if (N_TOKENS == 1 || threadIdx.x % ROW_LANES == t) result = sum;
    }
    return result;
}

template <class F, int N_TOKENS>
DEVICE void multiply(const kern_matmul &op, const row_pairs &pairs, uint8_t *shared) {
    uint32_t lane = threadIdx.x % WARP, n_tokens = N_TOKENS == 1 ? 1 : op.n_tokens;
    ring<F> weights = {shared + threadIdx.x / WARP * RING_BYTES, F::bytes(op.n_cols), pairs.first};
    if (op.norm && blockIdx.x == 0) prefetch(op.norm, op.n_cols * sizeof(float));
#pragma unroll 1
    for (int i = 0; i < weights.N_STAGES; i++) weights.fetch(pairs);
    await_inputs();

    rounded_x x(op, shared + blockDim.x / WARP * RING_BYTES);
#pragma unroll 1
    for (uint32_t t = 0; t < n_tokens; t++) x.fill(op, t);
    __syncthreads();
    float factors[N_TOKENS];
#pragma unroll
    for (int t = 0; t < N_TOKENS; t++) factors[t] = t < n_tokens ? x.norm_factor(op, t) : 0;

    for (uint32_t pair = pairs.first; pair < pairs.end; pair += pairs.step) {
        uint32_t rows[2] = {pairs.row(pair, 0), pairs.row(pair, 1)};
        bool second = lane >= ROW_LANES;
        bool stores = lane % ROW_LANES < n_tokens && !(second && rows[0] == rows[1]);
        float *y = pairs.y + (size_t)(lane % ROW_LANES) * pairs.n_rows + rows[0] + second;
        float residual = stores && op.epilogue == KERN_ADD ? *y : 0;

        float sums[N_TOKENS][2] = {};
#pragma unroll 1
        for (uint32_t col = 0; col < op.n_cols; col += PIECE) {
            weights.wait();
            int_group w[2] = {weights.unpack(0, rows[0], col), weights.unpack(1, rows[1], col)};
            __syncwarp();
            weights.fetch(pairs);

            uint32_t g = col / GROUP + lane;
#pragma unroll
            for (int t = 0; t < N_TOKENS; t++) {
                if (t >= n_tokens || g >= x.n_groups) break;
                int4 first = x.bytes[2 * t * x.n_groups + g];
                int4 last = x.bytes[(2 * t + 1) * x.n_groups + g];
                float2 scale = x.scales[t * x.n_groups + g];
                sums[t][0] += scale.x * factors[t] * dot<F>(w[0], first, last, scale.y);
                sums[t][1] += scale.x * factors[t] * dot<F>(w[1], first, last, scale.y);
            }
        }

        float result = gather(sums);
        if (pairs.gated) result = swiglu(result, __shfl_xor_sync(ALL_LANES, result, ROW_LANES));
        if (stores) *y = residual + result;
    }
}

/* For one token, registers and shared memory leave room for a block of the next kernel. */
template <int N_TOKENS>
__global__
__launch_bounds__(MAX_WARPS *WARP,
                  N_TOKENS == 1 ? 2 : 1) void gemv_kernel(const __grid_constant__ gemv_job job) {
    extern __shared__ uint4 shared[];
    uint32_t m = 0;
    while (blockIdx.x >= job.first_block[m + 1]) m++;
    row_pairs pairs(job, m);
    switch (job.op.w[m].type) {
#define CASE(type, F)                                                                              \
    case type: return multiply<F, N_TOKENS>(job.op, pairs, (uint8_t *)shared);
        INT_FORMATS(CASE)
#undef CASE
    default: __builtin_unreachable();
    }
}

unsigned count_warps(const kern_cuda *gpu, const kern_matmul *op) {
    size_t room = sub_or_zero(gpu->block_shared_bytes, rounded_x::size(*op));
    return min_u64(room / RING_BYTES, MAX_WARPS);
}

/* Shares out the multiprocessors by the matrices' bytes. Returns the number of blocks. */
unsigned assign_blocks(const kern_cuda *gpu, gemv_job *job) {
    constexpr int MIN_BLOCK_ROWS = 8;
    const kern_matmul &op = job->op;
    uint32_t n_outputs = op.epilogue == KERN_STORE ? op.n_matrices : 1;
    uint64_t bytes[KERN_MAX_MATRICES], total_bytes = 0;
    for (uint32_t m = 0; m < n_outputs; m++)
        total_bytes += bytes[m] = quant_bytes(op.w[m].type, op.n_cols) * op.w[m].n_rows;

    uint32_t n_blocks = 0;
    for (uint32_t m = 0; m < n_outputs; m++) {
        uint64_t share = min_u64(gpu->n_multiprocessors * bytes[m] / max_u64(total_bytes, 1),
                                 op.w[m].n_rows / MIN_BLOCK_ROWS);
        job->first_block[m + 1] = n_blocks += max_u64(share, 1);
    }
    return n_blocks;
}

} // namespace

int gemv_load(kern_cuda *gpu, err *err) {
    return load_kernels(gpu, err, gemv_kernel<1>, gemv_kernel<MAX_TOKENS>);
}

bool gemv_suits(const kern_cuda *gpu, const kern_matmul *op) {
    for (uint32_t m = 0; m < op->n_matrices; m++)
        if (quant_info(op->w[m].type)->block_weights < GROUP) return false;
    if (op->epilogue == KERN_SWIGLU && op->w[0].type != op->w[1].type) return false;
    return op->n_tokens <= MAX_TOKENS && count_warps(gpu, op) >= MIN_WARPS;
}

int gemv(kern_cuda *gpu, const kern_matmul *op, err *err) {
    gemv_job job = {*op, {}};
    unsigned n_blocks = assign_blocks(gpu, &job), n_warps = count_warps(gpu, op);
    return launch(gpu, op->n_tokens == 1 ? gemv_kernel<1> : gemv_kernel<MAX_TOKENS>,
                  {n_blocks, n_warps * WARP, n_warps * RING_BYTES + rounded_x::size(*op)}, job,
                  err);
}
