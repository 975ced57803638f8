/* The grid of a kernel over a convolution's history. A thread takes a channel, and blockIdx.x is
 * the token or the span. */
#ifndef NTX_KERNELS_CUDA_HISTORY_CUH
#define NTX_KERNELS_CUDA_HISTORY_CUH

#include "kernels/cuda/device.cuh"
#include "kernels/cuda/launch.cuh"

constexpr int CHANNEL_THREADS = 256;

DEVICE uint32_t my_channel() {
    return blockIdx.y * CHANNEL_THREADS + threadIdx.x;
}

inline launch_shape by_channel(const kern_history &history, uint32_t count) {
    return {dim3(count, ceil_div(history.n_channels, CHANNEL_THREADS)), CHANNEL_THREADS, 0};
}

#endif
