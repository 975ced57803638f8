/* A token, and the way to it from the start of its sequence. */
#ifndef NTX_KERNELS_PATH_H
#define NTX_KERNELS_PATH_H

#include "kernels/kernels.h"

struct token_path {
    const struct kern_span *span;
    const uint32_t *mask; /* NULL in a chain, where slots are positions */
    uint32_t position;
};

KERN_INLINE uint32_t path_count_bits(uint32_t word) {
#ifdef __CUDA_ARCH__
    return __popc(word);
#else
    return (uint32_t)__builtin_popcount(word);
#endif
}

/* `token` counts from the start of the batch. */
KERN_INLINE struct token_path path_of(const struct kern_span *span, const uint32_t *tables,
                                      uint32_t token) {
    while (token >= span->first_token + span->n_tokens) span++;
    uint32_t i = token - span->first_token;
    struct token_path path = {span, NULL, span->first_slot + i};
    if (span->mask_words == 0) return path;

    path.mask = tables + span->masks_at + (size_t)i * span->mask_words;
    path.position = span->tree_slot - 1;
    for (uint32_t w = 0; w < span->mask_words; w++) path.position += path_count_bits(path.mask[w]);
    return path;
}

/* Of a position up to the token's own. In a tree, the nth bit that is set stands for depth n. */
KERN_INLINE uint32_t path_slot_at(struct token_path path, uint32_t position) {
    if (!path.mask || position < path.span->tree_slot) return position;
    uint32_t depth = position - path.span->tree_slot, w = 0;
    for (; depth >= path_count_bits(path.mask[w]); w++) depth -= path_count_bits(path.mask[w]);
    uint32_t word = path.mask[w];
    for (; depth > 0; depth--) word &= word - 1;
    return path.span->tree_slot + 32 * w + path_count_bits(~word & (word - 1));
}

KERN_INLINE uint32_t path_cell_at(const uint32_t *tables, struct token_path path,
                                  uint32_t position) {
    uint32_t slot = path_slot_at(path, position);
    return tables[path.span->pages_at + slot / KERN_PAGE_SLOTS] * KERN_PAGE_SLOTS +
           slot % KERN_PAGE_SLOTS;
}

#endif
