#include "kernels/cpu/ops.h"

static void clip_heads(const void *job, uint32_t begin, uint32_t end) {
    const struct kern_clip *op = job;
    for (size_t row = begin; row < end; row++) {
        float *x = op->x + row * op->head_size, squares = 0;
        for (size_t i = 0; i < op->head_size; i++) {
            x[i] = kern_clip_input(op, row, i);
            squares += x[i] * x[i];
        }
        float factor = kern_clip_factor(op, row, squares);
        for (size_t i = 0; i < op->head_size; i++) x[i] *= factor;
    }
}

void cpu_clip(const struct cpu *cpu, const struct kern_clip *op) {
    pool_run(cpu->pool, op->n_tokens * op->n_heads, clip_heads, op);
}
