/* Short convolutions and their histories. */
#include "kernels/cuda/history.cuh"

namespace {

KERNEL(CHANNEL_THREADS, 4)
void convolve(JOB(kern_convolution) op) {
    await_inputs();
    if (my_channel() < op.history.n_channels)
        convolution_apply(&op, blockIdx.x, my_channel(), my_channel() + 1);
}

KERNEL(CHANNEL_THREADS, 4)
void advance(JOB(kern_convolution) op) {
    history_view view = convolution_view(&op);
    await_inputs();
    if (my_channel() < op.history.n_channels)
        history_advance(&view, op.spans + blockIdx.x, my_channel());
}

KERNEL(CHANNEL_THREADS, 4)
void replay(JOB(kern_history_commit) op) {
    await_inputs();
    if (my_channel() < op.history.n_channels) history_replay(&op, my_channel());
}

} // namespace

int convolution_load(kern_cuda *gpu, err *err) {
    return load_kernels(gpu, err, convolve, advance, replay);
}

int kern_cuda_convolution(kern_cuda *gpu, const kern_convolution *op, err *err) {
    if (op->n_tokens == 0) return 0;
    if (launch(gpu, convolve, by_channel(op->history, op->n_tokens), *op, err) < 0) return -1;
    return launch(gpu, advance, by_channel(op->history, op->n_spans), *op, err);
}

int kern_cuda_history_commit(kern_cuda *gpu, const kern_history_commit *op, err *err) {
    return launch(gpu, replay, by_channel(op->history, 1), *op, err);
}
