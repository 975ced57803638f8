#include "kernels/cpu/ops.h"

static void gate_rows(const void *job, uint32_t begin, uint32_t end) {
    const struct kern_ngram *op = job;
    for (size_t row = begin; row < end; row++) {
        struct ngram_sums sums = {0};
        for (size_t col = 0; col < op->n_embd; col++) ngram_add_column(op, row, col, &sums);
        struct ngram_factors factors = ngram_factors_of(op, sums);
        for (size_t col = 0; col < op->n_embd; col++) ngram_gate_column(op, row, col, factors);
    }
}

static void convolve_rows(const void *job, uint32_t begin, uint32_t end) {
    const struct kern_ngram *op = job;
    for (uint32_t row = begin; row < end; row++) {
        size_t first = (size_t)(row % op->n_streams) * op->n_embd;
        ngram_convolve(op, row / op->n_streams, first, first + op->n_embd);
    }
}

static void advance_spans(const void *job, uint32_t begin, uint32_t end) {
    const struct kern_ngram *op = job;
    struct history_view view = ngram_view(op);
    for (const struct kern_delta_span *span = op->spans + begin; span < op->spans + end; span++)
        for (size_t c = 0; c < op->history.n_channels; c++) history_advance(&view, span, c);
}

void cpu_ngram(const struct cpu *cpu, const struct kern_ngram *op) {
    pool_run(cpu->pool, op->n_tokens * op->n_streams, gate_rows, op);
    pool_run(cpu->pool, op->n_tokens * op->n_streams, convolve_rows, op);
    pool_run(cpu->pool, op->n_spans, advance_spans, op);
}
