/* The n-gram layer. A model has only one, so it is three plain launches. */
#include "kernels/cuda/history.cuh"

namespace {

constexpr int N_WARPS = 8, N_THREADS = N_WARPS * WARP;

DEVICE ngram_sums over_lanes(ngram_sums sums) {
    return {lanes_sum(sums.key_squares), lanes_sum(sums.x_squares), lanes_sum(sums.value_squares),
            lanes_sum(sums.product)};
}

/* A block takes one stream of one token. */
KERNEL(N_THREADS, 4)
void gate(JOB(kern_ngram) op) {
    __shared__ ngram_sums warp_sums[N_WARPS];
    uint32_t lane = threadIdx.x % WARP;
    await_inputs();

    ngram_sums sums = {};
    for (uint32_t col = threadIdx.x; col < op.n_embd; col += N_THREADS)
        ngram_add_column(&op, blockIdx.x, col, &sums);
    sums = over_lanes(sums);
    if (lane == 0) warp_sums[threadIdx.x / WARP] = sums;
    __syncthreads();
    ngram_factors factors =
        ngram_factors_of(&op, over_lanes(lane < N_WARPS ? warp_sums[lane] : ngram_sums{}));
    for (uint32_t col = threadIdx.x; col < op.n_embd; col += N_THREADS)
        ngram_gate_column(&op, blockIdx.x, col, factors);
}

KERNEL(CHANNEL_THREADS, 4)
void convolve(JOB(kern_ngram) op) {
    await_inputs();
    if (my_channel() < op.history.n_channels)
        ngram_convolve(&op, blockIdx.x, my_channel(), my_channel() + 1);
}

KERNEL(CHANNEL_THREADS, 4)
void advance(JOB(kern_ngram) op) {
    await_inputs();
    history_view view = ngram_view(&op);
    if (my_channel() < op.history.n_channels)
        history_advance(&view, op.spans + blockIdx.x, my_channel());
}

} // namespace

int ngram_load(kern_cuda *gpu, err *err) {
    return load_kernels(gpu, err, gate, convolve, advance);
}

int kern_cuda_ngram(kern_cuda *gpu, const kern_ngram *op, err *err) {
    if (op->n_tokens == 0) return 0;
    if (launch(gpu, gate, {op->n_tokens * op->n_streams, N_THREADS, 0}, *op, err) < 0 ||
        launch(gpu, convolve, by_channel(op->history, op->n_tokens), *op, err) < 0)
        return -1;
    return launch(gpu, advance, by_channel(op->history, op->n_spans), *op, err);
}
