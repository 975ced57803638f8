/* The decoders of the types whose weights are linear in their bits, and the list of all decoders.
 * shared/model/quant.h describes the layouts. */
#ifndef NTX_KERNELS_CUDA_FORMATS_CUH
#define NTX_KERNELS_CUDA_FORMATS_CUH

#include "kernels/cuda/format.cuh"
#include "kernels/cuda/formats_coded.cuh"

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

/* Two bits pick a weight's byte from the four levels. */
struct q2_0 : int_format<block_q2_0, 64, no_offset> {
    static DEVICE int_group unpack(const block *blocks, uint32_t g) {
        constexpr uint32_t LEVELS = 0x020100ff;
        float scale = from_half(blocks[g / 2].scale);
        int_group group = {{}, {scale, scale}, {}};
        uint32_t words[2];
        load_words(words, blocks[g / 2].q + g % 2 * 8);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            uint32_t eight = words[i / 2] >> i % 2 * 16;
            uint32_t even = pick_bytes(LEVELS, 0, eight & 0x3333);
            uint32_t odd = pick_bytes(LEVELS, 0, eight >> 2 & 0x3333);
            group.q[2 * i] = pick_bytes(even, odd, 0x5140);
            group.q[2 * i + 1] = pick_bytes(even, odd, 0x7362);
        }
        return group;
    }
};

struct q2_k : int_format<block_q2_k, 256, two_offsets> {
    static constexpr bool all_tiles = false;
    static DEVICE int_group unpack(const block *blocks, uint32_t g) {
        static_assert(sizeof(block) % 4 == 0, "its words are aligned");
        const block &b = blocks[g / 8];
        uint32_t halves = *(const uint32_t *)&b.scale, pair = load_pair(b.groups + g % 8 * 2);
        float scale = from_half(halves), offset = -from_half(halves >> 16);
        int_group group = {{},
                           {scale * (pair & 15), scale * (pair >> 8 & 15)},
                           {offset * (pair >> 4 & 15), offset * (pair >> 12)}};
        const uint32_t *q = (const uint32_t *)(b.q + g / 4 % 2 * 32);
#pragma unroll
        for (int i = 0; i < 8; i++) group.q[i] = q[i] >> g % 4 * 2 & 3 * EACH_BYTE;
        return group;
    }
};

struct q3_k : int_format<block_q3_k, 256, no_offset> {
    static constexpr bool has_two_scales = true, all_tiles = false;
    static DEVICE int_group unpack(const block *blocks, uint32_t g) {
        const block &b = blocks[g / 8];
        int j = g % 8;
        uint32_t pair = (load_pair(b.groups + j % 4 * 2) >> j / 4 * 4 & 0x0f0f) |
                        (load_pair(b.groups + 8 + j % 2 * 2) >> j / 2 * 2 & 0x0303) << 4;
        float scale = from_half(b.scale);
        int_group group = {
            {}, {scale * ((int)(pair & 63) - 32), scale * ((int)(pair >> 8) - 32)}, {}};

        uint32_t low[8], high[8];
        load_words(low, b.q + j / 4 * 32, j % 4 * 2);
        load_words(high, b.high, j - 2);
        /* Without its third bit, q - 4 is negative, and has all of 4 * 63 set. */
#pragma unroll
        for (int i = 0; i < 8; i++)
            group.q[i] = (~high[i] & 4 * EACH_BYTE) * 63 + (low[i] & 3 * EACH_BYTE);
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

    /* Six bits at the top of a byte, with the highest flipped, are 4 * (q - 32). */
    static DEVICE uint32_t join(uint32_t high, uint32_t low) {
        return (select_bits(0xc0 * EACH_BYTE, high, low) & 0xfc * EACH_BYTE) ^ 0x80 * EACH_BYTE;
    }

    static DEVICE int_group unpack(const block *blocks, uint32_t g) {
        const block &b = blocks[g / 8];
        int h = g / 4 % 2, j = g % 4;
        uint32_t low[8], high[8];
        load_words(low, b.low + 64 * h + 32 * (j % 2), j / 2 * 4 - 2);
        load_words(high, b.high + 32 * h, 2 * j - 6);

        float scale = from_half(b.scale) / 4;
        int_group group = {{}, {scale * b.groups[g % 8 * 2], scale * b.groups[g % 8 * 2 + 1]}, {}};
#pragma unroll
        for (int i = 0; i < 8; i++) group.q[i] = join(high[i], low[i]);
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
    X(QUANT_Q6_K, q6_k)                                                                            \
    X(QUANT_Q2_0, q2_0)                                                                            \
    X(QUANT_Q2_K, q2_k)                                                                            \
    X(QUANT_Q3_K, q3_k)                                                                            \
    X(QUANT_MXFP4, mxfp4)                                                                          \
    X(QUANT_NVFP4, nvfp4)                                                                          \
    X(QUANT_IQ4_NL, iq4_nl)                                                                        \
    X(QUANT_IQ4_XS, iq4_xs)                                                                        \
    X(QUANT_IQ3_S, iq3_s)                                                                          \
    X(QUANT_IQ3_XXS, iq3_xxs)                                                                      \
    X(QUANT_IQ2_S, iq2_s)                                                                          \
    X(QUANT_IQ2_XS, iq2_xs)                                                                        \
    X(QUANT_IQ2_XXS, iq2_xxs)                                                                      \
    X(QUANT_IQ1_M, iq1_m)                                                                          \
    X(QUANT_IQ1_S, iq1_s)
#define FLOAT_FORMATS(X)                                                                           \
    X(QUANT_F32, f32)                                                                              \
    X(QUANT_F16, f16)                                                                              \
    X(QUANT_BF16, bf16)

/* Calls visit(F()) for the format of a quantized type. */
template <class Visit>
DEVICE void visit_format(quant_type type, Visit visit) {
    if (__builtin_expect(type == QUANT_Q4_K, true)) return visit(q4_k()); /* spares it the jumps */
    switch (type) {
#define CASE(TYPE, F)                                                                              \
    case TYPE:                                                                                     \
        if constexpr (TYPE == QUANT_Q4_K)                                                          \
            __builtin_unreachable();                                                               \
        else                                                                                       \
            return visit(F());
        INT_FORMATS(CASE)
#undef CASE
    default: __builtin_unreachable();
    }
}

#endif
