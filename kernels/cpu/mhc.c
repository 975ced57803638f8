#include "kernels/cpu/ops.h"

static void weigh(const struct kern_mhc *op, size_t token) {
    size_t count = (size_t)KERN_MHC_STREAMS * op->n_cols;
    const float *x = op->streams + token * count;
    double squares = 0;
    for (size_t i = 0; i < count; i++) squares += (double)x[i] * x[i];
    float factor = (float)(1 / sqrt(squares / (double)count + op->norm_eps));
    mhc_weigh_reading(op, token, factor);
    mhc_weigh_writing(op, token, factor);
}

static void mix_streams(const void *job, uint32_t begin, uint32_t end) {
    const struct kern_mhc *op = job;
    for (size_t token = begin; token < end; token++) {
        if (op->step == KERN_MHC_READ && op->mixes) weigh(op, token);
        for (size_t col = 0; col < op->n_cols; col++) mhc_column(op, token, col);
    }
}

void cpu_mhc(const struct cpu *cpu, const struct kern_mhc *op) {
    pool_run(cpu->pool, op->n_tokens, mix_streams, op);
}
