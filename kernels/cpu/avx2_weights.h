/* A tile of quantized weights in AVX2 registers, and the moves that put it there.
 *
 * A tile is 8 groups, transposed: lane g of vector k has columns 4k to 4k + 3 of group g. Adding
 * the 8 products with a tile of activations then leaves each group's integer sum in its own lane,
 * with no horizontal step, and one conversion and one FMA serve 256 weights. */
#ifndef NTX_KERNELS_CPU_AVX2_WEIGHTS_H
#define NTX_KERNELS_CPU_AVX2_WEIGHTS_H

#include "kernels/cpu/avx2.h"

#ifdef __x86_64__
#include <string.h>

/* A weight is scales * q, with whatever its type's traits add. */
enum trait {
    OFFSETS = 1, /* + offsets */
    HALVES = 2,  /* q counts half_scales times */
    ZEROS = 4,   /* q stands for q - zeros; with HALVES */
    MINS = 8,    /* - min_scales * half_mins */
    SIGNED = 16, /* q may be negative */

    /* AVX2 wants one factor unsigned, which these give it more cheaply than a SIGNED q does. */
    SIGNS = 32, /* q is also `magnitudes` with the signs of `signs` */
    RAMP = 64,  /* q is also RAMP_START + RAMP_STEP * steps + byte `steps` of `rests` */

    /* A group's second half has second_scales; q stands for q - FP4_ZERO. With no other trait. */
    TWO_SCALES = 128,
};

enum { RAMP_START = -127, RAMP_STEP = 15 }; /* just below IQ4's levels */

/* Only what a kernel reads of this is ever computed. */
struct unpacked_weights {
    __m256i q[8], magnitudes[8], signs[8], steps[8], rests;
    __m256 scales, second_scales, offsets, min_scales;
    __m256i half_scales, zeros, half_mins; /* 16 bits for each half of a group */
};

AVX2_INLINE __m256i load(const void *from) {
    return _mm256_loadu_si256(from);
}

AVX2_INLINE __m256i load_pair(const uint8_t *low, const uint8_t *high) {
    return _mm256_loadu2_m128i((const void *)high, (const void *)low);
}

/* 16 bytes as 16-bit lanes. */
AVX2_INLINE __m256i load_widened(const uint8_t *from) {
    return _mm256_cvtepu8_epi16(_mm_loadu_si128((const void *)from));
}

AVX2_INLINE __m256i twice(__m128i half) {
    return _mm256_set_m128i(half, half);
}

AVX2_INLINE __m256i broadcast_word(const void *from) {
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

/* Lane g becomes nibble g of four bytes. */
AVX2_INLINE __m256i nibble_lanes(const uint8_t *from) {
    const __m256i shifts = _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28);
    return _mm256_and_si256(_mm256_srlv_epi32(broadcast_word(from), shifts), _mm256_set1_epi32(15));
}

/* Fills each lane with its byte i. */
AVX2_INLINE __m256i spread_byte(__m256i words, int i) {
    const __m256i first_bytes = twice(_mm_setr_epi32(0, 0x04040404, 0x08080808, 0x0c0c0c0c));
    return _mm256_shuffle_epi8(words, _mm256_add_epi8(first_bytes, _mm256_set1_epi8((char)i)));
}

/* Where a group has a bit for each column, those of vector k within their byte. */
AVX2_INLINE __m256i column_bits(int k) {
    return _mm256_set1_epi32((int)(0x08040201u << k % 2 * 4));
}

/* Where a column has a bit for each group, that of each lane. */
AVX2_INLINE __m256i group_bits(void) {
    return _mm256_sllv_epi32(_mm256_set1_epi8(1), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

/* Lane g is that of v[g]. */
AVX2_INLINE __m256i blend_words(const __m256i v[8]) {
    __m256i pairs[4];
    UNROLL
    for (size_t i = 0; i < 4; i++) pairs[i] = _mm256_blend_epi32(v[2 * i], v[2 * i + 1], 0xaa);
    return _mm256_blend_epi32(_mm256_blend_epi32(pairs[0], pairs[1], 0xcc),
                              _mm256_blend_epi32(pairs[2], pairs[3], 0xcc), 0xf0);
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
    __m256i words[TILE_GROUPS];
    UNROLL
    for (size_t g = 0; g < TILE_GROUPS; g++) words[g] = broadcast_word(block_at(b, g) + offset);
    return blend_words(words);
}

#endif
#endif
