/* The device memory that passes need besides the units and the sequences' state: vectors and
 * activations. It is one block of VRAM, and its size follows from the model and the context. */
#ifndef NTX_GPUWORKER_PASS_WORKSPACE_H
#define NTX_GPUWORKER_PASS_WORKSPACE_H

#include "gpuworker/backend/backend.h"
#include "gpuworker/model/program.h"

enum {
    WORKSPACE_LOGIT_ROWS = 32,
    WORKSPACE_LEAST_TOKENS = WORK_MAX_SEQUENCES, /* a node for each */
};

/* Offsets in the block. */
struct workspace {
    uint32_t n_tokens;
    size_t input_at, input_bytes; /* see batch.h; it starts with the residual stream */
    size_t vectors_at, scratch_at;
    size_t activations_at, activations_bytes; /* which the blocks take turns with */
    size_t sums_at;                           /* as in blocks/depth.h */
    size_t chosen_cells_at;                   /* as in blocks/lightning.h */
    size_t logits_at, top_at;
    size_t experts_at; /* as in weights/device_table.h */
    size_t size_bytes;
};

/* For passes of about `n_tokens`, of `program` or of fewer of its layers, or of its MTP layer. A
 * GPU picks its kernels by the size of the batch, so that must not depend on the budgets. */
struct workspace workspace_lay_out(const struct program *program, uint32_t n_tokens,
                                   uint32_t ctx_size, const struct backend_ops *ops);

/* Just what the CPU's share needs. */
struct workspace workspace_lay_out_share(const struct program *program, uint32_t n_tokens);

static inline size_t workspace_top_bytes(void) {
    return WORKSPACE_LOGIT_ROWS * kern_top_row_bytes(KERN_MAX_TOP);
}

#endif
