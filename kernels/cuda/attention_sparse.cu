/* Attention to a list of cells for each token. No two tokens have the same keys, so a block takes
 * one token's query heads of one KV head, up to 16 of them. It gathers 64 cells at a time, and
 * treats them as attention.cu treats a page. */
#include "kernels/cuda/attention.cuh"

namespace {

/* The next 64 cells of a list, of which `count` exist. The rows of the others become zeros. */
struct cell_run {
    const uint32_t *cells;
    uint32_t count;
};

template <int D, bool Q8>
DEVICE void gather(half (&to)[PAGE][D + PAD], const attention_job &job, size_t side_halves,
                   cell_run run) {
    constexpr int CHUNK_VALUES = Q8 ? CHUNK : CHUNK / sizeof(half), ROW_CHUNKS = D / CHUNK_VALUES;
    uint32_t first = threadIdx.x / ROW_CHUNKS, col = threadIdx.x % ROW_CHUNKS * CHUNK_VALUES;
    constexpr int STRIDE = N_THREADS / ROW_CHUNKS, COUNT = PAGE / STRIDE;
    uint32_t cells[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; i++) cells[i] = run.cells[min(first + i * STRIDE, run.count - 1)];
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        uint32_t row = first + i * STRIDE;
        bool exists = row < run.count && col < job.row_size;
        const half *plane = job.keys(cells[i] / PAGE, blockIdx.y) + side_halves;
        uint32_t at = cells[i] % PAGE * job.row_size + (exists ? col : 0);
        if constexpr (Q8) {
            uint4 q = exists ? ((const uint4 *)plane)[at / CHUNK] : uint4{};
            half scale =
                exists ? plane[PAGE / 2 * job.row_size + at / KERN_KV_BLOCK] : __ushort_as_half(0);
            expand_chunk(&to[row][col], q, scale);
        } else {
            fetch_chunk(&to[row][col], plane + at, exists ? CHUNK : 0);
        }
    }
}

/* The grid is [split][KV head][token][tile of the token's heads]. */
template <int D, bool Q8>
KERNEL(N_THREADS, 1)
void attend_cells(JOB(attention_job) job) {
    extern __shared__ uint4 memory[];
    auto &shared = *(shared_tiles<D, WARP_ROWS> *)memory;
    uint32_t n_tiles = ceil_div(job.group, WARP_ROWS), token = blockIdx.x / n_tiles;
    query_tile t(job, token, blockIdx.x % n_tiles * WARP_ROWS);
    await_inputs();

    const uint32_t *list = job.op.cells + (size_t)token * job.op.cells_stride;
    uint32_t begin = blockIdx.z * job.split_pages * PAGE;
    uint32_t end = min(begin + job.split_pages * PAGE, list[0]);
    auto fetch = [&](half(&to)[PAGE][D + PAD], size_t side_halves, uint32_t first) {
        if (first < end) gather<D, Q8>(to, job, side_halves, {list + 1 + first, end - first});
        fetch_commit();
    };
    fetch(shared.keys, 0, begin);
    fetch(shared.values, job.layer_halves / 2, begin);
    load_queries(job, t, shared);

    warp_rows<D, WARP_ROWS> rows;
    for (uint32_t first = begin; first < end; first += PAGE) {
        fetch_wait<1>();
        __syncthreads();
        rows.score(shared);
        __syncthreads();
        fetch(shared.keys, 0, first + PAGE);
#pragma unroll
        for (int r = 0; r < 2; r++)
            rows.weigh(r, shared.notes(rows.row(r)).factor, slots_below(end - first));
        fetch_wait<1>();
        __syncthreads();
        rows.add_values(shared);
        __syncthreads();
        fetch(shared.values, job.layer_halves / 2, first + PAGE);
    }
    rows.conclude(job, t, shared);
}

struct sparse_variant {
    uint32_t head_size; /* at most */
    void (*f16)(attention_job), (*q8)(attention_job);
    size_t shared_bytes;
};

template <int D>
constexpr sparse_variant variant_of() {
    return {D, attend_cells<D, false>, attend_cells<D, true>, sizeof(shared_tiles<D, WARP_ROWS>)};
}

const sparse_variant variants[] = {variant_of<128>(), variant_of<KERN_MAX_PLAIN_SIZE>()};

} // namespace

int attention_sparse_load(kern_cuda *gpu, err *err) {
    for (const sparse_variant &v : variants)
        if (load_kernels(gpu, err, v.f16, v.q8) < 0) return -1;
    return 0;
}

dim3 plan_cell_blocks(const kern_cuda *gpu, attention_job *job, uint32_t tile_rows) {
    const kern_attention &op = job->op;
    uint32_t n_tiles = op.n_tokens * ceil_div(job->group, tile_rows);
    uint32_t n_pages = ceil_div(op.cells_stride - 1, PAGE);
    uint64_t n_blocks = min_u64(2 * gpu->n_multiprocessors, MAX_SPLIT_BLOCKS);
    uint64_t wanted = min_u64(n_blocks / (n_tiles * op.kv.n_kv_heads), MAX_SPLITS);
    job->split_pages = div_up(n_pages, max_u64(wanted, 1));
    job->n_splits = div_up(n_pages, job->split_pages);
    return {n_tiles, op.kv.n_kv_heads, job->n_splits};
}

int attention_sparse(kern_cuda *gpu, attention_job *job, err *err) {
    const kern_attention &op = job->op;
    const sparse_variant &v = variants[op.kv.head_size > variants[0].head_size];
    dim3 grid = plan_cell_blocks(gpu, job, WARP_ROWS);
    return launch(gpu, op.kv.type == QUANT_Q8_0 ? v.q8 : v.f16, {grid, N_THREADS, v.shared_bytes},
                  *job, err);
}
