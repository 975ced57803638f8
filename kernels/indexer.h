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

/* A token, and the way to it from the start of its sequence. */
struct index_path {
    const struct kern_span *span;
    const uint32_t *mask; /* NULL in a chain, where slots are positions */
    uint32_t position;
};

KERN_INLINE uint32_t index_count_bits(uint32_t word) {
#ifdef __CUDA_ARCH__
    return __popc(word);
#else
    return (uint32_t)__builtin_popcount(word);
#endif
}

KERN_INLINE struct index_path index_path_of(const struct kern_indexer *op, uint32_t token) {
    const struct kern_span *span = op->spans;
    while (token >= span->first_token + span->n_tokens) span++;
    uint32_t i = token - span->first_token;
    struct index_path path = {span, NULL, span->first_slot + i};
    if (span->mask_words == 0) return path;

    path.mask = op->tables + span->masks_at + (size_t)i * span->mask_words;
    path.position = span->tree_slot - 1;
    for (uint32_t w = 0; w < span->mask_words; w++) path.position += index_count_bits(path.mask[w]);
    return path;
}

/* Of a position up to the token's own. In a tree, the nth bit that is set stands for depth n. */
KERN_INLINE uint32_t index_slot_at(struct index_path path, uint32_t position) {
    if (!path.mask || position < path.span->tree_slot) return position;
    uint32_t depth = position - path.span->tree_slot, w = 0;
    for (; depth >= index_count_bits(path.mask[w]); w++) depth -= index_count_bits(path.mask[w]);
    uint32_t word = path.mask[w];
    for (; depth > 0; depth--) word &= word - 1;
    return path.span->tree_slot + 32 * w + index_count_bits(~word & (word - 1));
}

KERN_INLINE uint32_t index_cell_at(const struct kern_indexer *op, struct index_path path,
                                   uint32_t position) {
    uint32_t slot = index_slot_at(path, position);
    return op->tables[path.span->pages_at + slot / KERN_PAGE_SLOTS] * KERN_PAGE_SLOTS +
           slot % KERN_PAGE_SLOTS;
}

KERN_INLINE uint16_t *index_key_at(const struct kern_indexer *op, struct index_path path,
                                   uint32_t position) {
    size_t cell = index_cell_at(op, path, position);
    return (uint16_t *)(op->keys.data + cell / KERN_PAGE_SLOTS * op->keys.stride_bytes) +
           cell % KERN_PAGE_SLOTS * KERN_INDEX_SIZE;
}

/* That position's row of k if it is in this batch, and so perhaps not stored yet; or NULL. */
KERN_INLINE const float *index_new_key_at(const struct kern_indexer *op, struct index_path path,
                                          uint32_t position) {
    uint32_t slot = index_slot_at(path, position);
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
