/* The device memory that passes need besides the units and the sequences' state: vectors and
 * activations. It is one range of VRAM, whose size follows from the model, the context and the
 * tokens of a pass. What outlasts a pass comes first, so the rest can grow and shrink. */
#ifndef NTX_GPUWORKER_PASS_WORKSPACE_H
#define NTX_GPUWORKER_PASS_WORKSPACE_H

#include "gpuworker/backend/backend.h"
#include "gpuworker/model/program.h"

enum {
    WORKSPACE_LOGIT_ROWS = 32,
    WORKSPACE_LEAST_TOKENS = WORK_MAX_SEQUENCES, /* a node for each */
    WORKSPACE_MOST_PASSES = 8,                   /* of the usual size, in one */
};

/* Offsets in the block. */
struct workspace {
    uint32_t n_tokens;
    size_t vectors_at, logits_at, top_at;
    size_t experts_at;            /* as in weights/device_table.h */
    size_t input_at, input_bytes; /* see batch.h; it starts with the residual stream */
    size_t scratch_at;
    size_t activations_at, activations_bytes; /* which the blocks take turns with */
    size_t sums_at;                           /* as in blocks/depth.h */
    size_t chosen_cells_at;                   /* as in blocks/lightning.h */
    size_t size_bytes;
};

/* The sizes that it can have for `program`, for fewer of its layers, or for its MTP layer. */
struct workspaces {
    struct workspace least; /* between prompts, if weights could use the memory */
    struct workspace usual; /* every plan has room for it, so it does not depend on the budgets */
    struct workspace most;

    const struct program *program;
    uint32_t ctx_size;
    const struct backend_ops *ops;
    double slot_flop; /* as in struct prompt_machine */
};

/* A usual pass has about `n_tokens`, and none has more. If that is 0, the back end decides. */
struct workspaces workspaces_lay_out(const struct program *program, uint32_t n_tokens,
                                     uint32_t ctx_size, const struct backend_ops *ops);

/* One from the least to the most. */
struct workspace workspaces_for(const struct workspaces *sizes, uint32_t n_tokens);

/* Just what the CPU's share needs. */
struct workspace workspace_lay_out_share(const struct program *program, uint32_t n_tokens);

static inline size_t workspace_top_bytes(void) {
    return WORKSPACE_LOGIT_ROWS * kern_top_row_bytes(KERN_MAX_TOP);
}

#endif
