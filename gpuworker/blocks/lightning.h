/* The part of a latent attention block that chooses what each token attends to: single tokens in
 * GLM-5, and blocks of them in GLM-5.3-Flash. kernels/select.h says how.
 *
 * The choice stays in the workspace, since the next layers may have no indexer and take it too. */
#ifndef NTX_GPUWORKER_BLOCKS_LIGHTNING_H
#define NTX_GPUWORKER_BLOCKS_LIGHTNING_H

#include "gpuworker/blocks/attention.h"
#include "kernels/select.h"

struct lightning {
    struct lightning_shape shape;
    bool chooses;     /* the rest is only for a layer with an indexer of its own */
    uint32_t unit;    /* the heads' weights, the key, and for blocks its gates */
    uint32_t keys_at; /* among a slot's extra halves */
    const struct vector *key_gain, *key_bias, *position_bias;
};

/* top_k counts in blocks of `counted_size` tokens. The model's RoPE must have been read. */
struct lightning_shape lightning_read(struct builder *b, uint32_t block_size,
                                      uint32_t counted_size);

/* Overwrites, with what the metadata says, which layers have an indexer of their own. */
void lightning_read_choosers(struct builder *b, uint32_t *chooses);

/* Adds its unit to the latest block. The caller takes the matrix of its queries. */
struct lightning lightning_take(struct builder *b, const struct lightning_shape *shape);

static inline uint32_t lightning_n_queries(const struct lightning_shape *shape) {
    return shape->n_heads * KERN_INDEX_SIZE;
}

/* Its part in block_ops. */
size_t lightning_measure(const struct lightning *l, struct kern_limits *limits);
void lightning_add_state(const struct lightning *l, struct state_layout *layout);

/* Appends the steps that store its keys, of the residual under `norm`, and returns the operation
 * that chooses, with no queries yet. */
struct kern_select lightning_store(const struct lightning *l, struct forward *f,
                                   const struct vector *norm,
                                   const struct kern_attention *attention);

/* Gives `attention` its cells if it needs any. If this layer is to choose them, it returns room for
 * the queries, with which lightning_choose must follow; otherwise NULL. */
float *lightning_attach(const struct lightning *l, struct forward *f, struct kern_select *select,
                        struct kern_attention *attention);
void lightning_choose(const struct lightning *l, const struct forward *f,
                      const struct kern_select *select, float *queries);

#endif
