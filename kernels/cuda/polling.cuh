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

/* It ticks once a microsecond on most cards. */
DEVICE uint64_t clock_ns() {
    uint64_t time_ns;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time_ns));
    return time_ns;
}

#endif
