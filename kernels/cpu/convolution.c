#include "kernels/cpu/ops.h"

static void convolve_tokens(const void *job, uint32_t begin, uint32_t end) {
    const struct kern_convolution *op = job;
    for (size_t token = begin; token < end; token++)
        convolution_apply(op, token, 0, op->history.n_channels);
}

void cpu_convolution(const struct cpu *cpu, const struct kern_convolution *op) {
    struct history_view view = convolution_view(op);
    pool_run(cpu->pool, op->n_tokens, convolve_tokens, op);
    for (const struct kern_delta_span *span = op->spans; span < op->spans + op->n_spans; span++)
        for (size_t c = 0; c < op->history.n_channels; c++) history_advance(&view, span, c);
}

void cpu_history_commit(const struct kern_history_commit *op) {
    for (size_t c = 0; c < op->history.n_channels; c++) history_replay(op, c);
}
