/* Quantized weights times a batch with AVX-512 VNNI. A vector is AVX2's for two rows, side by side,
 * and each lane is rounded as there, so the results have the same bits. */
#include "kernels/cpu/avx2_unpack.h"

#ifdef __x86_64__
#include <pthread.h>

#include "shared/util.h"

#define AVX512 __attribute__((target("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vnni")))
#define AVX512_INLINE TEMPLATE AVX512

enum { PANEL_PAIRS = ISA_PANEL_ROWS / 2 };

/* The tiles of two rows. The instruction wants q unsigned, so a SIGNED one has 128 added. */
struct pair {
    __m512i q[8];
    __m512 scales, second_scales, offsets, min_scales;
    __m512i bias; /* SIGNED and ZEROS: for each half of a group, what x's sum counts */
    __m512i half_factors[2], half_mins;
};

AVX512_INLINE __m512i join(__m256i low, __m256i high) {
    return _mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1);
}

AVX512_INLINE __m512 join_floats(__m256 low, __m256 high) {
    return _mm512_insertf32x8(_mm512_castps256_ps512(low), high, 1);
}

AVX512_INLINE __m512i load_twice(const void *from) {
    return _mm512_broadcast_i64x4(load(from));
}

AVX512_INLINE void unpack_pair(struct form f, const uint8_t *first, const uint8_t *second,
                               size_t n_groups, struct pair *w) {
    struct unpacked_weights a, b;
    unpack(f, first, n_groups, &a);
    unpack(f, second, n_groups, &b);
    UNROLL
    for (int k = 0; k < 8; k++) {
        w->q[k] = join(a.q[k], b.q[k]);
        if (f.traits & SIGNED) w->q[k] = _mm512_xor_si512(w->q[k], _mm512_set1_epi8(-128));
    }
    w->scales = join_floats(a.scales, b.scales);
    if (f.traits & TWO_SCALES) w->second_scales = join_floats(a.second_scales, b.second_scales);
    __m512i halves = _mm512_set1_epi16(1);
    if (f.traits & HALVES) {
        halves = join(a.half_scales, b.half_scales);
        w->half_factors[0] = _mm512_srai_epi32(_mm512_slli_epi32(halves, 16), 16);
        w->half_factors[1] = _mm512_srai_epi32(halves, 16);
    }
    if (f.traits & SIGNED) w->bias = _mm512_mullo_epi16(halves, _mm512_set1_epi16(-128));
    if (f.traits & ZEROS) w->bias = join(zero_factors(&a), zero_factors(&b));
    if (f.traits & OFFSETS) w->offsets = join_floats(a.offsets, b.offsets);
    if (f.traits & MINS) {
        w->half_mins = join(a.half_mins, b.half_mins);
        w->min_scales = join_floats(a.min_scales, b.min_scales);
    }
}

AVX512_INLINE __m512 half_totals(const __m512i products[2], const struct tile *x, int half) {
    __m512i factors = _mm512_set1_epi32(half_zero_factors(half));
    return _mm512_cvtepi32_ps(
        _mm512_dpwssd_epi32(products[half], factors, load_twice(x->half_sums)));
}

AVX512_INLINE __m512 accumulate(struct form f, const struct pair *w, const struct tile *x,
                                __m512 sums) {
    __m512i halves[2] = {_mm512_setzero_si512(), _mm512_setzero_si512()};
    UNROLL
    for (size_t k = 0; k < 8; k++)
        halves[k / 4] = _mm512_dpbusd_epi32(halves[k / 4], w->q[k], load_twice(x->q + 32 * k));
    __m512 x_scales = _mm512_castsi512_ps(load_twice(x->scales));
    if (f.traits & TWO_SCALES) {
        __m512 both = _mm512_fmadd_ps(half_totals(halves, x, 0), w->scales,
                                      _mm512_mul_ps(half_totals(halves, x, 1), w->second_scales));
        return _mm512_fmadd_ps(both, x_scales, sums);
    }
    if (f.traits & HALVES) {
        halves[0] = _mm512_mullo_epi32(halves[0], w->half_factors[0]);
        halves[1] = _mm512_mullo_epi32(halves[1], w->half_factors[1]);
    }
    __m512i totals = _mm512_add_epi32(halves[0], halves[1]);
    if (f.traits & (SIGNED | ZEROS))
        totals = _mm512_dpwssd_epi32(totals, w->bias, load_twice(x->half_sums));
    if (f.traits & MINS) {
        __m512 mins = _mm512_cvtepi32_ps(_mm512_madd_epi16(load_twice(x->half_sums), w->half_mins));
        __m512 both = _mm512_fmsub_ps(_mm512_cvtepi32_ps(totals), w->scales,
                                      _mm512_mul_ps(mins, w->min_scales));
        return _mm512_fmadd_ps(both, x_scales, sums);
    }
    if (f.traits & OFFSETS)
        sums = _mm512_fmadd_ps(w->offsets, _mm512_castsi512_ps(load_twice(x->sums)), sums);
    return _mm512_fmadd_ps(_mm512_cvtepi32_ps(totals), _mm512_mul_ps(w->scales, x_scales), sums);
}

/* An odd last row is its own partner. */
AVX512_INLINE void dot_panel(struct form f, const struct dots *d, const uint8_t *rows,
                             size_t n_rows, size_t row_bytes, __m512 (*sums)[PANEL_PAIRS]) {
    size_t n_tokens = d->n_tokens, n_groups = d->n_cols / GROUP_COLS;
    const struct tile *x = d->tiles;
    for (size_t g = 0; g < n_groups; g += TILE_GROUPS, rows += f.tile_bytes, x += n_tokens)
        for (size_t r = 0; r < n_rows; r += 2) {
            const uint8_t *first = rows + r * row_bytes;
            const uint8_t *second = r + 1 < n_rows ? first + row_bytes : first;
            struct pair w;
            prefetch_tile(f, d, first);
            prefetch_tile(f, d, second);
            unpack_pair(f, first, second, n_groups - g, &w);
            for (size_t t = 0; t < n_tokens; t++)
                sums[t][r / 2] = accumulate(f, &w, &x[t], sums[t][r / 2]);
        }
}

AVX512_INLINE __m128 sum_four(__m512 a, __m512 b) {
    return avx2_sum_four(_mm512_castps512_ps256(a), _mm512_extractf32x8_ps(a, 1),
                         _mm512_castps512_ps256(b), _mm512_extractf32x8_ps(b, 1));
}

AVX512_INLINE void dot_type(struct form f, const struct dots *d) {
    size_t row_bytes = d->n_cols / GROUP_COLS * f.tile_bytes / TILE_GROUPS;
    for (size_t first = 0; first < d->n_rows; first += ISA_PANEL_ROWS) {
        __m512 sums[ISA_TOKENS][PANEL_PAIRS];
        memset(sums, 0, d->n_tokens * sizeof *sums);
        dot_panel(f, d, (const uint8_t *)d->rows + first * row_bytes,
                  min_u64(ISA_PANEL_ROWS, d->n_rows - first), row_bytes, sums);
        for (size_t t = 0; t < d->n_tokens; t++)
            for (size_t i = 0; i < PANEL_PAIRS; i += 2)
                _mm_storeu_ps(&d->out[t][first + 2 * i], sum_four(sums[t][i], sums[t][i + 1]));
    }
}

#define DEFINE(type, block, ...)                                                                   \
    static AVX512 void dot_##block(const struct dots *d) {                                         \
        dot_type(FORM(type, block, __VA_ARGS__), d);                                               \
    }
#define LIST(type, block, ...) [type] = dot_##block,

EACH_TYPE(DEFINE)

/* One token times Q2_0, as in avx2_tiles.c. */

enum { Q2_0_TILE_BYTES = TILE_GROUPS / 2 * sizeof(struct block_q2_0) };

/* From byte `at` of a tile that has `size`, and zeros past that. */
AVX512_INLINE __m512i load_within(const uint8_t *tile, size_t at, size_t size) {
    if (at + sizeof(__m512i) <= size) return _mm512_loadu_si512(tile + at);
    return _mm512_maskz_loadu_epi8((UINT64_C(1) << (size - at)) - 1, tile + at);
}

/* The first words of its groups, and then the second ones. Those of the even blocks lie a whole
 * number of words from byte 2, and the others from byte 8. */
AVX512_INLINE __m512i q2_0_words(const uint8_t *tile, size_t size) {
    const __m512i places =
        _mm512_setr_epi32(0, 2, 19, 21, 9, 11, 28, 30, 1, 3, 20, 22, 10, 12, 29, 31);
    return _mm512_permutex2var_epi32(load_within(tile, 2, size), places,
                                     load_within(tile, 8, size));
}

AVX512_INLINE __m512 accumulate_planes(const uint8_t *first, const uint8_t *second, size_t size,
                                       const struct tile *x, const __m256i planes[8], __m512 sums) {
    __m512i a = q2_0_words(first, size), b = q2_0_words(second, size);
    __m512i words[2] = {_mm512_shuffle_i64x2(a, b, 0x44), _mm512_shuffle_i64x2(a, b, 0xee)};
    __m512i runs[2] = {_mm512_setzero_si512(), _mm512_setzero_si512()};
    UNROLL
    for (int k = 0; k < 8; k++) {
        __m512i nibbles = k & 2 ? _mm512_srli_epi16(words[k / 4], 4) : words[k / 4];
        __m512i q = _mm512_and_si512(nibbles, _mm512_set1_epi8(k % 2 ? 12 : 3));
        runs[k % 2] = _mm512_dpbusd_epi32(runs[k % 2], q, load_twice(&planes[k]));
    }
    __m512 totals = _mm512_cvtepi32_ps(_mm512_add_epi32(runs[0], _mm512_srai_epi32(runs[1], 2)));

    const __m512i places = _mm512_zextsi256_si512(
        _mm256_setr_epi16(0, 0, 9, 9, 18, 18, 27, 27, 32, 32, 41, 41, 50, 50, 59, 59));
    __m512 scales = _mm512_cvtph_ps(_mm512_castsi512_si256(_mm512_permutex2var_epi16(
        load_within(first, 0, size), places, load_within(second, 0, size))));
    __m512 offsets = _mm512_sub_ps(_mm512_setzero_ps(), scales);
    sums = _mm512_fmadd_ps(offsets, _mm512_castsi512_ps(load_twice(x->sums)), sums);
    return _mm512_fmadd_ps(totals,
                           _mm512_mul_ps(scales, _mm512_castsi512_ps(load_twice(x->scales))), sums);
}

/* Past the last row, that one repeats. */
AVX512_INLINE __m512 dot_two_rows(const struct dots *d, size_t row, __m256i (*planes)[8]) {
    const struct form f = {.tile_bytes = Q2_0_TILE_BYTES};
    size_t row_bytes = d->n_cols / GROUP_COLS * f.tile_bytes / TILE_GROUPS, at = 0;
    const uint8_t *first = (const uint8_t *)d->rows + min_u64(row, d->n_rows - 1) * row_bytes;
    const uint8_t *second = row + 1 < d->n_rows ? first + row_bytes : first;
    const struct tile *x = d->tiles;
    __m512 sums = _mm512_setzero_ps();
    for (; at + f.tile_bytes <= row_bytes; at += f.tile_bytes) {
        prefetch_tile(f, d, first + at);
        prefetch_tile(f, d, second + at);
        sums = accumulate_planes(first + at, second + at, f.tile_bytes, x++, *planes++, sums);
    }
    if (at == row_bytes) return sums;
    return accumulate_planes(first + at, second + at, row_bytes - at, x, *planes, sums);
}

static AVX512 void dot_planes(const struct dots *d) {
    __m256i planes[MAX_PLANE_TILES][8];
    for (size_t i = 0; i < div_up(d->n_cols, TILE_COLS); i++) make_planes(&d->tiles[i], planes[i]);
    for (size_t row = 0; row < d->n_rows; row += 4) {
        __m512 upper = dot_two_rows(d, row, planes), lower = dot_two_rows(d, row + 2, planes);
        _mm_storeu_ps(&d->out[0][row], sum_four(upper, lower));
    }
}

/* In other types, one token is limited by memory or by unpacking, and wider products help with
 * neither. */
static void dot_tiles(const struct dots *dots) {
    static void (*const kernels[])(const struct dots *) = {EACH_TYPE(LIST)};
    if (takes_planes(dots))
        dot_planes(dots);
    else
        (dots->n_tokens == 1 ? avx2_dot_tiles : kernels[dots->type])(dots);
}

static struct isa isa;

static void derive_from_avx2(void) {
    isa = *isa_avx2();
    isa.name = "AVX-512 VNNI";
    isa.dot_tiles = dot_tiles;
}

const struct isa *isa_avx512(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (!isa_avx2() || !__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq") ||
        !__builtin_cpu_supports("avx512vnni"))
        return NULL;
    pthread_once(&once, derive_from_avx2);
    return &isa;
}

#else

const struct isa *isa_avx512(void) {
    return NULL;
}

#endif
