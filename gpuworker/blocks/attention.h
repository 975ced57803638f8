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
};

/* The heads that the metadata gives, with nothing added. It also reads the model's RoPE. */
struct attention_shape attention_read(struct builder *b, enum rope_pairing pairing);

void add_attention(struct builder *b, uint32_t layer, const struct attention_shape *shape);

#endif
