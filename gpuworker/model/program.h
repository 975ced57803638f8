/* A program is the blocks that a pass runs. The target, with or without skipped layers, a draft
 * model, a self-draft and an MTP layer are all programs, and weights that no program has are not
 * loaded. */
#ifndef NTX_GPUWORKER_MODEL_PROGRAM_H
#define NTX_GPUWORKER_MODEL_PROGRAM_H

#include "gpuworker/model/model.h"

struct program {
    const struct model *model; /* NULL if there is no program */
    uint32_t embedding;        /* its table's unit */
    uint32_t n_residual;       /* floats that the blocks leave for each token */
    uint32_t n_blocks;
    struct program_block {
        const struct block *block;
        uint32_t slot;
    } * blocks;
    const struct block *head;
    struct state_layout state;
};

struct program_choice {
    enum quant_type kv_type;
    const bool *runs; /* for each layer; NULL for all of them */
    bool feeds_mtp;   /* it ends by filling the MTP layer's KV cache */
};

/* Each replaces what `program` held, which starts out zero. */
void program_of_layers(struct program *program, const struct model *model,
                       struct program_choice choice);
/* It runs on the sequences of `target`, which must feed it. */
void program_of_mtp(struct program *program, const struct program *target);
void program_fini(struct program *program);

/* Takes out the blocks of the layers that do not run. Its sequences keep their layout. */
void program_narrow(struct program *program, const bool *runs);

/* Sets `uses[i]` for each of the model's units that it has. */
void program_mark_units(const struct program *program, bool *uses);

/* What its dense units and its head come to. */
uint64_t program_weight_bytes(const struct program *program);

bool program_has_layer(const struct program *program, uint32_t layer);

/* Sets `runs[layer]` for each layer that it has, and returns their number. */
uint32_t program_mark_layers(const struct program *program, bool *runs);

#endif
