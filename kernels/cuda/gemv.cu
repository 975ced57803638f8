/* Matrices times a few tokens, in one launch. Memory bandwidth limits it.
 *
 * Each multiprocessor runs one block, on one of the matrices. gemv.cuh has what a block does. */
#include "kernels/cuda/gemv.cuh"

namespace {

constexpr int MIN_WARPS = 6;

struct gemv_job {
    kern_matmul op;
    uint32_t first_block[KERN_MAX_MATRICES + 1]; /* of each matrix */
    /* In a stack, blockIdx.y is the head, and `op` has the first head's matrix. */
    uint32_t n_heads, x_stride, head_bytes;
};

DEVICE block_part my_part(const gemv_job &job, uint32_t m) {
    const kern_matmul &op = job.op;
    block_part part = product_part(op, m, blockIdx.x - job.first_block[m],
                                   job.first_block[m + 1] - job.first_block[m]);
    part.in.x += blockIdx.y * job.x_stride;
    part.in.stride = job.n_heads * job.x_stride;
    part.pairs.data += (size_t)blockIdx.y * job.head_bytes;
    part.y = op.y[m] + (size_t)(lane_token() * job.n_heads + blockIdx.y) * op.w[m].n_rows;
    return part;
}

/* For one token, the bound leaves registers for a block of attention to start early. */
template <int N_TOKENS>
KERNEL(N_TOKENS == 1 ? MAX_THREADS * 3 / 2 : MAX_THREADS, 1)
void multiply(JOB(gemv_job) job) {
    extern __shared__ uint4 memory[];
    const kern_matmul &op = job.op;
    if (op.norm && blockIdx.x == 0 && threadIdx.x < WARP)
        prefetch(op.norm, op.n_cols * sizeof(float));

    uint32_t m = 0;
    while (blockIdx.x >= job.first_block[m + 1]) m++;
    multiply_part<N_TOKENS>(op.w[m].type, my_part(job, m), memory);
}

size_t shared_bytes(const kern_matmul &op, unsigned n_warps) {
    size_t most = 0;
    for (uint32_t m = 0; m < op.n_matrices; m++)
        most = max_u64(most, block_bytes(op.w[m].type, op.n_tokens, op.n_cols, n_warps));
    return most;
}

uint64_t matrix_bytes(const kern_matmul &op, uint32_t m) {
    return quant_bytes(op.w[m].type, op.n_cols) * op.w[m].n_rows;
}

/* In bytes. A last round for only some of the warps counts for half of what it leaves idle, since
 * latency then limits it. */
float block_cost(const kern_matmul &op, uint32_t m, uint64_t n_blocks) {
    float n_rounds = op.w[m].n_rows / (2.0f * MAX_WARPS * n_blocks);
    return (n_rounds + ceilf(n_rounds)) * quant_bytes(op.w[m].type, op.n_cols);
}

/* Shares out most multiprocessors by the matrices' bytes, and the others one by one to the matrix
 * that would end last. Returns the number of blocks. */
unsigned assign_blocks(uint32_t n_multiprocessors, gemv_job *job) {
    constexpr int MIN_BLOCK_ROWS = 8;
    const kern_matmul &op = job->op;
    uint32_t n_outputs = op.epilogue == KERN_STORE ? op.n_matrices : 1;
    uint64_t shares[KERN_MAX_MATRICES] = {}, total_bytes = 0;
    float costs[KERN_MAX_MATRICES] = {};
    for (uint32_t m = 0; m < n_outputs; m++) total_bytes += matrix_bytes(op, m);

    uint64_t n_free = sub_or_zero(n_multiprocessors, n_outputs), n_given = 0;
    if (n_outputs > 1) n_free -= n_free / 8;
    for (uint32_t m = 0; m < n_outputs; m++) {
        n_given += shares[m] = 1 + n_free * matrix_bytes(op, m) / max_u64(total_bytes, 1);
        costs[m] = block_cost(op, m, shares[m]);
    }
    auto can_grow = [&](uint32_t m) { return shares[m] < op.w[m].n_rows / MIN_BLOCK_ROWS; };
    for (; n_given < n_multiprocessors; n_given++) {
        uint32_t last = 0;
        for (uint32_t m = 1; m < n_outputs; m++)
            if (can_grow(m) && costs[m] > costs[last]) last = m;
        costs[last] = block_cost(op, last, ++shares[last]);
    }

    uint32_t n_blocks = 0;
    for (uint32_t m = 0; m < n_outputs; m++)
        job->first_block[m + 1] = n_blocks +=
            max_u64(min_u64(shares[m], op.w[m].n_rows / MIN_BLOCK_ROWS), 1);
    return n_blocks;
}

} // namespace

int gemv_load(kern_cuda *gpu, err *err) {
    return load_kernels(gpu, err, multiply<1>, multiply<MAX_TOKENS>);
}

/* The types that have most of the bytes decide, so a small matrix of floats comes along. */
bool gemv_suits(const kern_cuda *gpu, const kern_matmul *op) {
    uint64_t bytes[2] = {}; /* of the matrices that it does not suit, and of the others */
    for (uint32_t m = 0; m < op->n_matrices; m++)
        bytes[op->n_tokens <= most_tokens(op->w[m].type)] += matrix_bytes(*op, m);
    if (op->n_tokens > MAX_TOKENS || bytes[0] > bytes[1]) return false;
    if (op->epilogue == KERN_SWIGLU && op->w[0].type != op->w[1].type) return false;
    return shared_bytes(*op, MIN_WARPS) <= gpu->block_shared_bytes;
}

int gemv(kern_cuda *gpu, const kern_matmul *op, err *err) {
    gemv_job job = {*op, {}, 1, op->n_cols, 0};
    if (op->n_heads) {
        job.op.w[0].n_rows /= op->n_heads;
        job.n_heads = op->n_heads, job.x_stride = op->x_stride;
        job.head_bytes = matrix_bytes(job.op, 0);
    }
    unsigned n_blocks = assign_blocks(gpu->n_multiprocessors / job.n_heads, &job),
             n_warps = MAX_WARPS;
    while (shared_bytes(*op, n_warps) > gpu->block_shared_bytes) n_warps--;
    launch_shape shape = lone_blocks(gpu, n_blocks, n_warps, shared_bytes(*op, n_warps));
    shape.grid.y = job.n_heads;
    return launch(gpu, op->n_tokens == 1 ? multiply<1> : multiply<MAX_TOKENS>, shape, job, err);
}
