/* The indexer of sparse attention, which chooses the tokens that a token attends to. kernels.h's
 * rules hold.
 *
 * Positions come in blocks of four. A block's key is the mean of its tokens' keys, normed and then
 * turned to its first position. It scores the sum over a token's query heads of relu(q . key). The
 * token gets the best whole blocks, the earlier one in a tie, and the block that is not yet whole.
 *
 * Each slot of the KV cache has room for one key, in halves. A token leaves its own there, unless
 * it ends a block: then it leaves the block's. So a slot depends only on the path to its token, and
 * moves and is shared like any other key. */
#ifndef NTX_KERNELS_INDEXER_H
#define NTX_KERNELS_INDEXER_H

#include "kernels/delta_net.h"
#include "kernels/path.h"

enum {
    KERN_INDEX_HEADS = 4,
    KERN_INDEX_BLOCK = 4,
    KERN_INDEX_MAX_BEST = KERN_MAX_TOP,
};

struct kern_indexer {
    uint32_t n_tokens;
    float *q;                     /* [n_tokens][KERN_INDEX_HEADS][KERN_INDEX_SIZE]; overwritten */
    const float *k;               /* [n_tokens][KERN_INDEX_SIZE] */
    const float *q_norm, *k_norm; /* [KERN_INDEX_SIZE] */
    float norm_eps;

    /* As in kern_attention, with split pairs. The second is for the first position of each token's
     * block, and is read only for a token that ends one. */
    uint32_t n_rope_pairs;
    const float *rope, *block_rope;

    struct kern_frames keys; /* the layer's in each page: halves[slot][KERN_INDEX_SIZE] */
    uint32_t n_spans;
    const struct kern_span *spans;
    const uint32_t *tables;

    /* With `cells` NULL it only stores the keys, and needs none of these, nor q. */
    uint32_t n_best;   /* blocks for a token */
    uint32_t n_blocks; /* more than that, and no token has more whole blocks */
    uint32_t *cells;   /* for kern_attention, in rows of kern_index_row_size */
    void *scratch;
};

/* A count, the best blocks, and at most three more tokens. */
KERN_INLINE uint32_t kern_index_row_size(uint32_t n_best) {
    return KERN_INDEX_BLOCK * (n_best + 1);
}

/* The rest is shared by the back ends. */

KERN_INLINE uint16_t *index_key_at(const struct kern_indexer *op, struct token_path path,
                                   uint32_t position) {
    size_t cell = path_cell_at(op->tables, path, position);
    return (uint16_t *)(op->keys.data + cell / KERN_PAGE_SLOTS * op->keys.stride_bytes) +
           cell % KERN_PAGE_SLOTS * KERN_INDEX_SIZE;
}

/* That position's row of k if it is in this batch, and so perhaps not stored yet; or NULL. */
KERN_INLINE const float *index_new_key_at(const struct kern_indexer *op, struct token_path path,
                                          uint32_t position) {
    uint32_t slot = path_slot_at(path, position);
    if (slot < path.span->first_slot) return NULL;
    return op->k +
           (size_t)(path.span->first_token + slot - path.span->first_slot) * KERN_INDEX_SIZE;
}

/* Element d of a head after RoPE. `rope` is either table. */
KERN_INLINE float index_turn(const struct kern_indexer *op, const float *rope, size_t token,
                             const float *head, size_t d) {
    size_t n = op->n_rope_pairs;
    if (d >= 2 * n) return head[d];
    const float *turn = rope + 2 * (token * n + (d < n ? d : d - n));
    return head[d] * turn[0] + (d < n ? -head[d + n] : head[d - n]) * turn[1];
}

#endif
