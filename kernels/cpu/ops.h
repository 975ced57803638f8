/* The operations of kernels.h on the CPU. Each returns when its results are complete. */
#ifndef NTX_KERNELS_CPU_OPS_H
#define NTX_KERNELS_CPU_OPS_H

#include "kernels/cpu/isa.h"
#include "kernels/cpu/pool.h"
#include "kernels/kernels.h"

struct cpu {
    const struct isa *isa;
    struct pool *pool;
};

size_t cpu_scratch_bytes(const struct kern_limits *limits);

/* Weights may lie anywhere that suits their blocks' fields, and nothing past their end is read. */
void cpu_matmul(const struct cpu *cpu, const struct kern_matmul *op);
void cpu_attention(const struct cpu *cpu, const struct kern_attention *op);
void cpu_top(const struct cpu *cpu, const struct kern_top *op);
void cpu_kv_move(const struct kern_kv_move *op);

#endif
