/* A few long quantized rows times a few tokens, as a hyper-connection's first product is. Latency
 * limits it. gemv.cu gives a row to one warp, and so would leave nearly all warps idle.
 *
 * Here a block takes up to four rows, and unpacks them while the kernel before still runs. Its
 * threads then share out the columns. So each value of x is used only once for each row, and stays
 * a float. */
#include "kernels/cuda/gemv_long.cuh"

#include "kernels/cuda/gemv.cuh"

namespace {

constexpr int MAX_ROWS = 4, MOST_WARPS = 24;
constexpr uint32_t MIN_COLS = 8192; /* four octets for each lane of eight warps */
constexpr int RUN = GROUP / 2;      /* weights that surely share a scale and an offset */

struct long_job {
    kern_matmul op;
    uint32_t block_rows;
    uint32_t end_block[KERN_MAX_MATRICES]; /* counting through the matrices */
};

/* Shared memory starts with these. Then come the code table, and the rows as they are in the file.
 */
struct unpacked {
    uint2 *octets;  /* [row][col / 8]: bytes, each 128 more than its q */
    float2 *scales; /* [row][col / RUN]: the scale and the offset */

    __host__ __device__ static size_t size(uint32_t n_weights) {
        return n_weights + n_weights / RUN * sizeof(float2);
    }

    DEVICE unpacked(void *shared, uint32_t n_weights)
        : octets((uint2 *)shared), scales((float2 *)(octets + n_weights / 8)) {}

    template <class F>
    DEVICE void store(uint32_t g, const int_group &w) const {
        constexpr uint32_t SIGNS = 0x80 * EACH_BYTE;
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const uint32_t *q = w.q + 4 * i;
            ((uint4 *)octets)[2 * g + i] = {q[0] ^ SIGNS, q[1] ^ SIGNS, q[2] ^ SIGNS, q[3] ^ SIGNS};
            scales[2 * g + i] = {w.scale[F::has_two_scales ? i : 0],
                                 F::has_offset ? w.offset[F::has_two_offsets ? i : 0] : 0};
        }
    }

    /* Under the bytes 0x4b0000, an unsigned byte u is the float 2^23 + u. */
    DEVICE void load(float (&w)[8], uint32_t at) const {
        uint2 bytes = octets[at / 8];
        float2 scale = scales[at / RUN];
#pragma unroll
        for (int i = 0; i < 8; i++) {
            uint32_t bits = __byte_perm(i < 4 ? bytes.x : bytes.y, 0x4b000000, 0x7440 + i % 4);
            w[i] = fmaf(__uint_as_float(bits) - (0x1p23f + 128), scale.x, scale.y);
        }
    }
};

/* By the whole block, before a barrier. */
template <class F>
DEVICE void unpack_rows(const unpacked &to, uint8_t *table, const uint8_t *rows, uint32_t n_rows,
                        uint32_t n_cols) {
    uint8_t *copy = table + F::table_bytes;
    uint32_t skew = (uintptr_t)rows % CHUNK, size = skew + n_rows * F::bytes(n_cols);
    fetch_table<F>(table);
#pragma unroll 1
    for (uint32_t at = threadIdx.x * CHUNK; at < size; at += blockDim.x * CHUNK)
        fetch_chunk(copy + at, rows - skew + at);
    fetch_commit();
    fetch_wait<0>();
    __syncthreads();
#pragma unroll 1
    for (uint32_t g = threadIdx.x; g < n_rows * n_cols / GROUP; g += blockDim.x)
        to.store<F>(g, unpack<F>(copy + skew, g, table));
}

/* Sums each value over the warp. A lane gets that of values[lane * COUNT / WARP]. */
template <int COUNT>
DEVICE float sum_each(float (&values)[COUNT]) {
#pragma unroll
    for (int half = COUNT / 2; half; half /= 2) {
        int distance = half * (WARP / COUNT);
        bool is_upper = threadIdx.x & distance;
#pragma unroll
        for (int i = 0; i < COUNT / 2; i++) {
            if (i >= half) continue;
            float mine = values[i], theirs = values[i + half];
            values[i] = (is_upper ? theirs : mine) +
                        __shfl_xor_sync(ALL_LANES, is_upper ? mine : theirs, distance);
        }
    }
    return lanes_sum<WARP / COUNT>(values[0]);
}

/* The bound leaves registers for a block of the next kernel to start early. */
template <int N_TOKENS>
KERNEL(1024, 1)
void multiply(JOB(long_job) job) {
    constexpr int N_SUMS = N_TOKENS * MAX_ROWS;
    extern __shared__ uint4 memory[];
    __shared__ float warp_sums[MOST_WARPS][N_SUMS];
    const kern_matmul &op = job.op;
    uint32_t m = 0, n_cols = op.n_cols;
    while (blockIdx.x >= job.end_block[m]) m++;
    uint32_t first_row = (blockIdx.x - (m ? job.end_block[m - 1] : 0)) * job.block_rows;
    uint32_t n_rows = min(job.block_rows, op.w[m].n_rows - first_row);

    unpacked weights(memory, n_rows * n_cols);
    visit_format(op.w[m].type, [&](auto f) {
        using F = decltype(f);
        unpack_rows<F>(weights, (uint8_t *)memory + unpacked::size(n_rows * n_cols),
                       (const uint8_t *)op.w[m].data + (size_t)first_row * F::bytes(n_cols), n_rows,
                       n_cols);
    });
    __syncthreads();
    await_inputs();

    float sums[N_SUMS] = {};
    constexpr int IN_FLIGHT = N_TOKENS == 1 ? 2 : 1;
#pragma unroll 1
    for (uint32_t first = threadIdx.x * 8; first < n_cols; first += IN_FLIGHT * blockDim.x * 8) {
        float x[IN_FLIGHT][N_TOKENS][8];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT * N_TOKENS; i++) {
            uint32_t col = first + i / N_TOKENS * blockDim.x * 8, token = i % N_TOKENS;
            load_eight(x[i / N_TOKENS][token], op.x + token * n_cols + col,
                       col < n_cols && token < op.n_tokens);
        }
#pragma unroll
        for (int i = 0; i < IN_FLIGHT * MAX_ROWS; i++) {
            uint32_t col = first + i / MAX_ROWS * blockDim.x * 8, row = i % MAX_ROWS;
            if (col >= n_cols || row >= n_rows) continue;
            float w[8];
            weights.load(w, row * n_cols + col);
#pragma unroll
            for (int k = 0; k < 8 * N_TOKENS; k++)
                sums[k / 8 * MAX_ROWS + row] += w[k % 8] * x[i / MAX_ROWS][k / 8][k % 8];
        }
    }
    warp_sums[threadIdx.x / WARP][threadIdx.x % WARP * N_SUMS / WARP] = sum_each(sums);
    __syncthreads();

    uint32_t token = threadIdx.x / MAX_ROWS, row = threadIdx.x % MAX_ROWS;
    if (token >= op.n_tokens || row >= n_rows) return;
    float sum = 0;
#pragma unroll
    for (int warp = 0; warp < MOST_WARPS; warp++)
        sum += warp < blockDim.x / WARP ? warp_sums[warp][threadIdx.x] : 0;
    op.y[m][token * op.w[m].n_rows + first_row + row] = sum;
}

size_t shared_bytes(const kern_matmul &op, uint32_t block_rows) {
    size_t n_weights = block_rows * op.n_cols, most = 0;
    for (uint32_t m = 0; m < op.n_matrices; m++)
        most = max_u64(most, table_bytes_of(op.w[m].type) + quant_bytes(op.w[m].type, n_weights));
    return unpacked::size(n_weights) + round_up(most, CHUNK) + 2 * CHUNK;
}

/* As few as leave no multiprocessor a second block, as far as they fit; or 0. */
uint32_t count_block_rows(const kern_cuda *gpu, const kern_matmul &op) {
    constexpr size_t STATIC_BYTES = MOST_WARPS * MAX_TOKENS * MAX_ROWS * sizeof(float);
    uint64_t n_rows = 0;
    for (uint32_t m = 0; m < op.n_matrices; m++) n_rows += op.w[m].n_rows;
    uint64_t wanted = div_up(n_rows, gpu->n_multiprocessors);
    if (wanted > 2 * MAX_ROWS) return 0; /* gemv.cu then has a block for every multiprocessor */
    uint32_t count = min_u64(wanted, MAX_ROWS);
    while (count && STATIC_BYTES + shared_bytes(op, count) > gpu->block_shared_bytes) count--;
    return wanted > 2 * count ? 0 : count;
}

} // namespace

int gemv_long_load(kern_cuda *gpu, err *err) {
    return load_kernels(gpu, err, multiply<1>, multiply<MAX_TOKENS>);
}

bool gemv_long_suits(const kern_cuda *gpu, const kern_matmul *op) {
    if (op->n_tokens > MAX_TOKENS || op->n_cols < MIN_COLS || op->epilogue != KERN_STORE ||
        op->norm || op->n_heads)
        return false;
    for (uint32_t m = 0; m < op->n_matrices; m++)
        if (!is_quantized(op->w[m].type) || op->biases[m] || op->scales[m]) return false;
    return count_block_rows(gpu, *op) > 0;
}

int gemv_long(kern_cuda *gpu, const kern_matmul *op, err *err) {
    long_job job = {*op, count_block_rows(gpu, *op), {}};
    unsigned n_blocks = 0, n_runs = div_up(op->n_cols, 8 * WARP);
    for (uint32_t m = 0; m < op->n_matrices; m++)
        job.end_block[m] = n_blocks += div_up(op->w[m].n_rows, job.block_rows);
    unsigned n_warps = div_up(n_runs, div_up(n_runs, MOST_WARPS));
    return launch(gpu, op->n_tokens == 1 ? multiply<1> : multiply<MAX_TOKENS>,
                  {n_blocks, n_warps * WARP, shared_bytes(*op, job.block_rows)}, job, err);
}
