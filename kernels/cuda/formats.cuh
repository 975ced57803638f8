/* One decoder for each weight type; shared/model/quant.h describes the layouts.
 *
 * Kernels copy a row's blocks to shared memory as they are, at the same offset from a multiple of
 * CHUNK, and there a lane unpacks one group of 32 weights at a time. */
#ifndef NTX_KERNELS_CUDA_FORMATS_CUH
#define NTX_KERNELS_CUDA_FORMATS_CUH

#include <stddef.h>

#include "kernels/cuda/device.cuh"
#include "shared/model/quant.h"

constexpr int GROUP = 32;
constexpr uint32_t EACH_BYTE = 0x01010101;

/* Four weights as tensor cores take them. TF32 is for the types whose range halves lack. */
struct four_halves {
    uint32_t pairs[2];
};
struct four_tf32 {
    uint32_t bits[4];
};

struct int_group { /* weight i is scale[i / 16] * q[i] + offset[i / 16] */
    uint32_t q[8]; /* signed bytes */
    float scale[2], offset[2];
};

template <class Block, int N_WEIGHTS>
struct format {
    using block = Block;
    static constexpr int block_weights = N_WEIGHTS, block_bytes = sizeof(Block);
    /* Whether all pieces of rows start at a multiple of CHUNK. */
    static constexpr bool aligned = N_WEIGHTS == 1 || sizeof(Block) % CHUNK == 0;
    /* Of a code table, which a format with one has at `table()` and needs in shared memory. */
    static constexpr int table_bytes = 0;
    /* Whether to compile a kernel for each size of batch. One takes a second or more. */
    static constexpr bool all_tiles = true;

    __host__ __device__ static constexpr uint32_t bytes(uint32_t n_weights) {
        return n_weights / block_weights * block_bytes;
    }

    /* The chunks that cover a piece of a row wherever it starts, and what load_words reads. */
    __host__ __device__ static constexpr uint32_t chunks(uint32_t n_weights) {
        constexpr int MAX_SKEW = block_bytes % 2 ? CHUNK - 1 : CHUNK - 2;
        return ceil_div(bytes(n_weights) + (aligned ? 0 : MAX_SKEW + 4), CHUNK);
    }
};

/* By the whole block, as part of each thread's next batch of fetches. */
template <class F>
DEVICE void fetch_table(void *table) {
    if constexpr (F::table_bytes > 0) {
        static_assert(F::table_bytes % CHUNK == 0);
#pragma unroll 1
        for (uint32_t at = threadIdx.x; at < F::table_bytes / CHUNK; at += blockDim.x)
            fetch_chunk((uint4 *)table + at, (const uint4 *)F::table() + at);
    }
}

/* Group g of a piece of a row. Both that and the table are in shared memory. */
template <class F>
DEVICE auto unpack(const void *piece, uint32_t g, const void *table) {
    const auto *blocks = (const typename F::block *)piece;
    if constexpr (F::table_bytes > 0)
        return F::unpack(blocks, g, (const uint32_t *)table);
    else
        return F::unpack(blocks, g);
}

enum offset_use { no_offset, with_offset, two_offsets };

/* The quantized formats, which unpack to an int_group. */
template <class Block, int N_WEIGHTS, offset_use OFFSET>
struct int_format : format<Block, N_WEIGHTS> {
    static constexpr bool has_offset = OFFSET != no_offset, has_two_offsets = OFFSET == two_offsets;
    static constexpr bool has_two_scales = has_two_offsets;

    /* Weights 4i to 4i + 3. */
    static DEVICE four_halves four(const int_group &g, int i) {
        half2 scale = __float2half2_rn(g.scale[i / 4]), offset = __float2half2_rn(g.offset[i / 4]);
        auto pair = [&](uint32_t selector) {
            /* Under the byte 0x64, an unsigned byte u is the half 1024 + u. */
            uint32_t bits = __byte_perm(g.q[i] ^ 0x80 * EACH_BYTE, 0x64, selector);
            half2 q = __hsub2(bit_cast<half2>(bits), __float2half2_rn(1024 + 128));
            return bit_cast<uint32_t>(has_offset ? __hfma2(q, scale, offset) : __hmul2(q, scale));
        };
        return {pair(0x4140), pair(0x4342)};
    }
};

/* From an address that is only even, and moved right by `shift` bits, from -15 to 15. The bits that
 * this brings in are anything. Reads up to 4 bytes more. */
template <int N>
DEVICE void load_words(uint32_t (&words)[N], const void *shared, int shift = 0) {
    int skew = shared_address(shared) & 2;
    const uint32_t *whole = (const uint32_t *)((const uint8_t *)shared - skew);
    shift += 8 * skew;
    const uint32_t *rest = whole + (shift >= 0);
    uint32_t lower = whole[0];
#pragma unroll
    for (int i = 0; i < N; i++) {
        uint32_t upper = rest[i];
        words[i] = __funnelshift_r(lower, upper, shift);
        lower = upper;
    }
}

template <int N>
DEVICE void load_chunks(uint32_t (&words)[N], const void *shared) {
#pragma unroll
    for (int i = 0; i < N; i += 4) {
        uint4 chunk = ((const uint4 *)shared)[i / 4];
        words[i] = chunk.x, words[i + 1] = chunk.y, words[i + 2] = chunk.z, words[i + 3] = chunk.w;
    }
}

DEVICE float from_half(uint16_t bits) {
    return __half2float(__ushort_as_half(bits));
}

DEVICE int_group unpack_nibbles(const uint8_t *q, float scale, float offset) {
    int_group group = {{}, {scale, scale}, {offset, offset}};
    uint32_t words[4];
    load_words(words, q);
#pragma unroll
    for (int i = 0; i < 8; i++) group.q[i] = words[i % 4] >> i / 4 * 4 & 15 * EACH_BYTE;
    return group;
}

DEVICE int_group add_fifth_bits(int_group group, const uint8_t *high) {
    uint32_t bits[1];
    load_words(bits, high);
    /* The product has bit j of its factor in bit 4 of byte j. */
#pragma unroll
    for (int i = 0; i < 8; i++) group.q[i] |= (bits[0] >> 4 * i & 15) * 0x02040810 & 16 * EACH_BYTE;
    return group;
}

struct q4_0 : int_format<block_q4_0, 32, with_offset> {
    static DEVICE int_group unpack(const block *blocks, uint32_t g) {
        float scale = from_half(blocks[g].scale);
        return unpack_nibbles(blocks[g].q, scale, -8 * scale);
    }
};

struct q4_1 : int_format<block_q4_1, 32, with_offset> {
    static DEVICE int_group unpack(const block *blocks, uint32_t g) {
        const block &b = blocks[g];
        return unpack_nibbles(b.q, from_half(b.scale), from_half(b.offset));
    }
};

struct q5_0 : int_format<block_q5_0, 32, with_offset> {
    static DEVICE int_group unpack(const block *blocks, uint32_t g) {
        float scale = from_half(blocks[g].scale);
        return add_fifth_bits(unpack_nibbles(blocks[g].q, scale, -16 * scale), blocks[g].high);
    }
};

struct q5_1 : int_format<block_q5_1, 32, with_offset> {
    static DEVICE int_group unpack(const block *blocks, uint32_t g) {
        const block &b = blocks[g];
        return add_fifth_bits(unpack_nibbles(b.q, from_half(b.scale), from_half(b.offset)), b.high);
    }
};

struct q8_0 : int_format<block_q8_0, 32, no_offset> {
    static DEVICE int_group unpack(const block *blocks, uint32_t g) {
        float scale = from_half(blocks[g].scale);
        int_group group = {{}, {scale, scale}, {}};
        load_words(group.q, blocks[g].q);
        return group;
    }
};

/* Group g < 8 of a Q4_K block, or the low four bits of a Q5_K block's. */
template <class Block>
DEVICE int_group unpack_k(const Block &b, uint32_t g) {
    uint32_t head[4]; /* the two halves, then `groups`: quant_k_group for four groups at once */
    load_chunks(head, &b);
    uint32_t scales = head[1], mins = head[2];
    if (g >= 4) {
        scales = (head[3] & 15 * EACH_BYTE) | (scales >> 2 & ~(15 * EACH_BYTE));
        mins = (head[3] >> 4 & 15 * EACH_BYTE) | (mins >> 2 & ~(15 * EACH_BYTE));
    }
    float scale = from_half(head[0]) * (float)(scales >> g % 4 * 8 & 63);
    float min = from_half(head[0] >> 16) * (float)(mins >> g % 4 * 8 & 63);

    int_group group = {{}, {scale, scale}, {-min, -min}};
    load_chunks(group.q, b.q + g / 2 * 32);
#pragma unroll
    for (int i = 0; i < 8; i++) group.q[i] = group.q[i] >> g % 2 * 4 & 15 * EACH_BYTE;
    return group;
}

struct q4_k : int_format<block_q4_k, 256, with_offset> {
    static DEVICE int_group unpack(const block *blocks, uint32_t g) {
        return unpack_k(blocks[g / 8], g % 8);
    }
};

struct q5_k : int_format<block_q5_k, 256, with_offset> {
    static DEVICE int_group unpack(const block *blocks, uint32_t g) {
        int_group group = unpack_k(blocks[g / 8], g % 8);
        uint32_t high[8];
        load_chunks(high, blocks[g / 8].high);
#pragma unroll
        for (int i = 0; i < 8; i++)
            group.q[i] |= __funnelshift_r(high[i], high[i], g % 8 - 4) & 16 * EACH_BYTE;
        return group;
    }
};

struct q6_k : int_format<block_q6_k, 256, no_offset> {
    static constexpr bool has_two_scales = true;
    static DEVICE int_group unpack(const block *blocks, uint32_t g) {
        const block &b = blocks[g / 8];
        int h = g / 4 % 2, j = g % 4;
        uint32_t low[8], high[8];
        load_words(low, b.low + 64 * h + 32 * (j % 2), j / 2 * 4 - 2);
        load_words(high, b.high + 32 * h, 2 * j - 6);

        /* Six bits at the top of a byte, with the highest flipped, are 4 * (q - 32). */
        float scale = from_half(b.scale) / 4;
        int_group group = {{}, {scale * b.groups[g % 8 * 2], scale * b.groups[g % 8 * 2 + 1]}, {}};
#pragma unroll
        for (int i = 0; i < 8; i++)
            group.q[i] = (select_bits(0xc0 * EACH_BYTE, high[i], low[i]) & 0xfc * EACH_BYTE) ^
                         0x80 * EACH_BYTE;
        return group;
    }
};

/* For these a group is the weights as they are stored. */
template <class Weight>
struct float_format : format<Weight, 1> {
    struct group {
        uint32_t words[GROUP * sizeof(Weight) / 4];
    };
    static DEVICE group unpack(const Weight *weights, uint32_t g) {
        group raw;
        load_chunks(raw.words, weights + g * GROUP);
        return raw;
    }
};

struct f16 : float_format<uint16_t> {
    static DEVICE four_halves four(const group &g, int i) {
        return {g.words[2 * i], g.words[2 * i + 1]};
    }
    static DEVICE float weight(const uint32_t *words, int i) {
        return from_half(words[i / 2] >> i % 2 * 16);
    }
};

struct bf16 : float_format<uint16_t> {
    static DEVICE four_tf32 four(const group &g, int i) {
        uint32_t first = g.words[2 * i], last = g.words[2 * i + 1];
        return {first << 16, first & 0xffff0000, last << 16, last & 0xffff0000};
    }
    static DEVICE float weight(const uint32_t *words, int i) {
        return __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000 : words[i / 2] << 16);
    }
};

struct f32 : float_format<float> {
    static DEVICE four_tf32 four(const group &g, int i) {
        constexpr uint32_t ROUND = 1 << 12; /* half of what tensor cores cut off */
        const uint32_t *w = g.words + 4 * i;
        return {w[0] + ROUND, w[1] + ROUND, w[2] + ROUND, w[3] + ROUND};
    }
    static DEVICE float weight(const uint32_t *words, int i) { return __uint_as_float(words[i]); }
};

/* X(type, format) for each of them. */
#define INT_FORMATS(X)                                                                             \
    X(QUANT_Q4_0, q4_0)                                                                            \
    X(QUANT_Q4_1, q4_1)                                                                            \
    X(QUANT_Q5_0, q5_0)                                                                            \
    X(QUANT_Q5_1, q5_1)                                                                            \
    X(QUANT_Q8_0, q8_0)                                                                            \
    X(QUANT_Q4_K, q4_k)                                                                            \
    X(QUANT_Q5_K, q5_k)                                                                            \
    X(QUANT_Q6_K, q6_k)
#define FLOAT_FORMATS(X)                                                                           \
    X(QUANT_F32, f32)                                                                              \
    X(QUANT_F16, f16)                                                                              \
    X(QUANT_BF16, bf16)

#endif
