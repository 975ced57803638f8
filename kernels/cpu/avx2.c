/* The inner loops on floats with AVX2, FMA and F16C. */
#include "kernels/cpu/avx2.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <math.h>

#include "shared/model/half.h"
#include "shared/util.h"

/* Products keep up to 3 tokens x 4 vectors of sums, which with their factors fills the registers.
 */
enum { LANES = 8, BLOCK_TOKENS = 3, BLOCK_VECTORS = 4 };

/* Four as 2 + 2, since one token alone has too few sums to keep the FMA units busy. */
static size_t next_block_tokens(size_t n_left) {
    return n_left == 4 ? 2 : min_u64(n_left, BLOCK_TOKENS);
}

AVX2_INLINE __m256 load_floats(enum quant_type type, const void *rows, size_t at) {
    if (type == QUANT_F32) return _mm256_loadu_ps((const float *)rows + at);
    __m128i halves = _mm_loadu_si128((const void *)((const uint16_t *)rows + at));
    if (type == QUANT_F16) return _mm256_cvtph_ps(halves);
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16));
}

/* Four rows from `row`; the last row stands in for those past the end. */
AVX2_INLINE void dot_block(enum quant_type type, const struct dots *d, size_t row, size_t token,
                           size_t n_tokens) {
    size_t n_cols = d->n_cols, starts[BLOCK_VECTORS];
    const float *x = d->floats + token * n_cols;
    __m256 sums[BLOCK_TOKENS][BLOCK_VECTORS];
    UNROLL
    for (size_t r = 0; r < BLOCK_VECTORS; r++) {
        starts[r] = min_u64(row + r, d->n_rows - 1) * n_cols;
        UNROLL
        for (size_t t = 0; t < n_tokens; t++) sums[t][r] = _mm256_setzero_ps();
    }
    size_t weight_bytes = type == QUANT_F32 ? sizeof(float) : sizeof(uint16_t);
    const char *next = (const char *)d->next + row * n_cols * weight_bytes;
    for (size_t at = 0; at < n_cols; at += LANES) {
        UNROLL
        for (size_t i = 0; i < weight_bytes / 2; i++, next += CACHE_LINE) __builtin_prefetch(next);
        UNROLL
        for (size_t r = 0; r < BLOCK_VECTORS; r++) {
            __m256 w = load_floats(type, d->rows, starts[r] + at);
            UNROLL
            for (size_t t = 0; t < n_tokens; t++)
                sums[t][r] = _mm256_fmadd_ps(w, _mm256_loadu_ps(x + t * n_cols + at), sums[t][r]);
        }
    }
    UNROLL
    for (size_t t = 0; t < n_tokens; t++)
        _mm_storeu_ps(&d->out[token + t][row],
                      avx2_sum_four(sums[t][0], sums[t][1], sums[t][2], sums[t][3]));
}

AVX2_INLINE void dot_type(enum quant_type type, const struct dots *d) {
    for (size_t row = 0; row < d->n_rows; row += BLOCK_VECTORS)
        for (size_t token = 0, count; token < d->n_tokens; token += count) {
            count = next_block_tokens(d->n_tokens - token);
            switch (count) {
            case 1: dot_block(type, d, row, token, 1); break;
            case 2: dot_block(type, d, row, token, 2); break;
            default: dot_block(type, d, row, token, 3);
            }
        }
}

static AVX2 void dot_floats(const struct dots *dots) {
    switch (dots->type) {
    case QUANT_F32: dot_type(QUANT_F32, dots); break;
    case QUANT_F16: dot_type(QUANT_F16, dots); break;
    default: dot_type(QUANT_BF16, dots);
    }
}

AVX2_INLINE void blend_block(const struct blend *b, size_t col, size_t n_vectors, size_t token,
                             size_t n_tokens) {
    size_t n_cols = b->n_cols;
    float *out = b->sums + token * n_cols + col;
    __m256 sums[BLOCK_TOKENS][BLOCK_VECTORS];
    UNROLL
    for (size_t t = 0; t < n_tokens; t++) {
        UNROLL
        for (size_t i = 0; i < n_vectors; i++)
            sums[t][i] = _mm256_loadu_ps(out + t * n_cols + i * LANES);
    }
    for (size_t r = 0; r < b->n_rows; r++) {
        __builtin_prefetch(b->next + r * n_cols + col);
        UNROLL
        for (size_t i = 0; i < n_vectors; i++) {
            __m256 v = load_floats(QUANT_F16, b->rows, r * n_cols + col + i * LANES);
            UNROLL
            for (size_t t = 0; t < n_tokens; t++)
                sums[t][i] =
                    _mm256_fmadd_ps(v, _mm256_set1_ps(b->weights[token + t][r]), sums[t][i]);
        }
    }
    UNROLL
    for (size_t t = 0; t < n_tokens; t++) {
        UNROLL
        for (size_t i = 0; i < n_vectors; i++)
            _mm256_storeu_ps(out + t * n_cols + i * LANES, sums[t][i]);
    }
}

AVX2_INLINE void blend_tokens(const struct blend *b, size_t token, size_t n_tokens) {
    size_t col = 0, step = (size_t)BLOCK_VECTORS * LANES;
    for (; col + step <= b->n_cols; col += step)
        blend_block(b, col, BLOCK_VECTORS, token, n_tokens);
    for (; col < b->n_cols; col += LANES) blend_block(b, col, 1, token, n_tokens);
}

static AVX2 void blend(const struct blend *b) {
    for (size_t token = 0, count; token < b->n_tokens; token += count) {
        count = next_block_tokens(b->n_tokens - token);
        switch (count) {
        case 1: blend_tokens(b, token, 1); break;
        case 2: blend_tokens(b, token, 2); break;
        default: blend_tokens(b, token, 3);
        }
    }
}

/* A NaN stays one. */
AVX2_INLINE __m256 clamp(__m256 x, float least, float most) {
    return _mm256_min_ps(_mm256_set1_ps(most), _mm256_max_ps(_mm256_set1_ps(least), x));
}

/* e^x = 2^n e^r with |r| <= ln(2) / 2, where Taylor's series to r^6 is within 2^-22. The lower
 * limit is far below what a sum with 1 in it can notice, and keeps products clear of slow
 * subnormals. */
AVX2_INLINE __m256 exponential(__m256 x) {
    static const float series[] = {1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
    const float ln2_high = (float)M_LN2, ln2_low = (float)(M_LN2 - (float)M_LN2);
    x = clamp(x, -60, 88);
    __m256i n = _mm256_cvtps_epi32(_mm256_mul_ps(x, _mm256_set1_ps((float)M_LOG2E)));
    __m256 r = _mm256_fnmadd_ps(_mm256_cvtepi32_ps(n), _mm256_set1_ps(ln2_high), x);
    r = _mm256_fnmadd_ps(_mm256_cvtepi32_ps(n), _mm256_set1_ps(ln2_low), r);
    __m256 sum = _mm256_set1_ps(1.f / 720);
    UNROLL
    for (size_t i = 0; i < ARRAY_SIZE(series); i++)
        sum = _mm256_fmadd_ps(sum, r, _mm256_set1_ps(series[i]));
    return _mm256_castsi256_ps(
        _mm256_add_epi32(_mm256_castps_si256(sum), _mm256_slli_epi32(n, 23)));
}

AVX2_INLINE __m256i first_lanes(uint32_t count) {
    return _mm256_cmpgt_epi32(_mm256_set1_epi32((int)count),
                              _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

/* Where the exponential stops growing, the gate stops too, so that the result stays next to zero.
 */
static AVX2 void swiglu(float gate[ISA_ROWS], const float *up, uint32_t count) {
    for (uint32_t i = 0; i < count; i += LANES) {
        __m256i lanes = first_lanes(count - i);
        __m256 g = clamp(_mm256_maskload_ps(gate + i, lanes), -80, INFINITY);
        __m256 divisor =
            _mm256_add_ps(_mm256_set1_ps(1), exponential(_mm256_sub_ps(_mm256_setzero_ps(), g)));
        _mm256_storeu_ps(
            gate + i, _mm256_mul_ps(_mm256_div_ps(g, divisor), _mm256_maskload_ps(up + i, lanes)));
    }
}

AVX2_INLINE __m256 spread_most(__m256 v) {
    v = _mm256_max_ps(v, _mm256_permute2f128_ps(v, v, 1));
    v = _mm256_max_ps(v, _mm256_permute_ps(v, 0x4e));
    return _mm256_max_ps(v, _mm256_permute_ps(v, 0xb1));
}

static AVX2 void soften(struct softmax *softmax, float scores[ISA_ROWS], uint32_t n_scores,
                        float *sums, uint32_t n_cols) {
    for (uint32_t i = n_scores; i % LANES; i++) scores[i] = -INFINITY;
    __m256 before = _mm256_set1_ps(softmax->most), most = before, total = _mm256_setzero_ps();
    for (uint32_t i = 0; i < n_scores; i += LANES)
        most = _mm256_max_ps(most, _mm256_loadu_ps(scores + i));
    most = spread_most(most);

    if (_mm256_cvtss_f32(most) > softmax->most) {
        __m256 shrink = exponential(_mm256_sub_ps(before, most));
        for (uint32_t i = 0; i < n_cols; i += LANES)
            _mm256_storeu_ps(sums + i, _mm256_mul_ps(_mm256_loadu_ps(sums + i), shrink));
        *softmax =
            (struct softmax){_mm256_cvtss_f32(most), softmax->total * _mm256_cvtss_f32(shrink)};
    }
    for (uint32_t i = 0; i < n_scores; i += LANES) {
        __m256 weights = exponential(_mm256_sub_ps(_mm256_loadu_ps(scores + i), most));
        _mm256_storeu_ps(scores + i, weights);
        total = _mm256_add_ps(total, weights);
    }
    softmax->total += _mm_cvtss_f32(avx2_sum_four(total, total, total, total));
}

static AVX2 void normalize(const float *x, const float *gain, float eps, float *out,
                           uint32_t n_cols) {
    __m256d low = _mm256_setzero_pd(), high = low; /* in floats, squares overflow from 2^64 */
    for (uint32_t i = 0; i < n_cols; i += LANES) {
        __m256d a = _mm256_cvtps_pd(_mm_loadu_ps(x + i)),
                b = _mm256_cvtps_pd(_mm_loadu_ps(x + i + 4));
        low = _mm256_fmadd_pd(a, a, low);
        high = _mm256_fmadd_pd(b, b, high);
    }
    double squares[4];
    _mm256_storeu_pd(squares, _mm256_add_pd(low, high));
    double mean = (squares[0] + squares[1] + squares[2] + squares[3]) / n_cols;
    __m256 factor = _mm256_set1_ps((float)(1 / sqrt(mean + eps)));
    for (uint32_t i = 0; i < n_cols; i += LANES)
        _mm256_storeu_ps(out + i, _mm256_mul_ps(_mm256_mul_ps(_mm256_loadu_ps(x + i), factor),
                                                _mm256_loadu_ps(gain + i)));
}

static AVX2 void to_halves(const float *x, uint16_t *out, uint32_t count) {
    for (uint32_t i = 0; i < count; i += LANES) {
        __m256 saturated = clamp(_mm256_loadu_ps(x + i), -HALF_MAX, HALF_MAX);
        _mm_storeu_si128((void *)(out + i), _mm256_cvtps_ph(saturated, _MM_FROUND_TO_NEAREST_INT));
    }
}

/* The first pass brings the strip into the cache for the second. */
static AVX2 void delta_step(const struct delta_step *s, const float *from, float *to,
                            const float *v, float *read) {
    enum { N_VECTORS = DELTA_STRIP / LANES };
    const float *q = s->q, *k = s->k;
    __m256 by_k[N_VECTORS], by_q[N_VECTORS], d[N_VECTORS], decay = _mm256_set1_ps(s->decay);
    UNROLL
    for (size_t i = 0; i < N_VECTORS; i++) by_k[i] = by_q[i] = _mm256_setzero_ps();
    for (size_t key = 0; key < DELTA_SIZE; key++) {
        UNROLL
        for (size_t i = 0; i < N_VECTORS; i++) {
            __m256 old = _mm256_loadu_ps(from + key * DELTA_STRIP + i * LANES);
            by_k[i] = _mm256_fmadd_ps(old, _mm256_set1_ps(k[key]), by_k[i]);
            by_q[i] = _mm256_fmadd_ps(old, _mm256_set1_ps(q[key]), by_q[i]);
        }
    }
    UNROLL
    for (size_t i = 0; i < N_VECTORS; i++) {
        d[i] = _mm256_mul_ps(_mm256_set1_ps(s->beta),
                             _mm256_fnmadd_ps(decay, by_k[i], _mm256_loadu_ps(v + i * LANES)));
        _mm256_storeu_ps(read + i * LANES, _mm256_fmadd_ps(_mm256_set1_ps(s->overlap), d[i],
                                                           _mm256_mul_ps(decay, by_q[i])));
    }
    for (size_t key = 0; to && key < DELTA_SIZE; key++) {
        __m256 weight = _mm256_set1_ps(k[key]);
        UNROLL
        for (size_t i = 0, at = key * DELTA_STRIP; i < N_VECTORS; i++, at += LANES)
            _mm256_storeu_ps(to + at, _mm256_fmadd_ps(decay, _mm256_loadu_ps(from + at),
                                                      _mm256_mul_ps(weight, d[i])));
    }
}

const struct isa *isa_avx2(void) {
    static const struct isa isa = {
        .name = "AVX2",
        .normalize = normalize,
        .quantize = avx2_quantize,
        .dot_floats = dot_floats,
        .dot_tiles = avx2_dot_tiles,
        .swiglu = swiglu,
        .to_halves = to_halves,
        .soften = soften,
        .blend = blend,
        .delta_step = delta_step,
    };
    unsigned eax, ebx, ecx, edx; /* Clang's builtin does not know F16C */
    bool has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
    return has_f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") ? &isa
                                                                                       : NULL;
}

#else

const struct isa *isa_avx2(void) {
    return NULL;
}

#endif
