#include "kernels/cpu/ops.h"

static void gate_rows(const void *job, uint32_t begin, uint32_t end) {
    const struct kern_gate *op = job;
    for (size_t i = (size_t)begin * op->n_cols; i < (size_t)end * op->n_cols; i++)
        op->ups[i] = kern_gate_within(op->caps, op->gates[i], op->ups[i]);
}

void cpu_gate(const struct cpu *cpu, const struct kern_gate *op) {
    pool_run(cpu->pool, op->n_rows, gate_rows, op);
}
