/* Matrices times a few tokens, in one launch. Memory bandwidth limits it.
 *
 * Each multiprocessor runs one block, on one of the matrices. gemv.cuh has what a block does.
 *
 * Where a kernel cannot start before the last has ended, products that follow each other share a
 * launch, such as a layer's last three and the next one's first. A warp that is done with one
 * starts to fetch for the next, so memory stays busy while the blocks wait for each other. They can
 * wait like that since each has a multiprocessor to itself, which only MPS could deny it. */
#include "kernels/cuda/gemv.cuh"
#include "kernels/cuda/polling.cuh"

#include <algorithm>

namespace {

constexpr int MIN_WARPS = 6, MAX_PRODUCTS = 4;

struct product {
    kern_matmul op;
    uint32_t first_block[KERN_MAX_MATRICES + 1]; /* of each matrix */
    uint32_t n_blocks;
    /* In a stack, blockIdx.y is the head, and `op` has the first head's matrix. */
    uint32_t n_heads, x_stride, head_bytes;
    bool needs_idle_block; /* its first fetches may land on the previous one's x */
};

struct gemv_job {
    uint32_t n_products;
    product products[MAX_PRODUCTS];
};

template <int N_TOKENS, class Await>
DEVICE void multiply_product(const product &p, void *shared, Await await_x) {
    const kern_matmul &op = p.op;
    if (op.norm && blockIdx.x == 0 && threadIdx.x / WARP == 1)
        prefetch(op.norm, op.n_cols * sizeof(float));
    uint32_t m = 0;
    while (blockIdx.x >= p.first_block[m + 1]) m++;
    block_part part =
        product_part<N_TOKENS>(op, m, blockIdx.x - p.first_block[m],
                               p.first_block[m + 1] - p.first_block[m], p.n_heads * op.w[m].n_rows);
    part.in.x += blockIdx.y * p.x_stride;
    part.in.stride = p.n_heads * p.x_stride;
    part.pairs.data += (size_t)blockIdx.y * p.head_bytes;
    part.y += blockIdx.y * op.w[m].n_rows;
    multiply_part<N_TOKENS>(op.w[m].type, part, shared, await_x);
}

#if __CUDA_ARCH__ >= 900

/* For one token, the bound leaves registers for a block of attention to start early. */
template <int N_TOKENS>
KERNEL(N_TOKENS == 1 ? MAX_THREADS * 3 / 2 : MAX_THREADS, 1)
void multiply(JOB(gemv_job) job) {
    extern __shared__ uint4 memory[];
    multiply_product<N_TOKENS>(job.products[0], memory, [] { await_inputs(); });
}

#else

[[maybe_unused]] __device__ uint32_t barrier_word;

template <int N_TOKENS>
KERNEL(MAX_THREADS, 1)
void multiply(JOB(gemv_job) job) {
    extern __shared__ uint4 memory[];
#pragma unroll 1
    for (uint32_t i = 0; i < job.n_products; i++) {
        const product &p = job.products[i];
        grid_barrier barrier = {&barrier_word, 0};
        if (p.needs_idle_block) __syncthreads();
        if (i > 0) barrier.arrive();
        auto await_x = [&] {
            if (i > 0) barrier.await();
        };
        if (blockIdx.x < p.n_blocks)
            multiply_product<N_TOKENS>(p, memory, await_x);
        else
            await_x();
    }
}

#endif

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
 * that would end last. */
void assign_blocks(uint32_t n_multiprocessors, product *p) {
    constexpr int MIN_BLOCK_ROWS = 8;
    const kern_matmul &op = p->op;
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

    for (uint32_t m = 0; m < n_outputs; m++)
        p->first_block[m + 1] = p->n_blocks +=
            max_u64(min_u64(shares[m], op.w[m].n_rows / MIN_BLOCK_ROWS), 1);
}

/* Returns whether the held launch has taken the product. */
bool join_launch(kern_cuda *gpu, void (*kernel)(gemv_job), launch_shape shape, product &p) {
    gemv_job job;
    launch_shape held;
    if (gpu->can_overlap || !is_held(gpu, kernel, &held, &job) || job.n_products == MAX_PRODUCTS ||
        held.n_threads != shape.n_threads || held.grid.y > 1 || shape.grid.y > 1)
        return false;
    product *last = &job.products[job.n_products++ - 1];
    for (uint32_t m = 0; m < p.op.n_matrices; m++)
        p.needs_idle_block |= table_bytes_of(p.op.w[m].type) > 0;
    for (uint32_t m = 0; m < last->op.n_matrices; m++)
        p.needs_idle_block |= !is_quantized(last->op.w[m].type);
    memcpy(last + 1, &p, sizeof p);
    shape.grid.x = std::max(shape.grid.x, held.grid.x);
    shape.shared_bytes = std::max(shape.shared_bytes, held.shared_bytes);
    relaunch(gpu, kernel, shape, job);
    return true;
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
    gemv_job job;
    memset(&job, 0, sizeof job); /* graphs compare its padding too */
    product &p = job.products[0];
    job.n_products = 1;
    p.op = *op, p.n_heads = 1, p.x_stride = op->n_cols;
    if (op->n_heads) {
        p.op.w[0].n_rows /= op->n_heads;
        p.n_heads = op->n_heads, p.x_stride = op->x_stride;
        p.head_bytes = matrix_bytes(p.op, 0);
    }
    assign_blocks(gpu->n_multiprocessors / p.n_heads, &p);
    unsigned n_warps = MAX_WARPS;
    while (shared_bytes(*op, n_warps) > gpu->block_shared_bytes) n_warps--;
    launch_shape shape = lone_blocks(gpu, p.n_blocks, n_warps, shared_bytes(*op, n_warps));
    shape.grid.y = p.n_heads;
    auto kernel = op->n_tokens == 1 ? multiply<1> : multiply<MAX_TOKENS>;
    return join_launch(gpu, kernel, shape, p) ? 0 : launch(gpu, kernel, shape, job, err);
}
