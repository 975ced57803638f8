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

/* A barrier for a grid whose blocks all run at once, in two halves. The word starts at 0, and each
 * barrier flips its top bit and leaves the others as they were. */
struct grid_barrier {
    uint32_t *word, ticket;

    /* Only the first warp waits, for the rest of its block. */
    DEVICE void arrive() {
        if (threadIdx.x >= WARP) {
            asm volatile("barrier.arrive 1, %0;" ::"r"(blockDim.x) : "memory");
            return;
        }
        asm volatile("barrier.sync 1, %0;" ::"r"(blockDim.x) : "memory");
        if (threadIdx.x == 0)
            asm volatile("atom.release.gpu.add.u32 %0, [%1], %2;"
                         : "=r"(ticket)
                         : "l"(word), "r"(blockIdx.x ? 1 : (1u << 31) - (gridDim.x - 1))
                         : "memory");
    }

    DEVICE void await() const {
        for (uint32_t value = ticket; threadIdx.x == 0 && (value ^ ticket) >> 31 == 0;)
            asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
        __syncthreads();
    }
};

/* These two read past L1, and order nothing. */
DEVICE uint32_t peek_one(const uint32_t *word) {
    uint32_t value;
    asm volatile("ld.relaxed.gpu.u32 %0, [%1];" : "=r"(value) : "l"(word));
    return value;
}

DEVICE uint4 peek_four(const uint32_t *words) {
    uint4 four;
    asm volatile("ld.relaxed.gpu.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(four.x), "=r"(four.y), "=r"(four.z), "=r"(four.w)
                 : "l"(words));
    return four;
}

/* It ticks once a microsecond on most cards. */
DEVICE uint64_t clock_ns() {
    uint64_t time_ns;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time_ns));
    return time_ns;
}

#endif
