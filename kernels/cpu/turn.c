#include "kernels/cpu/ops.h"

void cpu_turn_head(const struct kern_head_form *form, size_t token, float *head, uint32_t size) {
    if (form->norm != KERN_NO_NORM) {
        double sum = 0, squares = 0;
        for (size_t d = 0; form->norm == KERN_LAYER_NORM && d < size; d++) sum += head[d];
        double mean = sum / size;
        for (size_t d = 0; d < size; d++) squares += (head[d] - mean) * (head[d] - mean);
        float factor = (float)(1 / sqrt(squares / size + form->norm_eps));
        for (size_t d = 0; d < size; d++) head[d] = turn_normed(form, head, d, (float)mean, factor);
    }
    for (size_t pair = 0; pair < form->n_rope_pairs; pair++) turn_pair(form, token, head, pair);
}

static void turn_heads(const void *job, uint32_t begin, uint32_t end) {
    const struct kern_turn *op = job;
    for (size_t i = begin; i < end; i++)
        cpu_turn_head(&op->form, i / op->n_heads, op->x + i * op->head_size, op->head_size);
}

void cpu_turn(const struct cpu *cpu, const struct kern_turn *op) {
    pool_run(cpu->pool, op->n_tokens * op->n_heads, turn_heads, op);
}
