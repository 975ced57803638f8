/* Launches that are held back, to be given to the stream many at a time as CUDA graphs. */
#ifndef NTX_KERNELS_CUDA_GRAPHS_CUH
#define NTX_KERNELS_CUDA_GRAPHS_CUH

#include "kernels/cuda/launch.cuh"

cudaError_t launch_now(const kern_cuda *gpu, const kernel_launch &launch, const void *job);

kern_graphs *graphs_new();
void graphs_free(kern_graphs *graphs);

/* Copies the job. This may give the stream what was held so far. */
cudaError_t graphs_hold(kern_cuda *gpu, const kernel_launch &launch, const void *job);

/* Gives the stream all that is held. What is held next starts another pass. */
cudaError_t graphs_submit(kern_cuda *gpu);

#endif
