/* Hyper-connections. They come twice a layer and do little, so for a few tokens each operation is
 * one launch, and latency limits it. A batch reads with three. */
#include "kernels/cuda/gemv.cuh"
#include "kernels/cuda/norm.cuh"

namespace {

constexpr int QUAD = 4, MAX_ROWS = MAX_THREADS / QUAD;
static_assert(MAX_TOKENS <= QUAD);

struct read_job {
    kern_hyper_read op;
    uint32_t block_cols; /* a block has the rows of `up` that gate so many columns of each stream */
    uint32_t slot_bytes; /* in shared memory, for those of one stream */
};

__host__ __device__ size_t x_bytes(const kern_matmul &up) {
    return up.n_tokens * up.n_cols * sizeof(float); /* rounded, it takes less */
}

/* A quad has a row, and lane t of it the result for token t. Spare quads repeat a row. */
struct quad_row {
    uint32_t first_col, n_cols, stream, col;

    DEVICE quad_row(const read_job &job) : first_col(blockIdx.x * job.block_cols) {
        n_cols = min(job.block_cols, job.op.n_cols - first_col);
        stream = min(threadIdx.x / QUAD / n_cols, job.op.n_streams - 1);
        col = threadIdx.x / QUAD % n_cols;
    }
};

/* Starts to fetch the block's rows. Returns where this quad's will be. */
template <class F>
DEVICE const uint8_t *fetch_rows(const read_job &job, const quad_row &mine, uint8_t *slots) {
    uint32_t row_bytes = F::bytes(job.op.up.n_cols);
    auto start = [&](size_t stream) {
        return (stream * job.op.n_cols + mine.first_col) * row_bytes;
    };
#pragma unroll 1
    for (uint32_t s = 0; s < job.op.n_streams; s++) {
        uint32_t skew = start(s) % CHUNK;
        const uint8_t *from = (const uint8_t *)job.op.up.w[0].data + start(s) - skew;
#pragma unroll 1
        for (uint32_t at = threadIdx.x * CHUNK; at < skew + mine.n_cols * row_bytes;
             at += blockDim.x * CHUNK)
            fetch_chunk(slots + s * job.slot_bytes + at, from + at);
    }
    fetch_commit();
    return slots + mine.stream * job.slot_bytes + start(mine.stream) % CHUNK + mine.col * row_bytes;
}

/* By the whole block. */
template <class X>
DEVICE void load_silu(const kern_hyper_read &op, X &x) {
    uint32_t n_runs = ceil_div(op.up.n_cols, 8 * WARP);
#pragma unroll 1
    for (uint32_t i = threadIdx.x / WARP; i < op.up.n_tokens * n_runs; i += blockDim.x / WARP) {
        uint32_t token = i / n_runs, col = (i % n_runs * WARP + threadIdx.x % WARP) * 8;
        float low[8], share = 1.0f / op.n_streams;
        load_eight(low, op.up.x + token * op.up.n_cols + col, col < op.up.n_cols);
#pragma unroll
        for (float &value : low) value *= share * sigmoid(share * value);
        x.store(token, col, low);
    }
    fetch_wait<0>();
    __syncthreads();
}

/* Returns this lane's gate, and its normed value. */
template <class F>
DEVICE float2 multiply_row(const read_job &job, const quad_row &mine, uint8_t *shared) {
    const kern_matmul &up = job.op.up;
    uint8_t *x_memory = shared + F::table_bytes;
    fetch_table<F>(shared);
    const uint8_t *row = fetch_rows<F>(job, mine, x_memory + x_bytes(up));
    await_inputs();

    uint32_t lane = threadIdx.x % QUAD, my_token = min(lane, up.n_tokens - 1);
    size_t stream = my_token * job.op.n_streams + mine.stream;
    float normed = job.op.normed[stream * job.op.n_cols + mine.first_col + mine.col];
    float sums[MAX_TOKENS] = {}, gate = 0;
    if constexpr (F::block_weights > 1) {
        rounded_x x(up.n_cols, x_memory);
        load_silu(job.op, x);
#pragma unroll 1
        for (uint32_t g = lane; g < x.n_groups; g += QUAD) {
            int_group w = unpack<F>(row, g, shared);
#pragma unroll
            for (int t = 0; t < MAX_TOKENS && t < up.n_tokens; t++)
                sums[t] += x.at(t, g).scale.x * dot<F>(w, x.at(t, g));
        }
    } else {
        constexpr int CHUNK_WEIGHTS = CHUNK / F::block_bytes;
        float_x x = {(float *)x_memory, up.n_cols};
        load_silu(job.op, x);
#pragma unroll 2
        for (uint32_t at = lane; at < up.n_cols / CHUNK_WEIGHTS; at += QUAD)
#pragma unroll
            for (int t = 0; t < MAX_TOKENS && t < up.n_tokens; t++)
                sums[t] =
                    dot_chunk<F>(((const uint4 *)row)[at], x.at(t, at * CHUNK_WEIGHTS), sums[t]);
    }
#pragma unroll
    for (int t = 0; t < MAX_TOKENS; t++) {
        float sum = lanes_sum<QUAD>(sums[t]);
        if (t == lane) gate = sum;
    }
    return {F::has_matrix_scale && up.scales[0] ? gate * *up.scales[0] : gate, normed};
}

/* The bound leaves registers for a block of a product. */
KERNEL(MAX_THREADS, 2)
void read_few(JOB(read_job) job) {
    extern __shared__ uint4 memory[];
    __shared__ float terms[MAX_ROWS][QUAD]; /* [stream][column][token] */
    const kern_hyper_read &op = job.op;
    quad_row mine(job);
    float2 found = {};
    switch (op.up.w[0].type) {
#define CASE(TYPE, F)                                                                              \
    case TYPE: found = multiply_row<F>(job, mine, (uint8_t *)memory); break;
        INT_FORMATS(CASE)
        FLOAT_FORMATS(CASE)
#undef CASE
    default: __builtin_unreachable();
    }
    uint32_t col = threadIdx.x / QUAD, token = threadIdx.x % QUAD;
    terms[col][token] = found.y * sigmoid(found.x);
    __syncthreads();

    if (col >= mine.n_cols || token >= op.up.n_tokens) return;
    float sum = 0;
    for (uint32_t s = 0; s < op.n_streams; s++) sum += terms[s * mine.n_cols + col][token];
    size_t at = token * op.n_cols + mine.first_col + col;
    op.input[at] = sum / op.n_streams;
    op.update[at] = 0;
}

/* For a batch. The grid is [part of a row][token]. */
constexpr int BATCH_THREADS = 128;

KERNEL(BATCH_THREADS, 8)
void take_silu(JOB(kern_hyper_read) op) {
    uint32_t col = blockIdx.y * BATCH_THREADS + threadIdx.x;
    float *low = (float *)op.up.x + (size_t)blockIdx.x * op.up.n_cols + col;
    await_inputs();
    if (col < op.up.n_cols) *low = kern_hyper_silu(&op, *low);
}

/* Memory limits it, so a thread has four columns, and the loads of four streams in flight. */
KERNEL(BATCH_THREADS, 8)
void take_mean(JOB(kern_hyper_read) op) {
    constexpr int BATCH = 4;
    uint32_t col = (blockIdx.y * BATCH_THREADS + threadIdx.x) * 4;
    size_t token = blockIdx.x;
    await_inputs();
    if (col >= op.n_cols) return;

    float4 sum = {};
#pragma unroll 1
    for (uint32_t first = 0; first < op.n_streams; first += BATCH) {
        float4 normed[BATCH] = {}, gates[BATCH] = {};
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            if (first + i >= op.n_streams) continue;
            size_t at = (token * op.n_streams + first + i) * op.n_cols + col;
            normed[i] = *(const float4 *)(op.normed + at);
            gates[i] = *(const float4 *)(op.up.y[0] + at);
        }
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            sum.x += normed[i].x * sigmoid(gates[i].x), sum.y += normed[i].y * sigmoid(gates[i].y);
            sum.z += normed[i].z * sigmoid(gates[i].z), sum.w += normed[i].w * sigmoid(gates[i].w);
        }
    }
    float share = 1.0f / op.n_streams;
    size_t at = token * op.n_cols + col;
    *(float4 *)(op.input + at) = {share * sum.x, share * sum.y, share * sum.z, share * sum.w};
    *(float4 *)(op.update + at) = {};
}

int read_batch(kern_cuda *gpu, const kern_hyper_read &op, err *err) {
    auto by_column = [&](uint32_t n_cols) {
        return launch_shape{dim3(op.up.n_tokens, ceil_div(n_cols, BATCH_THREADS)), BATCH_THREADS,
                            0};
    };
    if (launch(gpu, take_silu, by_column(op.up.n_cols), op, err) < 0 ||
        kern_cuda_matmul(gpu, &op.up, err) < 0)
        return -1;
    return launch(gpu, take_mean, by_column(op.n_cols / 4), op, err);
}

/* A block for each stream of each token. */
KERNEL(NORM_THREADS, 2)
void write_streams(JOB(kern_hyper_write) op) {
    const float *gain = op.next.gain ? prefetch_gain(op.next) : nullptr;
    const float *update = op.update + (size_t)(blockIdx.x / op.n_streams) * op.n_cols;
    float *stream = op.streams + (size_t)blockIdx.x * op.n_cols;
    await_inputs();

    auto add_update = [&](float(&x)[8], uint32_t col) {
        float more[8];
        load_eight(more, update + col);
        float weight = kern_hyper_weight(&op, blockIdx.x);
#pragma unroll
        for (int i = 0; i < 8; i++) x[i] = fmaf(more[i], weight, x[i]);
        ((float4 *)(stream + col))[0] = {x[0], x[1], x[2], x[3]};
        ((float4 *)(stream + col))[1] = {x[4], x[5], x[6], x[7]};
    };
    if (gain) return normalize_row(op.next, gain, add_update);
    for (uint32_t col = threadIdx.x * 8; col < op.n_cols; col += blockDim.x * 8) {
        float x[8];
        load_eight(x, stream + col);
        add_update(x, col);
    }
}

} // namespace

int hyper_load(kern_cuda *gpu, err *err) {
    return load_kernels(gpu, err, read_few, take_silu, take_mean, write_streams);
}

int kern_cuda_hyper_read(kern_cuda *gpu, const kern_hyper_read *op, err *err) {
    constexpr size_t MAX_SHARED_BYTES = MIN_SHARED_BYTES - MAX_THREADS * sizeof(float);
    const kern_matmul &up = op->up;
    if (up.n_tokens == 0) return 0;
    if (up.n_tokens > MAX_TOKENS || op->n_streams > MAX_ROWS) return read_batch(gpu, *op, err);

    uint32_t block_cols =
        min_u64(div_up(op->n_cols, gpu->n_multiprocessors), MAX_ROWS / op->n_streams);
    size_t slot_bytes =
        round_up(block_cols * quant_bytes(up.w[0].type, up.n_cols), CHUNK) + 2 * CHUNK;
    size_t size = table_bytes_of(up.w[0].type) + x_bytes(up) + op->n_streams * slot_bytes;
    if (size > MAX_SHARED_BYTES) return read_batch(gpu, *op, err);
    launch_shape shape = {ceil_div(op->n_cols, block_cols),
                          (unsigned)round_up(block_cols * op->n_streams * QUAD, WARP), size};
    read_job job = {*op, block_cols, (uint32_t)slot_bytes};
    return launch(gpu, read_few, shape, job, err);
}

int kern_cuda_hyper_write(kern_cuda *gpu, const kern_hyper_write *op, err *err) {
    if (op->n_tokens == 0) return 0;
    launch_shape shape = {op->n_tokens * op->n_streams, norm_threads(op->n_cols), 0};
    return launch(gpu, write_streams, shape, *op, err);
}
