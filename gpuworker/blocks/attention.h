/* Attention with grouped queries and RoPE, over all earlier tokens, over a sliding window, or over
 * those that an indexer chooses. */
#ifndef NTX_GPUWORKER_BLOCKS_ATTENTION_H
#define NTX_GPUWORKER_BLOCKS_ATTENTION_H

#include "gpuworker/model/builder.h"

struct attention_shape {
    uint32_t n_heads, n_kv_heads, head_size;
    float scale;            /* of the scores */
    uint32_t window_size;   /* or 0 */
    uint32_t n_best_blocks; /* that an indexer chooses, or 0 */
    bool is_gated;          /* each query is followed by a gate for its head's output */
    enum presence qkv_biases, output_bias, head_norms, sinks;
    bool norms_across_heads; /* one norm of all queries, and one of all keys */
    bool norms_values;    /* as in kern_attention; without attn_v, the values are then the keys */
    bool has_post_norm;   /* of the block's output */
    struct latent_shape { /* all 0, but for latent.h */
        uint32_t size, query_rank; /* the latter is 0 if queries come straight from the residual */
        uint32_t key_size, value_size; /* of a head, as the model was trained */
    } latent;
    struct lightning_shape { /* all 0, but for lightning.h and compressed.h */
        uint32_t n_heads, block_size, n_best;
        uint32_t chooser; /* the layer whose indexer chooses: the block's own, or an earlier one */
        float norm_eps;
    } lightning;
    struct output_groups { /* both 0, but for compressed.h */
        uint32_t count, rank;
    } groups;
};

/* The heads that the metadata gives, with nothing added. It also reads the model's RoPE. */
struct attention_shape attention_read(struct builder *b, enum rope_pairing pairing);

/* Likewise for one kind of layer in a model that has several, and without RoPE. A key's name ends
 * with `suffix`. */
struct attention_shape attention_read_heads(struct builder *b, uint32_t n_heads,
                                            uint32_t n_kv_heads, const char *suffix);

void add_attention(struct builder *b, uint32_t layer, const struct attention_shape *shape);

/* For other kinds of attention: a shape's part in block_ops, and the operation with no inputs or
 * outputs yet. */
void attention_raise_limits(const struct attention_shape *shape, struct kern_limits *limits);
uint32_t attention_add_state(const struct attention_shape *shape, struct state_layout *layout);
struct kern_attention attention_in(const struct attention_shape *shape, const struct forward *f,
                                   uint32_t slot);

/* No token has more whole blocks of that size, since no position is beyond its slot. */
uint32_t attention_count_blocks(const struct kern_attention *op, uint32_t block_size);

#endif
