/* A model as the worker sees it: a list of blocks, and where their tensors lie in the ioserver's
 * sources. It is made from the GGUF headers alone and never changes. */
#ifndef NTX_GPUWORKER_MODEL_MODEL_H
#define NTX_GPUWORKER_MODEL_MODEL_H

#include <stdbool.h>
#include <stdint.h>

#include "gpuworker/model/block.h"
#include "gpuworker/model/ngram_table.h"
#include "gpuworker/model/rope.h"
#include "gpuworker/model/shards.h"
#include "kernels/mixture.h"
#include "shared/ipc/work_proto.h"
#include "shared/trace/span.h"

enum unit_kind {
    UNIT_MOVABLE,
    UNIT_RESIDENT, /* it is used between passes, or twice in one, so it cannot be streamed */
    UNIT_TABLE,    /* a pass reads a row for each token, on the host */
};

/* The CPU can take over a feed-forward block's first product, or both. They are adjacent units. */
enum unit_share { UNIT_NOT_SHARED, UNIT_SHARED_FIRST, UNIT_SHARED_SECOND };

/* The matrices of one product, which are placed and moved together. */
struct unit {
    enum unit_kind kind;
    enum unit_share share;
    enum trace_kind product;
    uint32_t layer;
    uint32_t index; /* among the units of the target and then of the draft model */
    uint32_t n_tensors;
    struct tensor tensors[KERN_MAX_MATRICES];
    uint64_t device_at[KERN_MAX_MATRICES], device_bytes; /* how they are packed on the device */
};

/* A small tensor, which passes keep at hand as floats. */
struct vector {
    struct vector *next;
    struct tensor tensor;
    float scale;          /* that its values are multiplied by */
    bool is_for_cpu;      /* the CPU's share of a pass needs a copy */
    size_t at, cpu_at;    /* among all vectors, and among those copies */
    uint32_t n_repeats;   /* copies that follow it */
    uint32_t index_limit; /* if it is not 0, the values are no floats, but numbers below it */
};

/* One layer's routed experts. The tensors are expert 0's. */
struct expert_row {
    struct tensor tensors[KERN_EXPERT_MATRICES];
    uint64_t stride_bytes[KERN_EXPERT_MATRICES]; /* from one expert's to the next one's */
};

/* A way from tokens to logits. */
struct stack {
    uint32_t embedding; /* the table's unit */
    uint32_t first_block, n_blocks;
    const struct block *head;
    /* For blocks/assistant.h, or 0: the residual's width after the first block, and whether every
     * node stands right after the committed tokens and sees no other. */
    uint32_t n_narrow;
    bool sees_only_committed;
};

/* How blocks read and write several residual streams. */
enum stream_mixing {
    MIXING_GATED,         /* kernels/hyper.h */
    MIXING_MHC,           /* kernels/mhc.h */
    MIXING_MHC_THEN_MEAN, /* but the head and the MTP layer see only the streams' mean */
};

enum { MODEL_BLOCK_ROPES = 2 };

struct model {
    uint32_t n_layers, n_embd, n_vocab, train_ctx_size;
    uint32_t n_streams; /* of the residual, each n_embd wide */
    enum stream_mixing mixing;
    uint32_t n_sums; /* rows of n_embd that a pass keeps for each token, as in blocks/depth.h */
    uint32_t n_convolved;               /* channels of all short convolutions */
    uint32_t n_extra[STATE_N_KV_KINDS]; /* as in kern_kv, of all blocks */
    uint32_t n_chosen_cells; /* that a pass keeps for each token, as in blocks/lightning.h */
    float norm_eps, embedding_scale;
    struct rope rope;
    struct rope window_rope; /* if the layers with a window have their own, or all zeros */
    uint32_t rope_block_sizes[MODEL_BLOCK_ROPES]; /* of compressed keys that turn, or 0 */
    struct ngram_table ngrams;
    bool is_tied; /* the output matrix is the embedding table */

    uint32_t n_blocks;
    struct block **blocks;
    struct stack layers;
    /* The layer that predicts one token further, which counts as layer n_layers; and the block with
     * which the target fills that layer's KV cache. Without one, both are zero. */
    struct stack mtp;
    const struct block *mtp_store;

    uint32_t n_units;
    struct unit *units;                      /* the movable ones are in the order of a pass */
    struct vector *vectors;                  /* a list */
    size_t vectors_bytes, cpu_vectors_bytes; /* as floats */

    uint32_t n_experts, n_choices; /* in a layer, and for a token; both 0 in a dense model */
    uint32_t n_leading_dense;      /* a mixture's first layers, which have no experts */
    uint32_t n_routed_by_token; /* its first layers in which a table lists each token's experts */
    uint32_t n_expert_rows;
    struct expert_row *experts; /* by layer; those of dense layers are zeros */
};

static inline uint32_t model_n_all_experts(const struct model *model) {
    return (model->n_expert_rows - model->n_leading_dense) * model->n_experts;
}

static inline const struct rope *model_rope(const struct model *model, enum state_kind kind) {
    return kind == STATE_WINDOWED && model->window_rope.n_pairs ? &model->window_rope
                                                                : &model->rope;
}

void model_free(struct model *model);

/* The floats of one token's residual. */
static inline uint32_t model_n_residual(const struct model *model) {
    return model->n_streams * model->n_embd;
}

/* Gives no logits for tokens from `n_vocab` on. */
void model_limit_vocabulary(struct model *model, uint32_t n_vocab);

/* What the vectors take in the files. */
uint64_t model_vector_bytes(const struct model *model);

/* What all its units take on a device, one after the other. */
uint64_t model_device_bytes(const struct model *model);

uint64_t unit_weight_bytes(const struct unit *unit);
/* What its tensors' aligned reads take, one after the other. */
uint64_t unit_ram_bytes(const struct unit *unit);

#endif
