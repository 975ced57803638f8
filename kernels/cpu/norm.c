#include "kernels/cpu/ops.h"

struct norm_job {
    const struct isa *isa;
    const struct kern_norm *op;
};

static void normalize_rows(const void *argument, uint32_t begin, uint32_t end) {
    const struct norm_job *job = argument;
    const struct kern_norm *op = job->op;
    size_t n_cols = op->n_cols;
    for (uint32_t row = begin; row < end; row++)
        job->isa->normalize(op->x + kern_norm_source(op, row) * n_cols,
                            op->gain + kern_norm_stream(op, row) * n_cols, op->norm_eps,
                            op->y + (size_t)row * op->y_stride, op->n_cols);
}

void cpu_norm(const struct cpu *cpu, const struct kern_norm *op) {
    pool_run(cpu->pool, op->n_rows, normalize_rows, &(struct norm_job){cpu->isa, op});
}
