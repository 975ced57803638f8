/* Quantized weights, unpacked into tiles in AVX2 registers.
 *
 * A tile is 8 groups, transposed: lane g of vector k has columns 4k to 4k + 3 of group g. Adding
 * the 8 products with a tile of activations then leaves each group's integer sum in its own lane,
 * with no horizontal step, and one conversion and one FMA serve 256 weights. */
#ifndef NTX_KERNELS_CPU_AVX2_UNPACK_H
#define NTX_KERNELS_CPU_AVX2_UNPACK_H

#include "kernels/cpu/avx2.h"

#ifdef __x86_64__
#include <string.h>

/* The body of a function that calls dot_type(type, dots) with the type as a constant. */
#define FOR_TYPE_OF(dots, dot_type)                                                                \
    switch ((dots)->type) {                                                                        \
    case QUANT_Q4_0: dot_type(QUANT_Q4_0, dots); break;                                            \
    case QUANT_Q4_1: dot_type(QUANT_Q4_1, dots); break;                                            \
    case QUANT_Q5_0: dot_type(QUANT_Q5_0, dots); break;                                            \
    case QUANT_Q5_1: dot_type(QUANT_Q5_1, dots); break;                                            \
    case QUANT_Q8_0: dot_type(QUANT_Q8_0, dots); break;                                            \
    case QUANT_Q4_K: dot_type(QUANT_Q4_K, dots); break;                                            \
    case QUANT_Q5_K: dot_type(QUANT_Q5_K, dots); break;                                            \
    default: dot_type(QUANT_Q6_K, dots);                                                           \
    }

/* A tile of weights, each of them scales * q + offsets. */
struct weights {
    __m256i q[8];
    __m256 scales, offsets;
    __m256i half_scales; /* Q6_K: a further 16-bit factor for each half of a group */
};

AVX2_INLINE __m256i load(const void *from) {
    return _mm256_loadu_si256(from);
}

AVX2_INLINE __m256i load_pair(const uint8_t *low, const uint8_t *high) {
    return _mm256_loadu2_m128i((const void *)high, (const void *)low);
}

AVX2_INLINE __m256i broadcast_word(const uint8_t *from) {
    int32_t word;
    memcpy(&word, from, sizeof word);
    return _mm256_set1_epi32(word);
}

AVX2_INLINE __m256 broadcast_half(const uint16_t *from) {
    return _mm256_cvtph_ps(_mm_set1_epi16((int16_t)*from));
}

AVX2_INLINE __m256i mask_bytes(__m256i bytes, int mask) {
    return _mm256_and_si256(bytes, _mm256_set1_epi8((char)mask));
}

/* Four vectors as two 4 x 4 matrices of words, side by side. */
AVX2_INLINE void transpose(__m256i v[4]) {
    __m256i a = _mm256_unpacklo_epi32(v[0], v[1]), b = _mm256_unpackhi_epi32(v[0], v[1]);
    __m256i c = _mm256_unpacklo_epi32(v[2], v[3]), d = _mm256_unpackhi_epi32(v[2], v[3]);
    v[0] = _mm256_unpacklo_epi64(a, c);
    v[1] = _mm256_unpackhi_epi64(a, c);
    v[2] = _mm256_unpacklo_epi64(b, d);
    v[3] = _mm256_unpackhi_epi64(b, d);
}

/* A tile's blocks of 32. Where a row ends early, its last block stands in for the missing ones, and
 * meets activations of zero. */
struct blocks {
    const uint8_t *first;
    size_t stride, count;
};

AVX2_INLINE const uint8_t *block_at(struct blocks b, size_t g) {
    return b.first + (g < b.count ? g : b.count - 1) * b.stride;
}

/* Lane g of v[k] becomes word k of the 16 bytes at `offset` in block g. */
AVX2_INLINE void gather_bytes(struct blocks b, size_t offset, __m256i v[4]) {
    UNROLL
    for (size_t g = 0; g < 4; g++)
        v[g] = load_pair(block_at(b, g) + offset, block_at(b, g + 4) + offset);
    transpose(v);
}

/* Lane g becomes the word at `offset` in block g. */
AVX2_INLINE __m256i gather_words(struct blocks b, size_t offset) {
    __m256i pairs[4];
    UNROLL
    for (size_t i = 0; i < 4; i++)
        pairs[i] = _mm256_blend_epi32(broadcast_word(block_at(b, 2 * i) + offset),
                                      broadcast_word(block_at(b, 2 * i + 1) + offset), 0xaa);
    return _mm256_blend_epi32(_mm256_blend_epi32(pairs[0], pairs[1], 0xcc),
                              _mm256_blend_epi32(pairs[2], pairs[3], 0xcc), 0xf0);
}

/* Takes each block's first two halves as its scale and offset. */
AVX2_INLINE void gather_scales(struct blocks b, struct weights *w) {
    const __m128i split = _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15);
    __m256i halves = _mm256_shuffle_epi8(gather_words(b, 0), _mm256_set_m128i(split, split));
    halves = _mm256_permute4x64_epi64(halves, 0xd8);
    w->scales = _mm256_cvtph_ps(_mm256_castsi256_si128(halves));
    w->offsets = _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1));
}

/* Adds 16 to the bytes of q in which `bits` has the bit of `mask`. */
AVX2_INLINE __m256i add_fifth_bits(__m256i q, __m256i bits, __m256i mask) {
    return _mm256_or_si256(q,
                           mask_bytes(_mm256_cmpeq_epi8(_mm256_and_si256(bits, mask), mask), 16));
}

/* Q4_0, Q4_1, Q5_0 and Q5_1 all end in their nibbles, after the fifth bits if there are any. */
AVX2_INLINE void unpack_nibbles(enum quant_type type, struct blocks b, struct weights *w) {
    gather_bytes(b, b.stride - 16, w->q);
    UNROLL
    for (int k = 0; k < 4; k++) {
        w->q[k + 4] = mask_bytes(_mm256_srli_epi16(w->q[k], 4), 15);
        w->q[k] = mask_bytes(w->q[k], 15);
    }
    if (type == QUANT_Q5_0 || type == QUANT_Q5_1) {
        const __m256i first_bytes = _mm256_setr_epi32(0, 0x04040404, 0x08080808, 0x0c0c0c0c, 0,
                                                      0x04040404, 0x08080808, 0x0c0c0c0c);
        __m256i high = gather_words(b, b.stride - 20);
        UNROLL
        for (int k = 0; k < 8; k++) {
            __m256i bits = _mm256_shuffle_epi8(_mm256_srli_epi32(high, k / 2 * 8), first_bytes);
            w->q[k] =
                add_fifth_bits(w->q[k], bits, _mm256_set1_epi32((int)(0x08040201u << k % 2 * 4)));
        }
    }
    gather_scales(b, w);
    if (type == QUANT_Q4_0) w->offsets = _mm256_mul_ps(w->scales, _mm256_set1_ps(-8));
    if (type == QUANT_Q5_0) w->offsets = _mm256_mul_ps(w->scales, _mm256_set1_ps(-16));
}

AVX2_INLINE void unpack_q8_0(struct blocks b, struct weights *w) {
    gather_bytes(b, offsetof(struct block_q8_0, q), w->q);
    gather_bytes(b, offsetof(struct block_q8_0, q) + 16, w->q + 4);
    gather_scales(b, w);
}

AVX2_INLINE __m256 bytes_to_floats(uint32_t first, uint32_t second) {
    __m128i bytes = _mm_cvtsi64_si128((int64_t)((uint64_t)second << 32 | first));
    return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(bytes));
}

/* quant_k_group for four groups at a time, on the integer units, which are otherwise idle. */
AVX2_INLINE void unpack_k_scales(const uint16_t *scale, const uint16_t *min_scale,
                                 const uint8_t groups[12], struct weights *w) {
    uint32_t words[3];
    memcpy(words, groups, sizeof words);
    uint32_t late_scales = (words[2] & 0x0f0f0f0f) | (words[0] >> 2 & 0x30303030);
    uint32_t late_mins = (words[2] >> 4 & 0x0f0f0f0f) | (words[1] >> 2 & 0x30303030);
    w->scales =
        _mm256_mul_ps(broadcast_half(scale), bytes_to_floats(words[0] & 0x3f3f3f3f, late_scales));
    w->offsets =
        _mm256_fnmadd_ps(broadcast_half(min_scale),
                         bytes_to_floats(words[1] & 0x3f3f3f3f, late_mins), _mm256_setzero_ps());
}

/* Two neighbouring groups share their bytes, so each word goes to two lanes. */
AVX2_INLINE void unpack_k_nibbles(const uint8_t *q, struct weights *w) {
    UNROLL
    for (size_t half = 0; half < 2; half++, q += 16) {
        __m256 a = _mm256_castsi256_ps(load_pair(q, q + 64)),
               b = _mm256_castsi256_ps(load_pair(q + 32, q + 96));
        __m256 words[4] = {_mm256_shuffle_ps(a, b, 0x00), _mm256_shuffle_ps(a, b, 0x55),
                           _mm256_shuffle_ps(a, b, 0xaa), _mm256_shuffle_ps(a, b, 0xff)};
        UNROLL
        for (size_t k = 0; k < 4; k++)
            w->q[4 * half + k] =
                mask_bytes(_mm256_srlv_epi32(_mm256_castps_si256(words[k]),
                                             _mm256_setr_epi32(0, 4, 0, 4, 0, 4, 0, 4)),
                           15);
    }
}

AVX2_INLINE void unpack_q4_k(const struct block_q4_k *b, struct weights *w) {
    unpack_k_nibbles(b->q, w);
    unpack_k_scales(&b->scale, &b->min_scale, b->groups, w);
}

AVX2_INLINE void unpack_q5_k(const struct block_q5_k *b, struct weights *w) {
    __m256i own_bit =
        _mm256_sllv_epi32(_mm256_set1_epi8(1), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
    unpack_k_nibbles(b->q, w);
    UNROLL
    for (size_t k = 0; k < 8; k++)
        w->q[k] = add_fifth_bits(w->q[k], broadcast_word(b->high + 4 * k), own_bit);
    unpack_k_scales(&b->scale, &b->min_scale, b->groups, w);
}

AVX2_INLINE __m256i join_six_bits(__m256i low, __m256i high) {
    return _mm256_or_si256(mask_bytes(low, 0x0f), mask_bytes(high, 0x30));
}

AVX2_INLINE void unpack_q6_k(const struct block_q6_k *b, struct weights *w) {
    UNROLL
    for (size_t half = 0; half < 2; half++) {
        const uint8_t *low = b->low + 16 * half, *high = b->high + 16 * half;
        __m256i even = load_pair(low, low + 64), odd = load_pair(low + 32, low + 96);
        __m256i top = load_pair(high, high + 32), *q = w->q + 4 * half;
        q[0] = join_six_bits(even, _mm256_slli_epi16(top, 4));
        q[1] = join_six_bits(odd, _mm256_slli_epi16(top, 2));
        q[2] = join_six_bits(_mm256_srli_epi16(even, 4), top);
        q[3] = join_six_bits(_mm256_srli_epi16(odd, 4), _mm256_srli_epi16(top, 2));
        transpose(q);
    }
    w->scales = broadcast_half(&b->scale);
    w->half_scales = _mm256_cvtepi8_epi16(_mm_loadu_si128((const void *)b->groups));
}

AVX2_INLINE size_t tile_bytes(enum quant_type type) {
    switch (type) {
    case QUANT_Q4_0: return TILE_GROUPS * sizeof(struct block_q4_0);
    case QUANT_Q4_1: return TILE_GROUPS * sizeof(struct block_q4_1);
    case QUANT_Q5_0: return TILE_GROUPS * sizeof(struct block_q5_0);
    case QUANT_Q5_1: return TILE_GROUPS * sizeof(struct block_q5_1);
    case QUANT_Q8_0: return TILE_GROUPS * sizeof(struct block_q8_0);
    case QUANT_Q4_K: return sizeof(struct block_q4_k);
    case QUANT_Q5_K: return sizeof(struct block_q5_k);
    default: return sizeof(struct block_q6_k);
    }
}

AVX2_INLINE void unpack(enum quant_type type, const void *tile, size_t n_groups,
                        struct weights *w) {
    struct blocks blocks = {tile, tile_bytes(type) / TILE_GROUPS, n_groups};
    switch (type) {
    case QUANT_Q8_0: unpack_q8_0(blocks, w); break;
    case QUANT_Q4_K: unpack_q4_k(tile, w); break;
    case QUANT_Q5_K: unpack_q5_k(tile, w); break;
    case QUANT_Q6_K: unpack_q6_k(tile, w); break;
    default: unpack_nibbles(type, blocks, w);
    }
}

AVX2_INLINE void prefetch_tile(enum quant_type type, const struct dots *d, const uint8_t *tile) {
    const uint8_t *next = (const uint8_t *)d->next + (tile - (const uint8_t *)d->rows);
    UNROLL
    for (size_t at = 0; at < tile_bytes(type); at += CACHE_LINE) __builtin_prefetch(next + at);
}

#endif
#endif
