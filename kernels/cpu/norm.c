#include <string.h>

#include "kernels/cpu/ops.h"

struct norm_job {
    const struct isa *isa;
    const struct kern_norm *op;
};

static void add_normalized(const struct kern_norm *op, const float *x, const float *gain,
                           float *y) {
    double squares = 0; /* in a float they overflow from 2^64 */
    for (uint32_t i = 0; i < op->n_cols; i++) squares += (double)x[i] * x[i];
    float factor = (float)(1 / sqrt(squares / op->n_cols + op->norm_eps));
    float scale = op->scale ? *op->scale : 1;
    for (uint32_t i = 0; i < op->n_cols; i++) y[i] = (y[i] + x[i] * factor * gain[i]) * scale;
}

static void normalize_rows(const void *argument, uint32_t begin, uint32_t end) {
    const struct norm_job *job = argument;
    const struct kern_norm *op = job->op;
    size_t n_cols = op->n_cols;
    for (uint32_t row = begin; row < end; row++) {
        const float *x = op->x + kern_norm_source(op, row) * n_cols;
        const float *gain = op->gain + kern_norm_stream(op, row) * n_cols;
        float *y = op->y + (size_t)row * op->y_stride;
        if (op->adds)
            add_normalized(op, x, gain, y);
        else
            job->isa->normalize(x, gain, op->norm_eps, y, op->n_cols);
    }
}

static void copy_rows(const struct kern_norm *op) {
    for (uint32_t row = 0; row < op->n_rows; row++)
        memcpy(op->y + (size_t)row * op->y_stride,
               op->x + (size_t)kern_norm_source(op, row) * op->n_cols, sizeof *op->x * op->n_cols);
}

void cpu_norm(const struct cpu *cpu, const struct kern_norm *op) {
    if (op->gain)
        pool_run(cpu->pool, op->n_rows, normalize_rows, &(struct norm_job){cpu->isa, op});
    else
        copy_rows(op);
}
