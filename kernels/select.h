/* Lists the cells that each token attends to, with DeepSeek's lightning indexer (arXiv:2512.02556).
 * kernels.h's rules hold.
 *
 * A whole block scores the sum over the token's heads of weight * relu(q . key). The token's list
 * has the best blocks in the order of their positions, the earlier one winning a tie, and then the
 * nearest tokens. Without a window, a block stands for its tokens, and the nearest are those of the
 * block that is not yet whole. With one, it stands for its compressed key. */
#ifndef NTX_KERNELS_SELECT_H
#define NTX_KERNELS_SELECT_H

#include "kernels/compress.h"

enum { KERN_SELECT_MAX_HEADS = 64, KERN_SELECT_MAX_BEST = 2048 };

struct kern_select {
    uint32_t n_tokens, n_heads;
    const float *q;       /* [n_tokens][n_heads][KERN_INDEX_SIZE], or NULL to take every block */
    const float *weights; /* [n_tokens][n_heads] */
    struct kern_block_keys keys; /* of KERN_INDEX_SIZE; their rows are read only with q */
    const uint32_t *tables;
    uint32_t n_blocks; /* no token has more whole ones */
    uint32_t n_best;   /* without q, n_blocks */

    uint32_t window_size;                /* or 0 */
    const struct kern_span *token_spans; /* of the cache that holds the tokens' own keys */
    uint32_t *cells;                     /* for kern_attention, in rows of kern_select_row_size */
    void *scratch;
};

KERN_INLINE uint32_t select_block_cells(const struct kern_select *op) {
    return op->window_size ? 1 : op->keys.block_size;
}

KERN_INLINE uint32_t kern_select_row_size(const struct kern_select *op) {
    uint32_t n_nearest = op->window_size ? op->window_size : op->keys.block_size - 1;
    return 1 + op->n_best * select_block_cells(op) + n_nearest;
}

/* The rest is shared by the back ends. */

/* One token's list. */
struct select_list {
    uint32_t token, n_whole, n_chosen, n_nearest;
    struct token_path to_keys, to_tokens;
    uint32_t *row;
};

KERN_INLINE struct select_list select_list_of(const struct kern_select *op, uint32_t token) {
    struct token_path path = path_of(op->keys.spans, op->tables, token);
    uint32_t n_whole = block_n_whole(&op->keys, path), n_nearest = path.position + 1;
    if (!op->window_size) n_nearest %= op->keys.block_size;
    if (op->window_size && n_nearest > op->window_size) n_nearest = op->window_size;
    struct select_list list = {token,
                               n_whole,
                               n_whole < op->n_best ? n_whole : op->n_best,
                               n_nearest,
                               path,
                               path_of(op->token_spans, op->tables, token),
                               op->cells + (size_t)token * kern_select_row_size(op)};
    return list;
}

KERN_INLINE const uint16_t *select_key_of(const struct kern_select *op,
                                          const struct select_list *list, uint32_t block) {
    return kern_compressed_row(
        op->keys.rows, block_key_cell(&op->keys, op->tables, list->to_keys, list->token, block));
}

/* `place` counts among the chosen. */
KERN_INLINE void select_put_block(const struct kern_select *op, const struct select_list *list,
                                  uint32_t place, uint32_t block) {
    uint32_t count = select_block_cells(op), *cells = list->row + 1 + (size_t)place * count;
    if (op->window_size)
        *cells = block_key_cell(&op->keys, op->tables, list->to_keys, list->token, block);
    for (uint32_t i = 0; !op->window_size && i < count; i++)
        cells[i] = path_cell_at(op->tables, list->to_tokens, block * count + i);
}

/* The nearest tokens from `first` on, in steps; and with the first of them, the count. */
KERN_INLINE void select_put_nearest(const struct kern_select *op, const struct select_list *list,
                                    uint32_t first, uint32_t step) {
    uint32_t n_before = list->n_chosen * select_block_cells(op);
    uint32_t start = list->to_tokens.position + 1 - list->n_nearest;
    for (uint32_t i = first; i < list->n_nearest; i += step)
        list->row[1 + n_before + i] = path_cell_at(op->tables, list->to_tokens, start + i);
    if (first == 0) list->row[0] = n_before + list->n_nearest;
}

#endif
