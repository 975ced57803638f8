/* Chooses a product's kernels, and which tensor cores multiply batches on this card. */
#include "kernels/cuda/gemv_long.cuh"
#include "kernels/cuda/int8.cuh"

#include <errno.h>

namespace {

constexpr int PROBE_THREADS = 8 * WARP, PROBE_TILES = 16, PROBE_GROUPS = 64, PROBE_ROUNDS = 5;

struct probe_result {
    uint32_t f16_cycles, int8_cycles;
    float sum; /* so that the products are not dead code */
};

__device__ probe_result probed;

/* The least of some rounds, since another process may interrupt one. */
template <class Multiply>
DEVICE uint32_t count_cycles(float (&sums)[PROBE_TILES][4], Multiply multiply) {
    uint32_t least = UINT32_MAX;
#pragma unroll 1
    for (int round = 0; round < PROBE_ROUNDS; round++) {
        __syncthreads();
        uint32_t start = clock();
#pragma unroll 1
        for (uint32_t group = 0; group < PROBE_GROUPS; group++)
#pragma unroll
            for (int i = 0; i < PROBE_TILES; i++) multiply(sums[i], uint2{group + i, group});
        __syncthreads();
        least = min(least, (uint32_t)clock() - start);
    }
    return least;
}

/* One block runs the inner loops of both paths. It counts its multiprocessor's cycles, so neither
 * the card's clock nor the host's load has a part in the result. */
KERNEL(PROBE_THREADS, 1)
void probe(JOB(uint32_t) filler) {
    __shared__ unpacked_rows w;
    if (threadIdx.x < WARP) w.scales[0][0][threadIdx.x / 4] = {1, 1};
    __syncthreads();
    await_inputs();
    uint4 a = {filler, filler, filler, filler};
    group_operand<false> bytes(a, w, 0);
    float sums[PROBE_TILES][4] = {}, sum = 0;
    uint32_t f16_cycles = count_cycles(sums, [&](float(&c)[4], uint2 x) {
        mma_halves(c, a, x.x, x.y);
        mma_halves(c, a, x.x, x.y);
    });
    uint32_t int8_cycles =
        count_cycles(sums, [&](float(&c)[4], uint2 x) { bytes.add_products(c, x, bytes.first); });
#pragma unroll
    for (int i = 0; i < 4 * PROBE_TILES; i++) sum += sums[i / 4][i % 4];
    if (threadIdx.x == 0) probed = {f16_cycles, int8_cycles, sum};
}

int time_paths(kern_cuda *gpu, probe_result *result, err *err) {
    cudaStream_t stream = (cudaStream_t)gpu->stream;
    if (launch(gpu, probe, {1, PROBE_THREADS, 0}, EACH_BYTE, err) < 0) return -1;
    if (kern_cuda_fence(gpu, err) < 0) return -1;
    cudaError_t status = cudaMemcpyFromSymbolAsync(result, probed, sizeof *result, 0,
                                                   cudaMemcpyDeviceToHost, stream);
    if (status == cudaSuccess) status = cudaStreamSynchronize(stream);
    if (status == cudaSuccess) return 0;
    return err_set(err, EIO, "cannot time the tensor cores: %s", cudaGetErrorString(status));
}

} // namespace

int matmul_load(kern_cuda *gpu, err *err) {
    return load_kernels(gpu, err, probe);
}

int kern_cuda_choose_matmul(kern_cuda *gpu, kern_matmul_mode mode, err *err) {
    gpu->narrow_in_int8 = gpu->tiles_in_int8 = mode == KERN_MATMUL_INT8;
    if (mode != KERN_MATMUL_AUTO) return 0;
    probe_result result;
    if (time_paths(gpu, &result, err) < 0) return -1;
    /* These limits lie far from every card's ratio, so that no choice hangs on a few cycles. INT8
     * takes 1.17 times as long on an H100, where whole products take 1.3 times as long. By their
     * makers' figures, it takes half as long on a workstation's card and a quarter on a GeForce. A
     * few tokens wait for memory, unless a card has hardly any INT8 at all. */
    double ratio = (double)result.int8_cycles / result.f16_cycles;
    gpu->tiles_in_int8 = ratio < 0.8;
    gpu->narrow_in_int8 = ratio < 3;
    return 0;
}

int kern_cuda_matmul(kern_cuda *gpu, const kern_matmul *op, err *err) {
    if (op->n_tokens == 0) return 0;
    if (gemv_long_suits(gpu, op)) return gemv_long(gpu, op, err);
    if (gemv_suits(gpu, op)) return gemv(gpu, op, err);
    return op->n_heads ? gemm_stack(gpu, op, err) : gemm(gpu, op, err);
}
