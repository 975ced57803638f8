/* Unpacks the types whose weights are points of a grid. A point is broadcast from memory and
 * blended into its lane: that takes no shuffle, and gather instructions are slow on many
 * processors. */
#ifndef NTX_KERNELS_CPU_AVX2_GRIDS_H
#define NTX_KERNELS_CPU_AVX2_GRIDS_H

#include "kernels/cpu/avx2_weights.h"

#ifdef __x86_64__
#include "shared/model/quant_codes.h"

/* A tile's indices into its grid, of `size` bytes each. Groups lie `stride` indices apart. */
struct points {
    const void *first;
    size_t size, stride;
};

AVX2_INLINE size_t point_at(struct points p, size_t g, size_t i) {
    size_t at = g * p.stride + i;
    return p.size == 1 ? ((const uint8_t *)p.first)[at] : ((const uint16_t *)p.first)[at];
}

/* Indices that were computed in vectors. Loading each is cheaper than extracting it, so the
 * compiler is made to forget what they are. */
struct wide_points {
    _Alignas(32) uint16_t indices[64];
};

AVX2_INLINE struct points stored(struct wide_points *wide, size_t n_points) {
    __asm__("" : "+m"(*wide));
    return (struct points){wide->indices, sizeof *wide->indices, n_points / TILE_GROUPS};
}

/* Index i is low[i] under field i of `high`, whose fields have 1 or 2 bits. Each 16-bit lane takes
 * the byte that holds its field, and a multiplication shifts that to bit 8. */
AVX2_INLINE struct points widen(const uint8_t *low, const uint8_t *high, size_t width,
                                struct wide_points *wide) {
    const __m256i bytes =
        width == 1
            ? _mm256_setr_epi64x(0, 0, 0x0001000100010001, 0x0001000100010001)
            : _mm256_setr_epi64x(0, 0x0001000100010001, 0x0002000200020002, 0x0003000300030003);
    const __m128i shifts = width == 1 ? _mm_setr_epi16(256, 128, 64, 32, 16, 8, 4, 2)
                                      : _mm_setr_epi16(256, 64, 16, 4, 256, 64, 16, 4);
    const __m256i alone = _mm256_or_si256(bytes, _mm256_set1_epi16(INT16_MIN));
    size_t n_points = 64 / width;
    UNROLL
    for (size_t at = 0; at < n_points; at += 16) {
        __m256i top = _mm256_shuffle_epi8(broadcast_word(high + at * width / 8), alone);
        top = _mm256_and_si256(_mm256_mullo_epi16(top, twice(shifts)),
                               _mm256_set1_epi16(width == 1 ? 0x100 : 0x300));
        _mm256_store_si256((__m256i *)(wide->indices + at),
                           _mm256_or_si256(load_widened(low + at), top));
    }
    return stored(wide, n_points);
}

AVX2_INLINE void look_up_fours(const uint32_t *grid, struct points p, struct unpacked_weights *w) {
    UNROLL
    for (size_t k = 0; k < 8; k++) {
        __m256i words[TILE_GROUPS];
        UNROLL
        for (size_t g = 0; g < TILE_GROUPS; g++)
            words[g] = broadcast_word(&grid[point_at(p, g, k)]);
        w->magnitudes[k] = blend_words(words);
    }
}

/* Point i of groups g, g + 1, g + 4 and g + 5. */
AVX2_INLINE __m256 four_eights(const uint64_t *grid, struct points p, size_t g, size_t i) {
    __m256i v[4];
    UNROLL
    for (size_t j = 0; j < 4; j++)
        v[j] = _mm256_set1_epi64x((int64_t)grid[point_at(p, g + j % 2 + j / 2 * 4, i)]);
    return _mm256_castsi256_ps(_mm256_blend_epi32(_mm256_blend_epi32(v[0], v[1], 0xcc),
                                                  _mm256_blend_epi32(v[2], v[3], 0xcc), 0xf0));
}

AVX2_INLINE void look_up_eights(const uint64_t *grid, struct points p, struct unpacked_weights *w) {
    UNROLL
    for (size_t i = 0; i < 4; i++) {
        __m256 a = four_eights(grid, p, 0, i), b = four_eights(grid, p, 2, i);
        w->magnitudes[2 * i] = _mm256_castps_si256(_mm256_shuffle_ps(a, b, 0x88));
        w->magnitudes[2 * i + 1] = _mm256_castps_si256(_mm256_shuffle_ps(a, b, 0xdd));
    }
}

/* Lane g of `bits` has the signs of group g. Any bit added to 127 makes a negative byte. */
AVX2_INLINE void apply_signs(__m256i bits, struct unpacked_weights *w) {
    UNROLL
    for (int k = 0; k < 8; k++) {
        __m256i own = _mm256_and_si256(spread_byte(bits, k / 2), column_bits(k));
        w->signs[k] = _mm256_add_epi8(own, _mm256_set1_epi8(127));
        w->q[k] = _mm256_sign_epi8(w->magnitudes[k], w->signs[k]);
    }
}

AVX2_INLINE __m256i add_eighth_signs(__m256i sevens) {
    const __m256i parities = twice(
        _mm_setr_epi8(0, -128, -128, 0, -128, 0, 0, -128, -128, 0, 0, -128, 0, -128, -128, 0));
    __m256i folded = mask_bytes(_mm256_xor_si256(sevens, _mm256_srli_epi16(sevens, 4)), 15);
    return _mm256_or_si256(sevens, _mm256_shuffle_epi8(parities, folded));
}

/* 2s + 1, times the block's scale, from lanes of 2s or 2s + 1. */
AVX2_INLINE __m256 odd_scales(__m256i doubled, __m256 scale) {
    __m256i odd = _mm256_or_si256(doubled, _mm256_set1_epi32(1));
    return _mm256_mul_ps(scale, _mm256_cvtepi32_ps(odd));
}

AVX2_INLINE __m256 divided(const uint16_t *scale, float divisor) {
    return _mm256_mul_ps(broadcast_half(scale), _mm256_set1_ps(1 / divisor));
}

/* Lane g of `words` has group g's scale over four sevens of signs. */
AVX2_INLINE void apply_xxs_words(__m256i words, __m256 scale, struct unpacked_weights *w) {
    __m256i pairs = _mm256_blend_epi16(words, _mm256_slli_epi32(words, 2), 0xaa);
    __m256i even = _mm256_and_si256(pairs, _mm256_set1_epi16(0x007f));
    __m256i odd = _mm256_and_si256(_mm256_slli_epi16(pairs, 1), _mm256_set1_epi16(0x7f00));
    apply_signs(add_eighth_signs(_mm256_or_si256(even, odd)), w);
    w->scales = odd_scales(_mm256_srli_epi32(words, 27), scale);
}

/* 2s + 1, from a nibble for each half of a group. */
AVX2_INLINE __m256i odd_half_scales(const uint8_t groups[8]) {
    __m256i both = _mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)groups));
    both = _mm256_or_si256(_mm256_slli_epi32(both, 1), _mm256_slli_epi32(both, 13));
    return _mm256_or_si256(_mm256_and_si256(both, _mm256_set1_epi16(30)), _mm256_set1_epi16(1));
}

/* Bits 8 to 10 of 16-bit lane 4j + i become field i of the j-th 16 bits at `from`. Fields have 3
 * bits, and lie 3 or 4 bits apart. As in `widen`, a multiplication shifts them. */
AVX2_INLINE __m256i spread_triples(const void *from, int stride) {
    const int64_t bytes = stride == 3 ? 0x0101010001000100 : 0x0101010101000100;
    const int64_t step = 0x0202020202020202;
    const __m128i shifts = stride == 3 ? _mm_setr_epi16(256, 32, 4, 128, 256, 32, 4, 128)
                                       : _mm_setr_epi16(256, 16, 256, 16, 256, 16, 256, 16);
    __m256i lanes = _mm256_shuffle_epi8(
        _mm256_broadcastq_epi64(_mm_loadl_epi64(from)),
        _mm256_setr_epi64x(bytes, bytes + step, bytes + 2 * step, bytes + 3 * step));
    return _mm256_and_si256(_mm256_mullo_epi16(lanes, twice(shifts)), _mm256_set1_epi16(0x700));
}

/* Leaves the points' levels in `magnitudes`. */
AVX2_INLINE void look_up_iq1(const uint8_t low[32], const void *high, int stride,
                             struct unpacked_weights *w) {
    struct wide_points wide;
    UNROLL
    for (size_t i = 0; i < 2; i++) {
        __m256i top = spread_triples((const uint8_t *)high + 8 * i, stride);
        _mm256_store_si256((__m256i *)wide.indices + i,
                           _mm256_or_si256(load_widened(low + 16 * i), top));
    }
    look_up_eights(iq1_grid, stored(&wide, 32), w);
}

AVX2_INLINE void unpack_iq1_s(const struct block_iq1_s *b, struct unpacked_weights *w) {
    look_up_iq1(b->points, b->high, 3, w);
    UNROLL
    for (int k = 0; k < 8; k++) w->q[k] = w->magnitudes[k];
    /* Widened with its sign, the bit that lowers a group is the one that a blend looks at. */
    __m256i high = _mm256_cvtepi16_epi32(_mm_loadu_si128((const void *)b->high));
    w->scales = odd_scales(_mm256_and_si256(_mm256_srli_epi32(high, 11), _mm256_set1_epi32(14)),
                           divided(&b->scale, 8));
    __m256 zeros =
        _mm256_blendv_ps(_mm256_set1_ps(-7), _mm256_set1_ps(-9), _mm256_castsi256_ps(high));
    w->offsets = _mm256_mul_ps(w->scales, zeros);
}

/* All points count as lowered, and those that are not get 2 added. */
AVX2_INLINE void unpack_iq1_m(const struct block_iq1_m *b, struct unpacked_weights *w) {
    look_up_iq1(b->points, b->high, 4, w);
    __m256i high = _mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)b->high));
    UNROLL
    for (int k = 0; k < 8; k++) {
        __m256i lowered = _mm256_srli_epi16(spread_byte(high, k / 4), k / 2 % 2 * 4 + 2);
        w->q[k] =
            _mm256_or_si256(w->magnitudes[k], _mm256_andnot_si256(lowered, _mm256_set1_epi8(2)));
    }
    uint16_t scale = quant_iq1_m_scale(b);
    w->scales = divided(&scale, 8);
    w->half_scales =
        _mm256_or_si256(_mm256_srli_epi16(spread_triples(b->groups, 3), 7), _mm256_set1_epi16(1));
    w->zeros = _mm256_set1_epi16(9);
}

AVX2_INLINE void unpack_iq2_xxs(const struct block_iq2_xxs *b, struct unpacked_weights *w) {
    __m256 words = _mm256_shuffle_ps(_mm256_castsi256_ps(load(b->groups)),
                                     _mm256_castsi256_ps(load(b->groups + 4)), 0xdd);
    look_up_eights(iq2_xxs_grid, (struct points){b->groups, 1, sizeof *b->groups}, w);
    apply_xxs_words(_mm256_permute4x64_epi64(_mm256_castps_si256(words), 0xd8),
                    divided(&b->scale, 8), w);
}

AVX2_INLINE void unpack_iq2_xs(const struct block_iq2_xs *b, struct unpacked_weights *w) {
    struct wide_points wide;
    __m256i sevens[2];
    UNROLL
    for (size_t i = 0; i < 2; i++) {
        __m256i points = load(b->points + 16 * i);
        _mm256_store_si256((__m256i *)wide.indices + i,
                           _mm256_and_si256(points, _mm256_set1_epi16(511)));
        sevens[i] = _mm256_srli_epi16(points, 9);
    }
    look_up_eights(iq2_xs_grid, stored(&wide, 32), w);
    apply_signs(
        add_eighth_signs(_mm256_permute4x64_epi64(_mm256_packus_epi16(sevens[0], sevens[1]), 0xd8)),
        w);
    w->scales = divided(&b->scale, 8);
    w->half_scales = odd_half_scales(b->groups);
}

AVX2_INLINE void unpack_iq2_s(const struct block_iq2_s *b, struct unpacked_weights *w) {
    struct wide_points wide;
    look_up_eights(iq2_s_grid, widen(b->points, b->high, 2, &wide), w);
    apply_signs(load(b->signs), w);
    w->scales = divided(&b->scale, 8);
    w->half_scales = odd_half_scales(b->groups);
}

AVX2_INLINE void unpack_iq3_xxs(const struct block_iq3_xxs *b, struct unpacked_weights *w) {
    look_up_fours(iq3_xxs_grid, (struct points){b->points, 1, 8}, w);
    apply_xxs_words(load(b->signs), divided(&b->scale, 4), w);
}

AVX2_INLINE void unpack_iq3_s(const struct block_iq3_s *b, struct unpacked_weights *w) {
    struct wide_points wide;
    look_up_fours(iq3_s_grid, widen(b->points, b->high, 1, &wide), w);
    apply_signs(load(b->signs), w);
    w->scales =
        odd_scales(_mm256_slli_epi32(nibble_lanes(b->groups), 1), broadcast_half(&b->scale));
}

#endif
#endif
