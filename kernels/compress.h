/* A compressor makes one key of each block of tokens. kernels.h's rules hold.
 *
 * Each token leaves its values and gates in its slot, as halves. A block's key is, by channel, the
 * mean of the values under a softmax of gate + position_bias, and then it takes its form.
 *
 * The key goes into the slot of a token, so it depends only on the path to that token, and moves
 * and is shared like any other. That token comes `delay` after the block's last. Layers with
 * different delays can then share their rows, and no slot is wasted. Tokens that come sooner
 * compute the key for themselves, and leave it pending. */
#ifndef NTX_KERNELS_COMPRESS_H
#define NTX_KERNELS_COMPRESS_H

#include "kernels/path.h"
#include "kernels/turn.h"

enum { KERN_COMPRESS_MAX_INPUTS = 128 }; /* tokens that make one key */

struct kern_block_keys {
    uint32_t block_size, delay; /* the second is less than the first */
    const struct kern_span *spans;
    struct kern_rows rows[KERN_KEY_PLACES]; /* a pending key's cell is its token in the batch */
};

struct kern_compress {
    uint32_t n_tokens, size; /* of a key, at most KERN_MAX_HEAD_SIZE */
    /* A row of inputs is twice as wide. Its second half is for the token's own block, and its first
     * for the next. */
    uint32_t overlaps;
    const float *values, *gates; /* [n_tokens][width]. Without gates, it only leaves the values. */
    const float *position_bias;  /* [block_size][width] */

    /* Values, and then gates. With neither overlap nor delay, the keys may take their place. */
    struct kern_rows inputs;
    const struct kern_span *input_spans;
    const uint32_t *tables;

    struct kern_head_form form; /* its RoPE is for the start of each token's last whole block */
    struct kern_block_keys keys;
};

/* The rest is shared by the back ends. */

KERN_INLINE uint32_t block_n_whole(const struct kern_block_keys *keys, struct token_path path) {
    return (path.position + 1) / keys->block_size;
}

/* For kern_compressed_row. */
KERN_INLINE uint32_t block_key_cell(const struct kern_block_keys *keys, const uint32_t *tables,
                                    struct token_path path, uint32_t token, uint32_t block) {
    uint32_t position = (block + 1) * keys->block_size - 1 + keys->delay;
    if (position > path.position) return (KERN_KEY_PENDING + 1u) << KERN_CELL_BITS | token;
    return (KERN_KEY_STORED + 1u) << KERN_CELL_BITS | path_cell_at(tables, path, position);
}

KERN_INLINE uint32_t compress_width(const struct kern_compress *op) {
    return op->overlaps ? 2 * op->size : op->size;
}

/* The positions whose inputs make the key that the token computes; none if it computes none. */
struct compress_range {
    uint32_t first, end;
};

KERN_INLINE struct compress_range compress_range_of(const struct kern_compress *op,
                                                    struct token_path path) {
    uint32_t size = op->keys.block_size, lag = (path.position + 1) % size;
    uint32_t end = lag <= op->keys.delay ? path.position + 1 - lag : 0;
    uint32_t count = op->overlaps ? 2 * size : size;
    struct compress_range range = {end < count ? 0 : end - count, end};
    return range;
}

/* Where that position's share starts in a row of values, gates or position_bias. */
KERN_INLINE uint32_t compress_first_col(const struct kern_compress *op, struct compress_range range,
                                        uint32_t position) {
    return op->overlaps && position + op->keys.block_size >= range.end ? op->size : 0;
}

KERN_INLINE uint16_t *compress_inputs_at(const struct kern_compress *op, struct token_path path,
                                         uint32_t position) {
    return kern_row_at(&op->inputs, path_cell_at(op->tables, path, position));
}

KERN_INLINE uint16_t *compress_key_of(const struct kern_compress *op, uint32_t token) {
    struct token_path path = path_of(op->keys.spans, op->tables, token);
    uint32_t block = block_n_whole(&op->keys, path) - 1;
    return kern_compressed_row(op->keys.rows,
                               block_key_cell(&op->keys, op->tables, path, token, block));
}

#endif
