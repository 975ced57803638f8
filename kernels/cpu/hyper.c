#include "kernels/cpu/ops.h"

enum { ITEM_COLS = 64 }; /* so that the threads can share even one token */

static void run_items(const void *job, uint32_t begin, uint32_t end) {
    const struct kern_hyper *op = job;
    size_t n_parts = div_up(op->n_cols, ITEM_COLS);
    for (size_t item = begin; item < end; item++) {
        size_t first = item % n_parts * ITEM_COLS;
        for (size_t col = first; col < min_u64(first + ITEM_COLS, op->n_cols); col++)
            kern_hyper_column(op, item / n_parts, col);
    }
}

void cpu_hyper(const struct cpu *cpu, const struct kern_hyper *op) {
    pool_run(cpu->pool, op->n_tokens * (uint32_t)div_up(op->n_cols, ITEM_COLS), run_items, op);
}
