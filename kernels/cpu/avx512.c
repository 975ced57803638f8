/* Quantized weights times a batch with AVX-512 VNNI. A vector is AVX2's for two rows, side by side,
 * and each lane is rounded as there, so the results have the same bits. */
#include "kernels/cpu/avx2_unpack.h"

#ifdef __x86_64__
#include <pthread.h>

#include "shared/util.h"

#define AVX512 __attribute__((target("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vnni")))
#define AVX512_INLINE static inline __attribute__((always_inline)) AVX512

enum { PANEL_PAIRS = ISA_PANEL_ROWS / 2 };

/* The tiles of two rows. The instruction wants q unsigned, so Q8_0's has 128 added. */
struct pair {
    __m512i q[8];
    __m512 scales, offsets;
    __m512i bias;            /* Q8_0 and Q6_K: for each half of a group, what x's sum counts */
    __m512i half_factors[2]; /* Q6_K */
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

AVX512_INLINE void unpack_pair(enum quant_type type, const uint8_t *first, const uint8_t *second,
                               size_t n_groups, struct pair *w) {
    struct weights a, b;
    unpack(type, first, n_groups, &a);
    unpack(type, second, n_groups, &b);
    UNROLL
    for (int k = 0; k < 8; k++) {
        w->q[k] = join(a.q[k], b.q[k]);
        if (type == QUANT_Q8_0) w->q[k] = _mm512_xor_si512(w->q[k], _mm512_set1_epi8(-128));
    }
    w->scales = join_floats(a.scales, b.scales);
    if (type == QUANT_Q8_0) {
        w->bias = _mm512_set1_epi16(-128);
    } else if (type == QUANT_Q6_K) {
        __m512i halves = join(a.half_scales, b.half_scales);
        w->bias = _mm512_mullo_epi16(halves, _mm512_set1_epi16(-32));
        w->half_factors[0] = _mm512_srai_epi32(_mm512_slli_epi32(halves, 16), 16);
        w->half_factors[1] = _mm512_srai_epi32(halves, 16);
    } else {
        w->offsets = join_floats(a.offsets, b.offsets);
    }
}

AVX512_INLINE __m512 accumulate(enum quant_type type, const struct pair *w, const struct tile *x,
                                __m512 sums) {
    __m512i halves[2] = {_mm512_setzero_si512(), _mm512_setzero_si512()};
    UNROLL
    for (size_t k = 0; k < 8; k++)
        halves[k / 4] = _mm512_dpbusd_epi32(halves[k / 4], w->q[k], load_twice(x->q + 32 * k));
    if (type == QUANT_Q6_K) {
        halves[0] = _mm512_mullo_epi32(halves[0], w->half_factors[0]);
        halves[1] = _mm512_mullo_epi32(halves[1], w->half_factors[1]);
    }
    __m512i totals = _mm512_add_epi32(halves[0], halves[1]);
    if (type == QUANT_Q8_0 || type == QUANT_Q6_K)
        totals = _mm512_dpwssd_epi32(totals, w->bias, load_twice(x->half_sums));
    else
        sums = _mm512_fmadd_ps(w->offsets, _mm512_castsi512_ps(load_twice(x->sums)), sums);
    return _mm512_fmadd_ps(_mm512_cvtepi32_ps(totals),
                           _mm512_mul_ps(w->scales, _mm512_castsi512_ps(load_twice(x->scales))),
                           sums);
}

/* An odd last row is its own partner. */
AVX512_INLINE void dot_panel(enum quant_type type, const struct dots *d, const uint8_t *rows,
                             size_t n_rows, size_t row_bytes, __m512 (*sums)[PANEL_PAIRS]) {
    size_t n_tokens = d->n_tokens, n_groups = d->n_cols / GROUP_COLS;
    const struct tile *x = d->tiles;
    for (size_t g = 0; g < n_groups; g += TILE_GROUPS, rows += tile_bytes(type), x += n_tokens)
        for (size_t r = 0; r < n_rows; r += 2) {
            const uint8_t *first = rows + r * row_bytes;
            const uint8_t *second = r + 1 < n_rows ? first + row_bytes : first;
            struct pair w;
            prefetch_tile(type, d, first);
            prefetch_tile(type, d, second);
            unpack_pair(type, first, second, n_groups - g, &w);
            for (size_t t = 0; t < n_tokens; t++)
                sums[t][r / 2] = accumulate(type, &w, &x[t], sums[t][r / 2]);
        }
}

AVX512_INLINE __m128 sum_four(__m512 a, __m512 b) {
    return avx2_sum_four(_mm512_castps512_ps256(a), _mm512_extractf32x8_ps(a, 1),
                         _mm512_castps512_ps256(b), _mm512_extractf32x8_ps(b, 1));
}

AVX512_INLINE void dot_type(enum quant_type type, const struct dots *d) {
    size_t row_bytes = d->n_cols / GROUP_COLS * tile_bytes(type) / TILE_GROUPS;
    for (size_t first = 0; first < d->n_rows; first += ISA_PANEL_ROWS) {
        __m512 sums[ISA_TOKENS][PANEL_PAIRS];
        memset(sums, 0, d->n_tokens * sizeof *sums);
        dot_panel(type, d, (const uint8_t *)d->rows + first * row_bytes,
                  min_u64(ISA_PANEL_ROWS, d->n_rows - first), row_bytes, sums);
        for (size_t t = 0; t < d->n_tokens; t++)
            for (size_t i = 0; i < PANEL_PAIRS; i += 2)
                _mm_storeu_ps(&d->out[t][first + 2 * i], sum_four(sums[t][i], sums[t][i + 1]));
    }
}

/* One token is limited by memory, which AVX2 keeps up with. */
static AVX512 void dot_tiles(const struct dots *dots) {
    if (dots->n_tokens == 1)
        avx2_dot_tiles(dots);
    else
        FOR_TYPE_OF(dots, dot_type)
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
