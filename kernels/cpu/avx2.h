/* What the AVX2 files share. Only functions marked AVX2 may use its instructions, so the program
 * still runs on any x86-64. */
#ifndef NTX_KERNELS_CPU_AVX2_H
#define NTX_KERNELS_CPU_AVX2_H

#include "kernels/cpu/isa.h"
#include "kernels/cpu/pool.h"

#ifdef __x86_64__
#include <immintrin.h>

#define AVX2 __attribute__((target("avx2,fma,f16c")))

/* These serve as templates: constant arguments pick their branches and unroll their loops, which
 * keeps their arrays in registers. With a sanitizer, or without the optimizer, the constants are
 * not followed, and a copy of every branch for every type would take minutes to compile. */
#if defined __OPTIMIZE__ && !defined NTX_SANITIZE
#define TEMPLATE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 8")
#else
#define TEMPLATE static inline
#define UNROLL
#endif
#define AVX2_INLINE TEMPLATE AVX2

AVX2 void avx2_quantize(const float x[TILE_COLS], struct tile *tile);
AVX2 void avx2_dot_tiles(const struct dots *dots);

AVX2_INLINE __m256 avx2_add_pairs(__m256 a, __m256 b) {
    return _mm256_add_ps(_mm256_shuffle_ps(a, b, 0x88), _mm256_shuffle_ps(a, b, 0xdd));
}

/* The sum of each vector's lanes, in the same order for all four. */
AVX2_INLINE __m128 avx2_sum_four(__m256 a, __m256 b, __m256 c, __m256 d) {
    __m256 halves = avx2_add_pairs(avx2_add_pairs(a, b), avx2_add_pairs(c, d));
    return _mm_add_ps(_mm256_castps256_ps128(halves), _mm256_extractf128_ps(halves, 1));
}

#endif
#endif
