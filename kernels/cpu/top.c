/* The top candidates of rows of logits. A thread takes a row. */
#include <math.h>

#include "kernels/cpu/ops.h"

static void select_best(const float *row, uint32_t n_cols, struct kern_candidate *best,
                        uint32_t n_top) {
    uint32_t count = 0;
    float worst = NAN; /* nothing compares with it until the list is full */
    for (uint32_t token = 0; token < n_cols; token++) {
        float logit = row[token];
        if (logit <= worst) continue;
        if (isnan(logit)) {
            best[0] = (struct kern_candidate){-1, logit};
            return;
        }
        uint32_t at = count < n_top ? count++ : n_top - 1;
        for (; at > 0 && best[at - 1].logit < logit; at--) best[at] = best[at - 1];
        best[at] = (struct kern_candidate){(int32_t)token, logit};
        if (count == n_top) worst = best[n_top - 1].logit;
    }
}

static double log_sum_exp(const float *row, uint32_t n_cols, float largest) {
    double sum = 0;
    for (uint32_t token = 0; token < n_cols; token++) sum += expf(row[token] - largest);
    return largest + log(sum);
}

static void reduce_rows(const void *job, uint32_t begin, uint32_t end) {
    const struct kern_top *op = job;
    for (size_t i = begin; i < end; i++) {
        const float *row = op->logits + i * op->n_cols;
        double *log_sum = (double *)((char *)op->out + i * kern_top_row_bytes(op->n_top));
        struct kern_candidate *best = (struct kern_candidate *)(log_sum + 1);
        select_best(row, op->n_cols, best, op->n_top);
        *log_sum = op->wants_log_sum ? log_sum_exp(row, op->n_cols, best[0].logit) : 0;
    }
}

void cpu_top(const struct cpu *cpu, const struct kern_top *op) {
    pool_run(cpu->pool, op->n_rows, reduce_rows, op);
}
