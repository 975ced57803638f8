/* Unpacks a tile of each quantized type. */
#ifndef NTX_KERNELS_CPU_AVX2_UNPACK_H
#define NTX_KERNELS_CPU_AVX2_UNPACK_H

#include "kernels/cpu/avx2_grids.h"

#ifdef __x86_64__

/* X(type, its block, blocks in a tile, the largest q, magnitude or rest, traits) */
#define EACH_TYPE(X)                                                                               \
    X(QUANT_Q4_0, block_q4_0, 8, 15, OFFSETS)                                                      \
    X(QUANT_Q4_1, block_q4_1, 8, 15, OFFSETS)                                                      \
    X(QUANT_Q5_0, block_q5_0, 8, 31, OFFSETS)                                                      \
    X(QUANT_Q5_1, block_q5_1, 8, 31, OFFSETS)                                                      \
    X(QUANT_Q8_0, block_q8_0, 8, 128, SIGNED)                                                      \
    X(QUANT_MXFP4, block_mxfp4, 8, 24, OFFSETS)                                                    \
    X(QUANT_NVFP4, block_nvfp4, 4, 24, TWO_SCALES)                                                 \
    X(QUANT_IQ4_NL, block_iq4_nl, 8, 18, SIGNED | RAMP)                                            \
    X(QUANT_IQ4_XS, block_iq4_xs, 1, 18, SIGNED | RAMP)                                            \
    X(QUANT_Q2_0, block_q2_0, 4, 3, OFFSETS)                                                       \
    X(QUANT_Q2_K, block_q2_k, 1, 12, HALVES | MINS)                                                \
    X(QUANT_Q3_K, block_q3_k, 1, 28, HALVES | ZEROS)                                               \
    X(QUANT_Q4_K, block_q4_k, 1, 15, OFFSETS)                                                      \
    X(QUANT_Q5_K, block_q5_k, 1, 31, OFFSETS)                                                      \
    X(QUANT_Q6_K, block_q6_k, 1, 63, HALVES | ZEROS)                                               \
    X(QUANT_IQ1_S, block_iq1_s, 1, 16, OFFSETS)                                                    \
    X(QUANT_IQ1_M, block_iq1_m, 1, 18, HALVES | ZEROS)                                             \
    X(QUANT_IQ2_XXS, block_iq2_xxs, 1, 43, SIGNED | SIGNS)                                         \
    X(QUANT_IQ2_XS, block_iq2_xs, 1, 43, SIGNED | SIGNS | HALVES)                                  \
    X(QUANT_IQ2_S, block_iq2_s, 1, 43, SIGNED | SIGNS | HALVES)                                    \
    X(QUANT_IQ3_XXS, block_iq3_xxs, 1, 62, SIGNED | SIGNS)                                         \
    X(QUANT_IQ3_S, block_iq3_s, 1, 15, SIGNED | SIGNS)

/* A type as the kernels see it. It is always a constant, which picks their branches. */
struct form {
    enum quant_type type;
    size_t tile_bytes, n_blocks;
    int largest, traits;
};

#define FORM(type, block, n_blocks, largest, traits)                                               \
    ((struct form){type, (n_blocks) * sizeof(struct block), n_blocks, largest, traits})

/* Blocks of 18 bytes: the half that begins block g is half g of the 16 bytes at 16g. */
AVX2_INLINE __m256 diagonal_scales(const uint8_t *first) {
    __m256i words =
        _mm256_blend_epi32(_mm256_blend_epi32(load(first), load(first + 32), 0x22),
                           _mm256_blend_epi32(load(first + 64), load(first + 96), 0x88), 0xcc);
    return _mm256_cvtph_ps(
        _mm_blend_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1), 0xaa));
}

/* Takes each block's first two halves as its scale and offset. */
AVX2_INLINE void gather_scales(struct blocks b, struct unpacked_weights *w) {
    if (b.stride == 18 && b.count >= TILE_GROUPS) {
        w->scales = diagonal_scales(b.first);
        return;
    }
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

/* Blocks of 32 end in their nibbles. */
AVX2_INLINE void gather_nibbles(struct blocks b, struct unpacked_weights *w) {
    gather_bytes(b, b.stride - 16, w->q);
    UNROLL
    for (int k = 0; k < 4; k++) {
        w->q[k + 4] = mask_bytes(_mm256_srli_epi16(w->q[k], 4), 15);
        w->q[k] = mask_bytes(w->q[k], 15);
    }
}

/* Q4_0, Q4_1, Q5_0 and Q5_1. Fifth bits come just before the nibbles. */
AVX2_INLINE void unpack_nibbles(enum quant_type type, struct blocks b, struct unpacked_weights *w) {
    gather_nibbles(b, w);
    if (type == QUANT_Q5_0 || type == QUANT_Q5_1) {
        __m256i high = gather_words(b, b.stride - 20);
        UNROLL
        for (int k = 0; k < 8; k++)
            w->q[k] = add_fifth_bits(w->q[k], spread_byte(high, k / 2), column_bits(k));
    }
    gather_scales(b, w);
    if (type == QUANT_Q4_0) w->offsets = _mm256_mul_ps(w->scales, _mm256_set1_ps(-8));
    if (type == QUANT_Q5_0) w->offsets = _mm256_mul_ps(w->scales, _mm256_set1_ps(-16));
}

AVX2_INLINE void unpack_q8_0(struct blocks b, struct unpacked_weights *w) {
    gather_bytes(b, offsetof(struct block_q8_0, q), w->q);
    gather_bytes(b, offsetof(struct block_q8_0, q) + 16, w->q + 4);
    gather_scales(b, w);
}

enum { FP4_ZERO = 12 }; /* added to the levels, so that they need no signs */

AVX2_INLINE __m256i fp4_levels(__m256i nibbles) {
    const __m128i levels = _mm_add_epi8(_mm_setr_epi8(MXFP4_LEVELS), _mm_set1_epi8(FP4_ZERO));
    return _mm256_shuffle_epi8(twice(levels), nibbles);
}

/* Subnormal scales, which are slow, count as zero. */
AVX2_INLINE void unpack_mxfp4(struct blocks b, struct unpacked_weights *w) {
    gather_nibbles(b, w);
    UNROLL
    for (int k = 0; k < 8; k++) w->q[k] = fp4_levels(w->q[k]);
    __m256i exponents = _mm256_subs_epu8(gather_words(b, 0), _mm256_set1_epi32(-255));
    w->scales = _mm256_castsi256_ps(_mm256_slli_epi32(exponents, 23));
    w->offsets = _mm256_mul_ps(w->scales, _mm256_set1_ps(-FP4_ZERO));
}

/* From the low 8 bytes, as in quant_groups.c. */
AVX2_INLINE __m256 nvfp4_scales(__m128i bytes) {
    __m128i halves = _mm_slli_epi16(_mm_cvtepu8_epi16(bytes), 7);
    return _mm256_mul_ps(_mm256_cvtph_ps(halves), _mm256_set1_ps(128));
}

/* Here a block is two groups, whose words 0 and 1 hold the first half. */
AVX2_INLINE void unpack_nvfp4(struct blocks b, struct unpacked_weights *w) {
    const size_t at = offsetof(struct block_nvfp4, q);
    __m256i words[4];
    int32_t scales[4];
    UNROLL
    for (size_t g = 0; g < 4; g++) {
        words[g] = load_pair(block_at(b, g / 2) + at + g % 2 * 16,
                             block_at(b, g / 2 + 2) + at + g % 2 * 16);
        memcpy(&scales[g], block_at(b, g), sizeof *scales);
    }
    transpose(words);
    UNROLL
    for (int k = 0; k < 8; k++)
        w->q[k] =
            fp4_levels(mask_bytes(_mm256_srli_epi16(words[k / 4 * 2 + k % 2], k / 2 % 2 * 4), 15));

    const __m128i by_half = _mm_setr_epi8(0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15);
    const __m128i nan = _mm_set1_epi8(127);
    __m128i bytes =
        _mm_shuffle_epi8(_mm_setr_epi32(scales[0], scales[1], scales[2], scales[3]), by_half);
    bytes = _mm_andnot_si128(_mm_cmpeq_epi8(bytes, nan), _mm_and_si128(bytes, nan));
    w->scales = nvfp4_scales(bytes);
    w->second_scales = nvfp4_scales(_mm_unpackhi_epi64(bytes, bytes));
}

/* IQ4's levels rise nearly evenly, so a nibble is itself the number of steps. */
AVX2_INLINE void look_up_iq4(struct blocks b, struct unpacked_weights *w) {
    const __m128i levels = _mm_setr_epi8(IQ4_LEVELS);
    const __m128i ramp =
        _mm_setr_epi8(-127, -112, -97, -82, -67, -52, -37, -22, -7, 8, 23, 38, 53, 68, 83, 98);
    gather_nibbles(b, w);
    UNROLL
    for (int k = 0; k < 8; k++) {
        w->steps[k] = w->q[k];
        w->q[k] = _mm256_shuffle_epi8(twice(levels), w->steps[k]);
    }
    w->rests = twice(_mm_sub_epi8(levels, ramp));
}

AVX2_INLINE void unpack_iq4_nl(struct blocks b, struct unpacked_weights *w) {
    look_up_iq4(b, w);
    gather_scales(b, w);
}

AVX2_INLINE void unpack_iq4_xs(const struct block_iq4_xs *b, struct unpacked_weights *w) {
    look_up_iq4((struct blocks){b->q, 16, TILE_GROUPS}, w);
    /* groups_high is the upper half of the block's first word. */
    __m256i high =
        _mm256_srlv_epi32(broadcast_word(b), _mm256_setr_epi32(12, 14, 16, 18, 20, 22, 24, 26));
    __m256i groups =
        _mm256_or_si256(nibble_lanes(b->groups), _mm256_and_si256(high, _mm256_set1_epi32(0x30)));
    w->scales = _mm256_mul_ps(broadcast_half(&b->scale),
                              _mm256_cvtepi32_ps(_mm256_sub_epi32(groups, _mm256_set1_epi32(32))));
}

/* Lane g of q[k] becomes the four pairs of bits in byte k of lane g of `words`. */
AVX2_INLINE void spread_pairs(__m256i words, __m256i q[4]) {
    const __m128i by_byte = _mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    __m256i bytes = _mm256_shuffle_epi8(words, twice(by_byte)), pairs[4];
    UNROLL
    for (int j = 0; j < 4; j++) pairs[j] = mask_bytes(_mm256_srli_epi16(bytes, 2 * j), 3);
    __m256i a = _mm256_unpacklo_epi8(pairs[0], pairs[1]),
            b = _mm256_unpacklo_epi8(pairs[2], pairs[3]);
    __m256i c = _mm256_unpackhi_epi8(pairs[0], pairs[1]),
            d = _mm256_unpackhi_epi8(pairs[2], pairs[3]);
    q[0] = _mm256_unpacklo_epi16(a, b);
    q[1] = _mm256_unpackhi_epi16(a, b);
    q[2] = _mm256_unpacklo_epi16(c, d);
    q[3] = _mm256_unpackhi_epi16(c, d);
}

/* Here a block is two groups, of two words each. Lane g of words[h] becomes word h of group g. */
AVX2_INLINE void gather_q2_0(struct blocks b, __m256i words[2], struct unpacked_weights *w) {
    const struct block_q2_0 *each[4];
    UNROLL
    for (size_t i = 0; i < 4; i++) each[i] = (const void *)block_at(b, i);
    __m256 even = _mm256_castsi256_ps(load_pair(each[0]->q, each[2]->q));
    __m256 odd = _mm256_castsi256_ps(load_pair(each[1]->q, each[3]->q));
    words[0] = _mm256_castps_si256(_mm256_shuffle_ps(even, odd, 0x88));
    words[1] = _mm256_castps_si256(_mm256_shuffle_ps(even, odd, 0xdd));

    /* Block i's scale begins word i of loads[i]. A missing block's is 0. */
    __m128i loads[4];
    UNROLL
    for (size_t i = 0; i < 4; i++)
        loads[i] = i < b.count ? _mm_loadu_si128((const void *)((const uint8_t *)each[i] - 4 * i))
                               : _mm_setzero_si128();
    __m128i scales = _mm_blend_epi32(_mm_blend_epi32(loads[0], loads[1], 2),
                                     _mm_blend_epi32(loads[2], loads[3], 8), 12);
    scales =
        _mm_shuffle_epi8(scales, _mm_setr_epi32(0x01000100, 0x05040504, 0x09080908, 0x0d0c0d0c));
    w->scales = _mm256_cvtph_ps(scales);
    w->offsets = _mm256_sub_ps(_mm256_setzero_ps(), w->scales);
}

AVX2_INLINE void unpack_q2_0(struct blocks b, struct unpacked_weights *w) {
    __m256i words[2];
    gather_q2_0(b, words, w);
    spread_pairs(words[0], w->q);
    spread_pairs(words[1], w->q + 4);
}

/* Putting Q2_0's bits in the order of x takes longer than reading them from RAM. So for one token,
 * x is put in their order, once for all rows: byte b of a lane of planes[4h + j] is that group's
 * column 16h + 4b + j. The integer sums are the same, and so are all bits of the result. */
enum { MAX_PLANE_TILES = 64 };

AVX2_INLINE void make_planes(const struct tile *x, __m256i planes[8]) {
    UNROLL
    for (size_t h = 0; h < 2; h++) {
        const int8_t *q = x->q + 128 * h;
        __m256i a = _mm256_unpacklo_epi8(load(q), load(q + 32)),
                b = _mm256_unpacklo_epi8(load(q + 64), load(q + 96));
        __m256i c = _mm256_unpackhi_epi8(load(q), load(q + 32)),
                d = _mm256_unpackhi_epi8(load(q + 64), load(q + 96));
        __m256i *v = planes + 4 * h;
        v[0] = _mm256_unpacklo_epi16(a, b);
        v[1] = _mm256_unpackhi_epi16(a, b);
        v[2] = _mm256_unpacklo_epi16(c, d);
        v[3] = _mm256_unpackhi_epi16(c, d);
        transpose(v);
    }
}

static inline bool takes_planes(const struct dots *d) {
    return d->type == QUANT_Q2_0 && d->n_tokens == 1 && d->n_cols <= MAX_PLANE_TILES * TILE_COLS;
}

/* Each half of words[k] becomes word k of that half of a, twice, and then that of b, twice. */
AVX2_INLINE void pair_words(__m256i a, __m256i b, __m256i words[4]) {
    __m256 first = _mm256_castsi256_ps(a), second = _mm256_castsi256_ps(b);
    words[0] = _mm256_castps_si256(_mm256_shuffle_ps(first, second, 0x00));
    words[1] = _mm256_castps_si256(_mm256_shuffle_ps(first, second, 0x55));
    words[2] = _mm256_castps_si256(_mm256_shuffle_ps(first, second, 0xaa));
    words[3] = _mm256_castps_si256(_mm256_shuffle_ps(first, second, 0xff));
}

/* Lanes of `even` for the even groups and of `odd` for the others. */
AVX2_INLINE __m256i alternate(uint32_t even, uint32_t odd) {
    return _mm256_set1_epi64x((int64_t)((uint64_t)odd << 32 | even));
}

/* Four groups share their bytes. Those of odd groups are not shifted all the way down, so their q
 * is 4 times too large and their scale makes up for it. */
AVX2_INLINE void unpack_bit_pairs(const uint8_t *q, const uint16_t *scale,
                                  struct unpacked_weights *w) {
    UNROLL
    for (size_t half = 0; half < 2; half++, q += 16) {
        __m256i bytes = load_pair(q, q + 32), words[4];
        pair_words(bytes, _mm256_srli_epi16(bytes, 4), words);
        UNROLL
        for (size_t k = 0; k < 4; k++)
            w->q[4 * half + k] = _mm256_and_si256(words[k], alternate(0x03030303, 0x0c0c0c0c));
    }
    w->scales =
        _mm256_mul_ps(broadcast_half(scale), _mm256_setr_ps(1, .25f, 1, .25f, 1, .25f, 1, .25f));
}

AVX2_INLINE void unpack_q2_k(const struct block_q2_k *b, struct unpacked_weights *w) {
    unpack_bit_pairs(b->q, &b->scale, w);
    __m256i groups = load_widened(b->groups);
    w->half_scales = mask_bytes(groups, 15);
    w->half_mins = _mm256_srli_epi16(groups, 4);
    w->min_scales = broadcast_half(&b->min_scale);
}

AVX2_INLINE __m256i unpack_q3_k_scales(const uint8_t groups[12]) {
    __m128i low = _mm_broadcastq_epi64(_mm_loadl_epi64((const void *)groups));
    __m128i high = _mm256_castsi256_si128(broadcast_word(groups + 8));
    low = _mm_and_si128(_mm_srlv_epi32(low, _mm_setr_epi32(0, 0, 4, 4)), _mm_set1_epi8(15));
    high = _mm_and_si128(_mm_srlv_epi32(high, _mm_setr_epi32(0, 2, 4, 6)), _mm_set1_epi8(3));
    high =
        _mm_shuffle_epi8(_mm_setr_epi8(-32, -16, 0, 16, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0), high);
    return _mm256_cvtepi8_epi16(_mm_add_epi8(low, high));
}

AVX2_INLINE void unpack_q3_k(const struct block_q3_k *b, struct unpacked_weights *w) {
    /* What the third bit is worth, negated for the group whose bit is a byte's sign. */
    const __m256i worth = _mm256_sign_epi8(alternate(0x04040404, 0x10101010), group_bits());
    unpack_bit_pairs(b->q, &b->scale, w);
    UNROLL
    for (size_t k = 0; k < 8; k++) {
        __m256i own = _mm256_and_si256(broadcast_word(b->high + 4 * k), group_bits());
        w->q[k] = _mm256_or_si256(w->q[k], _mm256_sign_epi8(worth, own));
    }
    w->half_scales = unpack_q3_k_scales(b->groups);
    w->zeros = alternate(0x00040004, 0x00100010);
}

AVX2_INLINE __m256 bytes_to_floats(uint32_t first, uint32_t second) {
    __m128i bytes = _mm_cvtsi64_si128((int64_t)((uint64_t)second << 32 | first));
    return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(bytes));
}

/* quant_k_group for four groups at a time, on the integer units, which are otherwise idle. */
AVX2_INLINE void unpack_k_scales(const uint16_t *scale, const uint16_t *min_scale,
                                 const uint8_t groups[12], struct unpacked_weights *w) {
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
AVX2_INLINE void unpack_k_nibbles(const uint8_t *q, struct unpacked_weights *w) {
    UNROLL
    for (size_t half = 0; half < 2; half++, q += 16) {
        __m256i words[4];
        pair_words(load_pair(q, q + 64), load_pair(q + 32, q + 96), words);
        UNROLL
        for (size_t k = 0; k < 4; k++)
            w->q[4 * half + k] = mask_bytes(_mm256_srlv_epi32(words[k], alternate(0, 4)), 15);
    }
}

AVX2_INLINE void unpack_q4_k(const struct block_q4_k *b, struct unpacked_weights *w) {
    unpack_k_nibbles(b->q, w);
    unpack_k_scales(&b->scale, &b->min_scale, b->groups, w);
}

AVX2_INLINE void unpack_q5_k(const struct block_q5_k *b, struct unpacked_weights *w) {
    unpack_k_nibbles(b->q, w);
    UNROLL
    for (size_t k = 0; k < 8; k++)
        w->q[k] = add_fifth_bits(w->q[k], broadcast_word(b->high + 4 * k), group_bits());
    unpack_k_scales(&b->scale, &b->min_scale, b->groups, w);
}

AVX2_INLINE __m256i join_six_bits(__m256i low, __m256i high) {
    return _mm256_or_si256(mask_bytes(low, 0x0f), mask_bytes(high, 0x30));
}

AVX2_INLINE void unpack_q6_k(const struct block_q6_k *b, struct unpacked_weights *w) {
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
    w->zeros = _mm256_set1_epi16(32);
}

AVX2_INLINE void unpack(struct form f, const void *tile, size_t n_groups,
                        struct unpacked_weights *w) {
    struct blocks blocks = {tile, f.tile_bytes / TILE_GROUPS, n_groups};
    switch (f.type) {
    case QUANT_Q8_0: unpack_q8_0(blocks, w); break;
    case QUANT_MXFP4: unpack_mxfp4(blocks, w); break;
    case QUANT_NVFP4:
        unpack_nvfp4((struct blocks){tile, sizeof(struct block_nvfp4), n_groups / 2}, w);
        break;
    case QUANT_IQ4_NL: unpack_iq4_nl(blocks, w); break;
    case QUANT_IQ4_XS: unpack_iq4_xs(tile, w); break;
    case QUANT_Q2_0:
        unpack_q2_0((struct blocks){tile, sizeof(struct block_q2_0), n_groups / 2}, w);
        break;
    case QUANT_Q2_K: unpack_q2_k(tile, w); break;
    case QUANT_Q3_K: unpack_q3_k(tile, w); break;
    case QUANT_Q4_K: unpack_q4_k(tile, w); break;
    case QUANT_Q5_K: unpack_q5_k(tile, w); break;
    case QUANT_Q6_K: unpack_q6_k(tile, w); break;
    case QUANT_IQ1_S: unpack_iq1_s(tile, w); break;
    case QUANT_IQ1_M: unpack_iq1_m(tile, w); break;
    case QUANT_IQ2_XXS: unpack_iq2_xxs(tile, w); break;
    case QUANT_IQ2_XS: unpack_iq2_xs(tile, w); break;
    case QUANT_IQ2_S: unpack_iq2_s(tile, w); break;
    case QUANT_IQ3_XXS: unpack_iq3_xxs(tile, w); break;
    case QUANT_IQ3_S: unpack_iq3_s(tile, w); break;
    default: unpack_nibbles(f.type, blocks, w);
    }
}

/* With ZEROS: what the sum of x over each half of a group adds to the integer total. */
AVX2_INLINE __m256i zero_factors(const struct unpacked_weights *w) {
    return _mm256_mullo_epi16(w->half_scales, _mm256_sub_epi16(_mm256_setzero_si256(), w->zeros));
}

/* With TWO_SCALES: the same for the total of one half, as a lane. */
static inline int32_t half_zero_factors(int half) {
    return half ? -FP4_ZERO * 0x10000 : (uint16_t)-FP4_ZERO;
}

AVX2_INLINE void prefetch_tile(struct form f, const struct dots *d, const uint8_t *tile) {
    const uint8_t *next = (const uint8_t *)d->next + (tile - (const uint8_t *)d->rows);
    UNROLL
    for (size_t at = 0; at < f.tile_bytes; at += CACHE_LINE) __builtin_prefetch(next + at);
}

#endif
#endif
