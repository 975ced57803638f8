/* The operations of the headers in kernels/ on the CPU. Each returns when it is complete. */
#ifndef NTX_KERNELS_CPU_OPS_H
#define NTX_KERNELS_CPU_OPS_H

#include "kernels/convolution.h"
#include "kernels/cpu/isa.h"
#include "kernels/cpu/pool.h"
#include "kernels/delta_net.h"
#include "kernels/depth.h"
#include "kernels/fetch.h"
#include "kernels/hyper.h"
#include "kernels/indexer.h"
#include "kernels/kernels.h"
#include "kernels/mhc.h"
#include "kernels/mixture.h"
#include "kernels/ngram.h"
#include "kernels/select.h"
#include "shared/util.h"

struct cpu {
    const struct isa *isa;
    struct pool *pool;
};

size_t cpu_matmul_scratch_bytes(uint32_t n_tokens, uint32_t n_cols); /* a multiple of KERN_ALIGN */
size_t cpu_stack_scratch_bytes(uint32_t n_heads, uint32_t n_cols);
size_t cpu_route_scratch_bytes(const struct kern_limits *limits);
size_t cpu_experts_scratch_bytes(const struct kern_limits *limits);

/* Enough for any operation. */
static inline size_t cpu_scratch_bytes(const struct kern_limits *limits) {
    return max_u64(max_u64(cpu_matmul_scratch_bytes(limits->n_tokens, limits->n_cols),
                           cpu_stack_scratch_bytes(limits->n_heads, limits->n_stack_cols)),
                   max_u64(cpu_route_scratch_bytes(limits), cpu_experts_scratch_bytes(limits)));
}

/* Weights may lie anywhere that suits their blocks' fields, and nothing past their end is read. */
void cpu_matmul(const struct cpu *cpu, const struct kern_matmul *op);
void cpu_norm(const struct cpu *cpu, const struct kern_norm *op);
void cpu_softcap(const struct cpu *cpu, const struct kern_softcap *op);
void cpu_route(const struct cpu *cpu, const struct kern_route *op);
void cpu_fetch(const struct kern_fetch *op);
void cpu_experts(const struct cpu *cpu, const struct kern_experts *op);
void cpu_mix(const struct cpu *cpu, const struct kern_mix *op);
void cpu_attention(const struct cpu *cpu, const struct kern_attention *op);
void cpu_delta_net(const struct cpu *cpu, const struct kern_delta_net *op);
void cpu_delta_commit(const struct cpu *cpu, const struct kern_delta_commit *op);
void cpu_hyper_read(const struct cpu *cpu, const struct kern_hyper_read *op);
void cpu_hyper_write(const struct cpu *cpu, const struct kern_hyper_write *op);
void cpu_ngram(const struct cpu *cpu, const struct kern_ngram *op);
void cpu_history_commit(const struct kern_history_commit *op);
void cpu_clip(const struct cpu *cpu, const struct kern_clip *op);
void cpu_convolution(const struct cpu *cpu, const struct kern_convolution *op);
void cpu_depth_mix(const struct cpu *cpu, const struct kern_depth_mix *op);
void cpu_depth_update(const struct cpu *cpu, const struct kern_depth_update *op);
void cpu_indexer(const struct cpu *cpu, const struct kern_indexer *op);
void cpu_gate(const struct cpu *cpu, const struct kern_gate *op);
void cpu_turn_head(const struct kern_head_form *form, size_t token, float *head, uint32_t size);
void cpu_turn(const struct cpu *cpu, const struct kern_turn *op);
void cpu_compress(const struct cpu *cpu, const struct kern_compress *op);
void cpu_select(const struct cpu *cpu, const struct kern_select *op);
void cpu_mhc(const struct cpu *cpu, const struct kern_mhc *op);
void cpu_top(const struct cpu *cpu, const struct kern_top *op);
void cpu_kv_move(const struct kern_kv_move *op);

#endif
