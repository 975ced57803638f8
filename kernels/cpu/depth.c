#include <string.h>

#include "kernels/cpu/ops.h"

/* In several sums, which need not wait for each other. */
static float dot(const float *a, const float *b, size_t count) {
    float sums[KERN_COL_MULTIPLE] = {0}, total = 0;
    for (size_t at = 0; at < count; at += KERN_COL_MULTIPLE)
        for (size_t i = 0; i < KERN_COL_MULTIPLE; i++) sums[i] += a[at + i] * b[at + i];
    for (size_t i = 0; i < KERN_COL_MULTIPLE; i++) total += sums[i];
    return total;
}

static void mix_token(const struct kern_depth_mix *op, size_t token) {
    const float *rows[KERN_MAX_SUMS];
    float factors[KERN_MAX_SUMS], scores[KERN_MAX_SUMS], top = -INFINITY, total = 0;
    size_t count = 0, n_embd = op->n_embd;
    for (uint64_t left = op->chosen; left; left &= left - 1, count++) {
        const float *row = rows[count] = depth_sum_row(op, (size_t)__builtin_ctzll(left), token);
        factors[count] = depth_norm_factor(op, dot(row, row, n_embd));
        scores[count] = dot(row, op->query, n_embd) * factors[count] / sqrtf((float)n_embd);
        top = fmaxf(top, scores[count]);
    }
    for (size_t i = 0; i < count; i++) total += expf(scores[i] - top);

    float *y = memset(op->y + token * n_embd, 0, n_embd * sizeof *y);
    for (size_t i = 0; i < count; i++) {
        float weight = expf(scores[i] - top) / total * factors[i];
        for (size_t col = 0; col < n_embd; col++) y[col] += weight * rows[i][col];
    }
    if (!op->normed) return;
    float factor = depth_norm_factor(op, dot(y, y, n_embd));
    for (size_t col = 0; col < n_embd; col++)
        op->normed[token * op->normed_stride + col] = y[col] * factor;
}

static void mix_tokens(const void *job, uint32_t begin, uint32_t end) {
    for (size_t token = begin; token < end; token++) mix_token(job, token);
}

void cpu_depth_mix(const struct cpu *cpu, const struct kern_depth_mix *op) {
    pool_run(cpu->pool, op->n_tokens, mix_tokens, op);
}

static void update_values(const void *job, uint32_t begin, uint32_t end) {
    for (size_t i = begin; i < end; i++) depth_update_value(job, i);
}

void cpu_depth_update(const struct cpu *cpu, const struct kern_depth_update *op) {
    pool_run(cpu->pool, op->count, update_values, op);
}
