/* fetch.h's operation, in one launch. Latency limits it, and the link if there are moves.
 *
 * One warp of the first block decides. The other blocks wait for its plan, and then each copies its
 * part of every move. There are so few that all of them run at once. */
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/polling.cuh"

namespace {

constexpr int N_THREADS = 256, N_MOVERS = 32;
constexpr int BATCH = 4; /* loads in flight: 512 KiB in all, five times what hides the latency */

constexpr int MOVES_BITS = 16;

#define LANES DEVICE
constexpr int N_LANES = WARP;

DEVICE uint32_t lane_index() {
    return threadIdx.x;
}

DEVICE void lanes_meet() {
    __syncwarp();
}

DEVICE uint32_t lanes_least(uint32_t value) {
    return __reduce_min_sync(ALL_LANES, value);
}

DEVICE uint32_t lanes_total(uint32_t value) {
    return __reduce_add_sync(ALL_LANES, value);
}

DEVICE uint32_t count_up(uint32_t *word) {
    return atomicAdd(word, 1);
}

DEVICE void post_alone(uint32_t *word, uint32_t value) {
    *(volatile uint32_t *)word = value;
}

DEVICE void post(uint32_t *word, uint32_t value) {
    __threadfence_system();
    post_alone(word, value);
}

/* Each look at host memory is a round trip over the link, which paces it. */
DEVICE void idle() {}

#include "kernels/fetch_plan.h"

DEVICE void decide(const kern_fetch &op) {
    __shared__ fetch_room room;
    prefetch(op.entries + op.layer.first_expert, op.n_experts * sizeof(kern_entry));
    if (op.guesses) prefetch(op.entries + op.later.first_expert, op.n_experts * sizeof(kern_entry));
    prefetch(op.spares + op.layer.first_spare[KERN_VRAM],
             op.layer.n_spares[KERN_VRAM] * sizeof(kern_spare));
    fetch_prepare(&op, &room);
    await_inputs();

    fetching f = {&op, &room, *op.cache, 0};
    f.cache.n_landed = __shfl_sync(ALL_LANES, __ldcg(&op.cache->n_landed), 0);
    const chosen *first_for_cpu = fetch_decide(&f);
    if (lane_index() == 0) {
        uint32_t n_moves = op.plan->n_moves;
        if (n_moves) __threadfence(); /* pairs with the one in await_plan */
        post_alone(&op.cache->planned, (op.step + 1) << MOVES_BITS | n_moves);
    }
    fetch_look_ahead(&f, first_for_cpu);
}

/* A drive may have written the slot since this device last read it, so no cache can be trusted. */
DEVICE void copy_my_part(uint4 *to, const uint4 *from, uint32_t n_chunks) {
    uint32_t stride = (gridDim.x - 1) * N_THREADS;
#pragma unroll 1
    for (uint32_t at = (blockIdx.x - 1) * N_THREADS + threadIdx.x; at < n_chunks;
         at += BATCH * stride) {
        uint4 chunks[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++)
            if (at + i * stride < n_chunks) chunks[i] = __ldcv(from + at + i * stride);
#pragma unroll
        for (int i = 0; i < BATCH; i++)
            if (at + i * stride < n_chunks) to[at + i * stride] = chunks[i];
    }
}

/* Returns its number of moves. */
DEVICE uint32_t await_plan(const kern_fetch &op) {
    __shared__ uint32_t n_moves;
    if (threadIdx.x == 0) {
        uint32_t word;
        do word = *(const volatile uint32_t *)&op.cache->planned;
        while (word >> MOVES_BITS <= op.step);
        n_moves = word % (1 << MOVES_BITS);
        if (n_moves) __threadfence();
    }
    __syncthreads();
    return n_moves;
}

/* Only the first mover polls the ring, since polls compete with copies for the link. */
DEVICE bool await_move(const kern_fetch &op, uint32_t index, kern_move move, uint64_t *wait_ns) {
    uint32_t word = (op.step + 1) << MOVES_BITS | index;
    if (blockIdx.x > 1) {
        while (move.read && peek(&op.cache->arrived) < word) continue;
        move.read = 0;
    }
    bool must_copy = fetch_await(&op, move, wait_ns);
    if (move.read) {
        __threadfence();
        post_alone(&op.cache->arrived, word);
    }
    return must_copy;
}

DEVICE void move(const kern_fetch &op) {
    await_inputs();
    uint32_t n_moves = await_plan(op), n_moved = 0;
    if (n_moves == 0) return;

    uint64_t start_ns = clock_ns(), read_wait_ns = 0;
    for (uint32_t i = 0; i < n_moves; i++) {
        kern_move move = op.plan->moves[i];
        if (!__syncthreads_or(threadIdx.x == 0 && await_move(op, i, move, &read_wait_ns))) continue;
        copy_my_part((uint4 *)move.to, (const uint4 *)move.from, op.layer.slot_bytes / CHUNK);
        n_moved++;
    }
    if (blockIdx.x != 1 || threadIdx.x != 0) return;
    op.report->n_moved = n_moved;
    op.report->read_wait_ns = read_wait_ns;
    op.report->link_wait_ns = clock_ns() - start_ns - read_wait_ns;
}

KERNEL(N_THREADS, 4)
void fetch(JOB(kern_fetch) op) {
    if (blockIdx.x > 0) return move(op);
    if (threadIdx.x < WARP) decide(op);
    if (threadIdx.x == WARP) fetch_close_last_report(&op); /* its fence takes a round trip */
}

} // namespace

int fetch_load(kern_cuda *gpu, err *err) {
    return load_kernels(gpu, err, fetch);
}

int kern_cuda_fetch(kern_cuda *gpu, const kern_fetch *op, err *err) {
    unsigned n_blocks = 1 + min_u64(N_MOVERS, gpu->n_multiprocessors);
    int status = launch(gpu, fetch, {n_blocks, N_THREADS, 0}, *op, err);
    gpu->has_just_routed = true;
    return status;
}
