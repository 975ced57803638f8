/* A stack with a matrix for each head, times a batch of tokens. To gemm.cu's kernels that is a
 * mixture in which each token has chosen every expert, so all there is to do is to list the tiles.
 */
#include "kernels/cuda/gemm.cuh"

namespace {

constexpr int N_THREADS = 128;

struct list_job {
    choice_groups groups;
    const uint8_t *matrices;
    uint32_t head_bytes, n_tokens, tile_size;
};

/* The grid is [tile of tokens][head]. */
KERNEL(N_THREADS, 8)
void list(JOB(list_job) job) {
    uint32_t head = blockIdx.x, first_token = blockIdx.y * job.tile_size;
    expert_tile tile = {{job.matrices + (size_t)head * job.head_bytes},
                        head,
                        head * job.n_tokens + first_token,
                        min(job.n_tokens - first_token, job.tile_size)};
    await_inputs();
    if (threadIdx.x == 0) job.groups.tiles[head * gridDim.y + blockIdx.y] = tile;
    for (uint32_t i = threadIdx.x; i < tile.n_choices; i += N_THREADS)
        job.groups.order[tile.first + i] = (first_token + i) * gridDim.x + head;
}

/* Offsets in scratch memory, which starts with the packed x. */
struct stack_scratch {
    size_t order_at, tiles_at, size;

    stack_scratch(uint32_t n_tokens, uint32_t n_heads, uint32_t n_cols) {
        order_at = packed_x::size(n_tokens * n_heads, n_cols);
        tiles_at = order_at + round_up(sizeof(uint32_t) * n_tokens * n_heads, KERN_ALIGN);
        size = tiles_at + sizeof(expert_tile) * div_up(n_tokens, MIN_TILE) * n_heads;
    }
};

} // namespace

int gemm_stack_load(kern_cuda *gpu, err *err) {
    return load_kernels(gpu, err, list);
}

size_t gemm_stack_scratch_bytes(const kern_limits *limits) {
    if (limits->n_stack_cols == 0) return 0;
    return stack_scratch(limits->n_tokens, limits->n_heads, limits->n_stack_cols).size;
}

int gemm_stack(kern_cuda *gpu, const kern_matmul *op, err *err) {
    const kern_matrix &w = op->w[0];
    int tile_size = gemm_tile_size(gpu, w.type, op->n_tokens, err);
    if (tile_size < 0) return -1;
    uint32_t n_rows = w.n_rows / op->n_heads, n_inputs = op->n_tokens * op->n_heads;
    dim3 grid(op->n_heads, ceil_div(op->n_tokens, tile_size));
    stack_scratch layout(op->n_tokens, op->n_heads, op->n_cols);
    uint8_t *scratch = (uint8_t *)op->scratch;
    choice_groups groups = {(expert_tile *)(scratch + layout.tiles_at),
                            (uint32_t *)(scratch + layout.order_at), grid.x * grid.y, KERN_GATE, 1};

    list_job listing = {groups, (const uint8_t *)w.data,
                        (uint32_t)(n_rows * quant_bytes(w.type, op->n_cols)), op->n_tokens,
                        (uint32_t)tile_size};
    packed_x x(scratch, n_inputs, op->n_cols);
    input in = {op->x, nullptr, 0, op->n_cols, op->x_stride};
    if (launch(gpu, list, {grid, N_THREADS, 0}, listing, err) < 0 ||
        gemm_prepare(gpu, gemm_path_of(gpu, w.type), in, n_inputs, nullptr, x, err) < 0)
        return -1;
    gemm_job job = {x,     (uint32_t)tile_size, op->n_cols, outcome::store, op->gating, {}, 0, 0,
                    groups};
    job.w[0].y = op->y[0];
    job.w[0].n_rows = job.w[0].y_stride = n_rows;
    return gemm_groups(gpu, w.type, job, err);
}
