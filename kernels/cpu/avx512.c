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

/* One token is limited by memory or by unpacking, and wider products help with neither. */
static void dot_tiles(const struct dots *dots) {
    static void (*const kernels[])(const struct dots *) = {EACH_TYPE(LIST)};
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
