#include "frontend/hub/sha256.h"

#include <stdio.h>
#include <string.h>

#include "shared/util.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>
#endif

/* Section 4.2.2: the fractional parts of the cube roots of the first 64 primes. */
static const uint32_t round_constants[64] = {
    0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
    0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
    0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
    0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
    0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
    0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
    0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
    0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2,
};

static uint32_t rotate(uint32_t x, int bits) {
    return x >> bits | x << (32 - bits);
}

static void expand_schedule(const uint8_t *block, uint32_t w[64]) {
    for (size_t t = 0; t < 16; t++) {
        const uint8_t *b = block + 4 * t;
        w[t] = (uint32_t)b[0] << 24 | (uint32_t)b[1] << 16 | (uint32_t)b[2] << 8 | b[3];
    }
    for (size_t t = 16; t < 64; t++) {
        uint32_t x = w[t - 15], y = w[t - 2];
        w[t] = w[t - 16] + (rotate(x, 7) ^ rotate(x, 18) ^ x >> 3) + w[t - 7] +
               (rotate(y, 17) ^ rotate(y, 19) ^ y >> 10);
    }
}

/* Section 6.2.2, with its names. */
static void compress_portable(uint32_t state[8], const uint8_t *blocks, size_t n_blocks) {
    for (; n_blocks > 0; n_blocks--, blocks += SHA256_BLOCK_BYTES) {
        uint32_t w[64];
        expand_schedule(blocks, w);
        uint32_t a = state[0], b = state[1], c = state[2], d = state[3];
        uint32_t e = state[4], f = state[5], g = state[6], h = state[7];
#pragma GCC unroll 8
        for (int t = 0; t < 64; t++) {
            uint32_t t1 = h + (rotate(e, 6) ^ rotate(e, 11) ^ rotate(e, 25)) +
                          ((e & f) ^ (~e & g)) + round_constants[t] + w[t];
            uint32_t t2 =
                (rotate(a, 2) ^ rotate(a, 13) ^ rotate(a, 22)) + ((a & b) ^ (a & c) ^ (b & c));
            h = g, g = f, f = e, e = d + t1, d = c, c = b, b = a, a = t1 + t2;
        }
        state[0] += a, state[1] += b, state[2] += c, state[3] += d;
        state[4] += e, state[5] += f, state[6] += g, state[7] += h;
    }
}

#ifdef __x86_64__
/* The instructions keep the state as words (a, b, e, f) and (c, d, g, h), highest lane first.
 * Each step does four rounds, with w[] as a window on the last 16 words of the schedule. */
__attribute__((target("sha,ssse3"))) static void
compress_sha_ni(uint32_t state[8], const uint8_t *blocks, size_t n_blocks) {
    const __m128i swap_bytes = _mm_set_epi8(12, 13, 14, 15, 8, 9, 10, 11, 4, 5, 6, 7, 0, 1, 2, 3);
    uint32_t lanes[8] = {state[5], state[4], state[1], state[0],
                         state[7], state[6], state[3], state[2]};
    __m128i abef = _mm_loadu_si128((const void *)lanes);
    __m128i cdgh = _mm_loadu_si128((const void *)(lanes + 4));
    for (; n_blocks > 0; n_blocks--, blocks += SHA256_BLOCK_BYTES) {
        __m128i w[4], abef_before = abef, cdgh_before = cdgh;
#pragma GCC unroll 16
        for (size_t i = 0; i < 16; i++) {
            __m128i words;
            if (i < 4) {
                words =
                    _mm_shuffle_epi8(_mm_loadu_si128((const void *)(blocks + 16 * i)), swap_bytes);
            } else {
                words = _mm_sha256msg1_epu32(w[i % 4], w[(i + 1) % 4]);
                words = _mm_add_epi32(words, _mm_alignr_epi8(w[(i + 3) % 4], w[(i + 2) % 4], 4));
                words = _mm_sha256msg2_epu32(words, w[(i + 3) % 4]);
            }
            w[i % 4] = words;
            words = _mm_add_epi32(words, _mm_loadu_si128((const void *)(round_constants + 4 * i)));
            cdgh = _mm_sha256rnds2_epu32(cdgh, abef, words);
            abef = _mm_sha256rnds2_epu32(abef, cdgh, _mm_srli_si128(words, 8));
        }
        abef = _mm_add_epi32(abef, abef_before);
        cdgh = _mm_add_epi32(cdgh, cdgh_before);
    }
    _mm_storeu_si128((void *)lanes, abef);
    _mm_storeu_si128((void *)(lanes + 4), cdgh);
    state[0] = lanes[3], state[1] = lanes[2], state[2] = lanes[7], state[3] = lanes[6];
    state[4] = lanes[1], state[5] = lanes[0], state[6] = lanes[5], state[7] = lanes[4];
}
#endif

void sha256_init_portable(struct sha256 *hash) {
    *hash = (struct sha256){
        .compress = compress_portable,
        .state = {0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a, 0x510e527f, 0x9b05688c,
                  0x1f83d9ab, 0x5be0cd19},
    };
}

void sha256_init(struct sha256 *hash) {
    sha256_init_portable(hash);
#ifdef __x86_64__
    unsigned eax, ebx, ecx, edx;
    if (__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (ebx & bit_SHA))
        hash->compress = compress_sha_ni;
#endif
}

void sha256_update(struct sha256 *hash, const void *data, size_t size) {
    const uint8_t *bytes = data;
    while (size > 0) {
        size_t held = hash->size_bytes % SHA256_BLOCK_BYTES, taken;
        if (held == 0 && size >= SHA256_BLOCK_BYTES) {
            taken = round_down(size, SHA256_BLOCK_BYTES);
            hash->compress(hash->state, bytes, taken / SHA256_BLOCK_BYTES);
        } else {
            taken = min_u64(size, SHA256_BLOCK_BYTES - held);
            memcpy(hash->pending + held, bytes, taken);
            if (held + taken == SHA256_BLOCK_BYTES) hash->compress(hash->state, hash->pending, 1);
        }
        hash->size_bytes += taken;
        bytes += taken;
        size -= taken;
    }
}

struct sha256_hex sha256_finish(struct sha256 *hash) {
    uint8_t length[8];
    for (int i = 0; i < 8; i++) length[i] = (uint8_t)(hash->size_bytes * 8 >> (56 - 8 * i));
    sha256_update(hash, "\x80", 1);
    while ((hash->size_bytes + sizeof length) % SHA256_BLOCK_BYTES) sha256_update(hash, "", 1);
    sha256_update(hash, length, sizeof length);

    struct sha256_hex hex;
    for (size_t i = 0; i < 8; i++) snprintf(hex.text + 8 * i, 9, "%08x", hash->state[i]);
    return hex;
}

bool sha256_is_hex(const char *text) {
    return strspn(text, "0123456789abcdef") == SHA256_HEX_DIGITS && !text[SHA256_HEX_DIGITS];
}
