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
    uint32_t row_chunks, n_heads; /* in a page: of keys and of values, in all layers */
};

/* A thread has the same chunk of every slot, so the moves keep their order without a barrier. */
__global__ void move_slots(move_job job) {
    uint32_t i = blockIdx.x * N_THREADS + threadIdx.x, head = i / job.row_chunks;
    await_inputs();
    if (head >= job.n_heads) return;
    auto chunk = [&](size_t cell) {
        size_t row = (cell / KERN_PAGE_SLOTS * job.n_heads + head) * KERN_PAGE_SLOTS +
                     cell % KERN_PAGE_SLOTS;
        return (uint4 *)job.op.kv.data + row * job.row_chunks + i % job.row_chunks;
    };
    for (uint32_t move = 0; move < job.op.n_moves; move++)
        *chunk(job.op.cells[2 * move + 1]) = *chunk(job.op.cells[2 * move]);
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
    move_job job = {*op, kern_kv_row_halves(&op->kv) / 8, op->kv.n_layers * 2 * op->kv.n_kv_heads};
    unsigned n_blocks = ceil_div(job.n_heads * job.row_chunks, N_THREADS);
    return launch(gpu, move_slots, {n_blocks, N_THREADS, 0}, job, err);
}
