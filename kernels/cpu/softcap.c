#include "kernels/cpu/ops.h"

static void cap_values(const void *job, uint32_t begin, uint32_t end) {
    const struct kern_softcap *op = job;
    for (uint32_t i = begin; i < end; i++) op->x[i] = op->cap * tanhf(op->x[i] / op->cap);
}

void cpu_softcap(const struct cpu *cpu, const struct kern_softcap *op) {
    pool_run(cpu->pool, op->count, cap_values, op);
}
