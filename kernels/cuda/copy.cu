/* Kernels that only move bytes. */
#include "kernels/cuda/device.cuh"
#include "kernels/cuda/launch.cuh"

namespace {

constexpr int N_THREADS = 256;

struct copy_job {
    void *to;
    const void *from;
    size_t size;
};

/* A thread for each unit, since only many requests at once hide the link's latency. */
template <class Unit>
__global__ void copy(copy_job job) {
    size_t i = (size_t)blockIdx.x * N_THREADS + threadIdx.x;
    await_inputs();
    if (i < job.size / sizeof(Unit)) ((Unit *)job.to)[i] = ((const Unit *)job.from)[i];
}

struct move_job {
    kern_kv_move op;
    uint32_t row_chunks, n_planes; /* in a page */
    uint32_t plane_chunks;
    size_t first_chunk, page_chunks; /* where the planes start in a page, and its size */
    bool has_scales;
};

/* A thread has the same chunk of every slot, so the moves keep their order without a barrier. In
 * Q8_0, the thread with a block's first chunk has its scale too. */
__global__ void move_slots(move_job job) {
    constexpr int BLOCK_CHUNKS = KERN_KV_BLOCK / CHUNK;
    uint32_t i = blockIdx.x * N_THREADS + threadIdx.x;
    uint32_t index = i / job.row_chunks, col = i % job.row_chunks;
    await_inputs();
    if (index >= job.n_planes) return;
    auto plane = [&](size_t cell) {
        return (uint4 *)job.op.kv.data + cell / KERN_PAGE_SLOTS * job.page_chunks +
               job.first_chunk + (size_t)index * job.plane_chunks;
    };
    auto chunk = [&](uint32_t cell) { return cell % KERN_PAGE_SLOTS * job.row_chunks + col; };
    auto scale = [&](uint32_t cell) {
        return (half *)(plane(cell) + KERN_PAGE_SLOTS * job.row_chunks) +
               chunk(cell) / BLOCK_CHUNKS;
    };
    bool has_scale = job.has_scales && col % BLOCK_CHUNKS == 0;
    for (uint32_t move = 0; move < job.op.n_moves; move++) {
        uint32_t from = job.op.cells[2 * move], to = job.op.cells[2 * move + 1];
        plane(to)[chunk(to)] = plane(from)[chunk(from)];
        if (has_scale) *scale(to) = *scale(from);
    }
}

int launch_moves(kern_cuda *gpu, const move_job &job, err *err) {
    unsigned n_blocks = ceil_div(job.n_planes * job.row_chunks, N_THREADS);
    return launch(gpu, move_slots, {n_blocks, N_THREADS, 0}, job, err);
}

/* The same moves in other planes of the page, which start `at` bytes into it. */
int move_halves(kern_cuda *gpu, move_job job, size_t at, uint32_t n_planes, uint32_t row_size,
                err *err) {
    job.row_chunks = row_size * sizeof(half) / CHUNK;
    job.n_planes = n_planes;
    job.plane_chunks = KERN_PAGE_SLOTS * job.row_chunks;
    job.first_chunk = at / CHUNK;
    job.has_scales = false;
    return launch_moves(gpu, job, err);
}

} // namespace

int copy_load(kern_cuda *gpu, err *err) {
    return load_kernels(gpu, err, copy<uint32_t>, copy<uint4>, move_slots);
}

int kern_cuda_copy(kern_cuda *gpu, void *to, const void *from, size_t size, err *err) {
    if (size == 0) return 0;
    bool wide = ((uintptr_t)to | (uintptr_t)from | size) % sizeof(uint4) == 0;
    unsigned n_blocks = div_up(size, N_THREADS * (wide ? sizeof(uint4) : sizeof(uint32_t)));
    int status = launch(gpu, wide ? copy<uint4> : copy<uint32_t>, {n_blocks, N_THREADS, 0},
                        copy_job{to, from, size}, err);
    gpu->follows_operation = false; /* it may have written what operations read ahead in */
    return status;
}

int kern_cuda_kv_move(kern_cuda *gpu, const kern_kv_move *op, err *err) {
    if (op->n_moves == 0) return 0;
    uint32_t chunk_values = op->kv.type == QUANT_Q8_0 ? CHUNK : CHUNK / sizeof(half);
    move_job job = {*op,
                    kern_kv_row_size(&op->kv) / chunk_values,
                    op->kv.n_layers * kern_kv_n_sides(&op->kv) * op->kv.n_kv_heads,
                    (uint32_t)kern_kv_plane_bytes(&op->kv) / CHUNK,
                    0,
                    kern_kv_page_bytes(&op->kv) / CHUNK,
                    op->kv.type == QUANT_Q8_0};
    if (launch_moves(gpu, job, err) < 0) return -1;
    gpu->written_states = op->kv.data;
    if (op->kv.has_index && move_halves(gpu, job, kern_kv_index_at(&op->kv, 0), op->kv.n_layers,
                                        KERN_INDEX_SIZE, err) < 0)
        return -1;
    return op->kv.n_extra ? move_halves(gpu, job, kern_kv_extra_at(&op->kv), 1, op->kv.n_extra, err)
                          : 0;
}
