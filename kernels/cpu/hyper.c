#include "kernels/cpu/ops.h"

enum { ITEM_COLS = 64 }; /* so that the threads can share even one token */

static void take_silu(const void *job, uint32_t begin, uint32_t end) {
    const struct kern_hyper_read *op = job;
    float *low = (float *)op->up.x;
    for (size_t i = (size_t)begin * op->up.n_cols; i < (size_t)end * op->up.n_cols; i++)
        low[i] = kern_hyper_silu(op, low[i]);
}

static void take_means(const void *job, uint32_t begin, uint32_t end) {
    const struct kern_hyper_read *op = job;
    size_t n_parts = div_up(op->n_cols, ITEM_COLS);
    for (size_t item = begin; item < end; item++) {
        size_t first = item % n_parts * ITEM_COLS;
        for (size_t col = first; col < min_u64(first + ITEM_COLS, op->n_cols); col++)
            kern_hyper_mean(op, item / n_parts, col);
    }
}

void cpu_hyper_read(const struct cpu *cpu, const struct kern_hyper_read *op) {
    uint32_t n_tokens = op->up.n_tokens;
    pool_run(cpu->pool, n_tokens, take_silu, op);
    cpu_matmul(cpu, &op->up);
    pool_run(cpu->pool, n_tokens * (uint32_t)div_up(op->n_cols, ITEM_COLS), take_means, op);
}

static void write_rows(const void *job, uint32_t begin, uint32_t end) {
    const struct kern_hyper_write *op = job;
    for (size_t row = begin; row < end; row++) {
        const float *update = op->update + row / op->n_streams * op->n_cols;
        float *stream = op->streams + row * op->n_cols, weight = kern_hyper_weight(op, row);
        for (size_t col = 0; col < op->n_cols; col++) stream[col] += update[col] * weight;
    }
}

void cpu_hyper_write(const struct cpu *cpu, const struct kern_hyper_write *op) {
    pool_run(cpu->pool, op->n_tokens * op->n_streams, write_rows, op);
    if (op->next.gain) cpu_norm(cpu, &op->next);
}
