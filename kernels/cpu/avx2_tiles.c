/* Quantized weights times 8-bit activations with AVX2. Unpacking a tile costs more than using it,
 * so a batch unpacks once for all its tokens. */
#include "kernels/cpu/avx2_unpack.h"

#ifdef __x86_64__
#include "shared/util.h"

enum { PANEL_ROWS = ISA_PANEL_ROWS }; /* their sums and one tile of each token fit the L1 cache */

/* How many vectors' products can be added in 16 bits: each is up to 2 * 127 * f.largest. */
AVX2_INLINE int run_length(struct form f) {
    if ((f.traits & (SIGNED | SIGNS | RAMP)) == SIGNED) return 1;
    int most = INT16_MAX / (2 * 127 * f.largest);
    return most >= 8 && !(f.traits & HALVES) ? 8 : most >= 4 ? 4 : most >= 2 ? 2 : 1;
}

/* The instruction wants one factor unsigned, so the weights' signs move over to x. */
AVX2_INLINE __m256i multiply(struct form f, const struct unpacked_weights *w, __m256i x, int k) {
    if (f.traits & RAMP) return _mm256_maddubs_epi16(_mm256_shuffle_epi8(w->rests, w->steps[k]), x);
    if (f.traits & SIGNS)
        return _mm256_maddubs_epi16(w->magnitudes[k], _mm256_sign_epi8(x, w->signs[k]));
    if (f.traits & SIGNED)
        return _mm256_maddubs_epi16(_mm256_abs_epi8(w->q[k]), _mm256_sign_epi8(x, w->q[k]));
    return _mm256_maddubs_epi16(w->q[k], x);
}

AVX2_INLINE __m256i run_factors(struct form f, const struct unpacked_weights *w, int k) {
    if (!(f.traits & HALVES)) return _mm256_set1_epi16(1);
    const __m256i first = _mm256_setr_epi32(0x01000100, 0x05040504, 0x09080908, 0x0d0c0d0c,
                                            0x01000100, 0x05040504, 0x09080908, 0x0d0c0d0c);
    return _mm256_shuffle_epi8(w->half_scales,
                               _mm256_add_epi8(first, _mm256_set1_epi8(k < 4 ? 0 : 2)));
}

/* Each group's sum of products, as an exact integer. */
AVX2_INLINE __m256i group_totals(struct form f, const struct unpacked_weights *w,
                                 const struct tile *x) {
    __m256i totals = _mm256_setzero_si256(), run = totals, steps = totals;
    if (f.traits & ZEROS) totals = _mm256_madd_epi16(load(x->half_sums), zero_factors(w));
    if (f.traits & RAMP)
        totals = _mm256_madd_epi16(load(x->half_sums), _mm256_set1_epi16(RAMP_START));
    UNROLL
    for (int k = 0; k < 8; k++) {
        __m256i q = load(x->q + (size_t)32 * k);
        run = _mm256_add_epi16(run, multiply(f, w, q, k));
        if (f.traits & RAMP) {
            steps = _mm256_add_epi16(steps, _mm256_maddubs_epi16(w->steps[k], q));
            /* Without this GCC puts one of the sums off, and spills its terms. */
            __asm__("" : "+x"(run), "+x"(steps));
        }
        if ((k + 1) % run_length(f)) continue;
        totals = _mm256_add_epi32(totals, _mm256_madd_epi16(run, run_factors(f, w, k)));
        run = _mm256_setzero_si256();
    }
    if (!(f.traits & RAMP)) return totals;
    return _mm256_add_epi32(totals, _mm256_madd_epi16(steps, _mm256_set1_epi16(RAMP_STEP)));
}

/* With TWO_SCALES: the same for one half of each group. */
AVX2_INLINE __m256 half_totals(const struct unpacked_weights *w, const struct tile *x, int half) {
    __m256i run = _mm256_setzero_si256();
    UNROLL
    for (int k = 4 * half; k < 4 * half + 4; k++)
        run = _mm256_add_epi16(run, _mm256_maddubs_epi16(w->q[k], load(x->q + (size_t)32 * k)));
    __m256i zeros =
        _mm256_madd_epi16(load(x->half_sums), _mm256_set1_epi32(half_zero_factors(half)));
    return _mm256_cvtepi32_ps(
        _mm256_add_epi32(zeros, _mm256_madd_epi16(run, _mm256_set1_epi16(1))));
}

AVX2_INLINE __m256 accumulate(struct form f, const struct unpacked_weights *w, const struct tile *x,
                              __m256 sums) {
    if (f.traits & TWO_SCALES) {
        __m256 both = _mm256_fmadd_ps(half_totals(w, x, 0), w->scales,
                                      _mm256_mul_ps(half_totals(w, x, 1), w->second_scales));
        return _mm256_fmadd_ps(both, _mm256_loadu_ps(x->scales), sums);
    }
    __m256i totals = group_totals(f, w, x);
    if (f.traits & MINS) {
        __m256 mins = _mm256_cvtepi32_ps(_mm256_madd_epi16(load(x->half_sums), w->half_mins));
        __m256 both = _mm256_fmsub_ps(_mm256_cvtepi32_ps(totals), w->scales,
                                      _mm256_mul_ps(mins, w->min_scales));
        return _mm256_fmadd_ps(both, _mm256_loadu_ps(x->scales), sums);
    }
    if (f.traits & OFFSETS) sums = _mm256_fmadd_ps(w->offsets, _mm256_loadu_ps(x->sums), sums);
    return _mm256_fmadd_ps(_mm256_cvtepi32_ps(totals),
                           _mm256_mul_ps(w->scales, _mm256_loadu_ps(x->scales)), sums);
}

/* For one token, which is limited by memory: straight through the row. */
AVX2_INLINE __m256 dot_row(struct form f, const struct dots *d, const uint8_t *row) {
    const struct tile *x = d->tiles;
    size_t n_groups = d->n_cols / GROUP_COLS;
    __m256 sums = _mm256_setzero_ps();
    struct unpacked_weights w;
    for (; n_groups >= TILE_GROUPS; n_groups -= TILE_GROUPS, row += f.tile_bytes, x++) {
        prefetch_tile(f, d, row);
        unpack(f, row, TILE_GROUPS, &w);
        sums = accumulate(f, &w, x, sums);
    }
    if (f.n_blocks == 1 || n_groups == 0) return sums;
    prefetch_tile(f, d, row);
    unpack(f, row, n_groups, &w);
    return accumulate(f, &w, x, sums);
}

/* For several, which are limited by arithmetic: all rows of the panel, one tile at a time. */
AVX2_INLINE void dot_panel(struct form f, const struct dots *d, const uint8_t *rows, size_t n_rows,
                           size_t row_bytes, __m256 (*sums)[PANEL_ROWS]) {
    size_t n_tokens = d->n_tokens, n_groups = d->n_cols / GROUP_COLS;
    const struct tile *x = d->tiles;
    f.traits &= ~RAMP; /* twice the vectors would not stay in registers */
    for (size_t g = 0; g < n_groups; g += TILE_GROUPS, rows += f.tile_bytes, x += n_tokens)
        for (size_t r = 0; r < n_rows; r++) {
            struct unpacked_weights w;
            prefetch_tile(f, d, rows + r * row_bytes);
            unpack(f, rows + r * row_bytes, n_groups - g, &w);
            for (size_t t = 0; t < n_tokens; t++) sums[t][r] = accumulate(f, &w, &x[t], sums[t][r]);
        }
}

AVX2_INLINE void dot_type(struct form f, const struct dots *d) {
    size_t n_groups = d->n_cols / GROUP_COLS, row_bytes = n_groups * f.tile_bytes / TILE_GROUPS;
    for (size_t first = 0; first < d->n_rows; first += PANEL_ROWS) {
        const uint8_t *rows = (const uint8_t *)d->rows + first * row_bytes;
        size_t n_rows = min_u64(PANEL_ROWS, d->n_rows - first);
        __m256 sums[ISA_TOKENS][PANEL_ROWS];
        memset(sums, 0, d->n_tokens * sizeof *sums);
        if (d->n_tokens == 1)
            for (size_t r = 0; r < n_rows; r++) sums[0][r] = dot_row(f, d, rows + r * row_bytes);
        else
            dot_panel(f, d, rows, n_rows, row_bytes, sums);
        for (size_t t = 0; t < d->n_tokens; t++)
            for (size_t r = 0; r < PANEL_ROWS; r += 4) {
                const __m256 *s = &sums[t][r];
                _mm_storeu_ps(&d->out[t][first + r], avx2_sum_four(s[0], s[1], s[2], s[3]));
            }
    }
}

/* The odd pairs of bits stay where they are in their nibbles, and so count four times. */
AVX2_INLINE __m256 accumulate_planes(const uint8_t *tile, size_t n_groups, const struct tile *x,
                                     const __m256i planes[8], __m256 sums) {
    struct unpacked_weights w;
    __m256i words[2], runs[2] = {_mm256_setzero_si256(), _mm256_setzero_si256()};
    gather_q2_0((struct blocks){tile, sizeof(struct block_q2_0), n_groups / 2}, words, &w);
    UNROLL
    for (int k = 0; k < 8; k++) {
        __m256i nibbles = k & 2 ? _mm256_srli_epi16(words[k / 4], 4) : words[k / 4];
        __m256i q = mask_bytes(nibbles, k % 2 ? 12 : 3);
        runs[k % 2] = _mm256_add_epi16(runs[k % 2], _mm256_maddubs_epi16(q, planes[k]));
    }
    __m256i totals = _mm256_madd_epi16(_mm256_add_epi16(runs[0], _mm256_srai_epi16(runs[1], 2)),
                                       _mm256_set1_epi16(1));
    sums = _mm256_fmadd_ps(w.offsets, _mm256_loadu_ps(x->sums), sums);
    return _mm256_fmadd_ps(_mm256_cvtepi32_ps(totals),
                           _mm256_mul_ps(w.scales, _mm256_loadu_ps(x->scales)), sums);
}

AVX2_INLINE void dot_planes(struct form f, const struct dots *d) {
    size_t n_whole = d->n_cols / TILE_COLS, n_last_groups = d->n_cols % TILE_COLS / GROUP_COLS;
    __m256i planes[MAX_PLANE_TILES][8];
    for (size_t i = 0; i < n_whole + (n_last_groups > 0); i++) make_planes(&d->tiles[i], planes[i]);

    const uint8_t *tile = d->rows;
    for (size_t first = 0; first < d->n_rows; first += 4) {
        __m256 s[4] = {0};
        for (size_t r = 0; r < min_u64(4, d->n_rows - first); r++) {
            __m256 sums = _mm256_setzero_ps();
            for (size_t i = 0; i < n_whole; i++, tile += f.tile_bytes) {
                prefetch_tile(f, d, tile);
                sums = accumulate_planes(tile, TILE_GROUPS, &d->tiles[i], planes[i], sums);
            }
            if (n_last_groups) {
                prefetch_tile(f, d, tile);
                sums = accumulate_planes(tile, n_last_groups, &d->tiles[n_whole], planes[n_whole],
                                         sums);
                tile += n_last_groups * f.tile_bytes / TILE_GROUPS;
            }
            s[r] = sums;
        }
        _mm_storeu_ps(&d->out[0][first], avx2_sum_four(s[0], s[1], s[2], s[3]));
    }
}

AVX2_INLINE void dot_any(struct form f, const struct dots *d) {
    if (f.type == QUANT_Q2_0 && takes_planes(d))
        dot_planes(f, d);
    else
        dot_type(f, d);
}

/* A function for each type, so that none disturbs another's use of registers. */
#define DEFINE(type, block, ...)                                                                   \
    static AVX2 void dot_##block(const struct dots *d) {                                           \
        dot_any(FORM(type, block, __VA_ARGS__), d);                                                \
    }
#define LIST(type, block, ...) [type] = dot_##block,

EACH_TYPE(DEFINE)

AVX2 void avx2_dot_tiles(const struct dots *dots) {
    static void (*const kernels[])(const struct dots *) = {EACH_TYPE(LIST)};
    kernels[dots->type](dots);
}

/* Magnitudes are compared as integers, so that a NaN wins and reaches the result. */
AVX2_INLINE __m256 group_magnitudes(const float *x) {
    __m256i most[TILE_GROUPS];
    UNROLL
    for (size_t g = 0; g < TILE_GROUPS; g++) {
        most[g] = _mm256_setzero_si256();
        UNROLL
        for (size_t at = 0; at < GROUP_COLS; at += 8)
            most[g] = _mm256_max_epi32(most[g], _mm256_and_si256(load(x + g * GROUP_COLS + at),
                                                                 _mm256_set1_epi32(INT32_MAX)));
    }
    UNROLL
    for (size_t g = 0; g < 4; g++)
        most[g] = _mm256_max_epi32(_mm256_permute2x128_si256(most[g], most[g + 4], 0x20),
                                   _mm256_permute2x128_si256(most[g], most[g + 4], 0x31));
    transpose(most);
    return _mm256_castsi256_ps(
        _mm256_max_epi32(_mm256_max_epi32(most[0], most[1]), _mm256_max_epi32(most[2], most[3])));
}

AVX2_INLINE __m256i round_group(const float *x, float factor) {
    __m256i v[4];
    UNROLL
    for (size_t i = 0; i < 4; i++)
        v[i] =
            _mm256_cvtps_epi32(_mm256_mul_ps(_mm256_loadu_ps(x + 8 * i), _mm256_set1_ps(factor)));
    __m256i bytes =
        _mm256_packs_epi16(_mm256_packs_epi32(v[0], v[1]), _mm256_packs_epi32(v[2], v[3]));
    return _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

AVX2 void avx2_quantize(const float x[TILE_COLS], struct tile *tile) {
    __m256 most = group_magnitudes(x), scales = _mm256_div_ps(most, _mm256_set1_ps(127));
    float factors[TILE_GROUPS];
    _mm256_storeu_ps(factors,
                     _mm256_and_ps(_mm256_div_ps(_mm256_set1_ps(127), most),
                                   _mm256_cmp_ps(most, _mm256_set1_ps(GROUP_FLOOR), _CMP_GE_OQ)));
    __m256i groups[TILE_GROUPS], sums[2];
    for (size_t g = 0; g < TILE_GROUPS; g++)
        groups[g] = round_group(x + g * GROUP_COLS, factors[g]);

    UNROLL
    for (size_t half = 0; half < 2; half++) {
        __m256i q[4], pairs = _mm256_setzero_si256();
        gather_bytes((struct blocks){(const uint8_t *)groups, sizeof *groups, TILE_GROUPS},
                     16 * half, q);
        UNROLL
        for (size_t k = 0; k < 4; k++) {
            _mm256_storeu_si256((__m256i *)tile->q + 4 * half + k, q[k]);
            pairs = _mm256_add_epi16(pairs, _mm256_maddubs_epi16(_mm256_set1_epi8(1), q[k]));
        }
        sums[half] = _mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
    }
    _mm256_storeu_ps(tile->scales, scales);
    _mm256_storeu_ps(tile->sums,
                     _mm256_mul_ps(scales, _mm256_cvtepi32_ps(_mm256_add_epi32(sums[0], sums[1]))));
    _mm256_storeu_si256((__m256i *)tile->half_sums,
                        _mm256_blend_epi16(sums[0], _mm256_slli_epi32(sums[1], 16), 0xaa));
}

#endif
