/* For kernels that wait for the host, a copy engine or another block. */
#ifndef NTX_KERNELS_CUDA_POLLING_CUH
#define NTX_KERNELS_CUDA_POLLING_CUH

#include "kernels/cuda/device.cuh"

/* Past every cache. After it, this thread sees what the word's writer had written before. */
DEVICE uint32_t peek(const uint32_t *word) {
    uint32_t value;
    asm volatile("ld.acquire.sys.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
    return value;
}

/* A barrier among n_blocks that run at once, in two halves. One thread of each block calls them,
 * after one __syncthreads and before another. The word starts at 0, and each barrier flips its top
 * bit and leaves the others as they were. */
DEVICE uint32_t arrive_at_barrier(uint32_t *word, uint32_t block, uint32_t n_blocks) {
    uint32_t ticket, step = block ? 1 : (1u << 31) - (n_blocks - 1);
    asm volatile("atom.release.gpu.add.u32 %0, [%1], %2;"
                 : "=r"(ticket)
                 : "l"(word), "r"(step)
                 : "memory");
    return ticket;
}

DEVICE void await_barrier(const uint32_t *word, uint32_t ticket) {
    uint32_t value;
    do asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
    while ((value ^ ticket) >> 31 == 0);
}

/* It ticks once a microsecond on most cards. */
DEVICE uint64_t clock_ns() {
    uint64_t time_ns;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time_ns));
    return time_ns;
}

#endif
