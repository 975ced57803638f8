/* The decoders of the types that look their weights up: the FP4 and IQ types.
 *
 * They all work by picking bytes out of registers. Sixteen levels fit there whole. A grid lies in
 * shared memory, a word for each point, so that a lookup meets as few banks as it can. */
#ifndef NTX_KERNELS_CUDA_FORMATS_CODED_CUH
#define NTX_KERNELS_CUDA_FORMATS_CODED_CUH

#include "kernels/cuda/format.cuh"
#include "shared/model/quant_codes.h"

/* Nibble i < 4 of `picks` chooses byte i from the eight of `low` and `high`. A nibble's top bit
 * asks for that byte's sign instead, which __byte_perm spends an instruction to prevent. */
DEVICE uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t picks) {
    asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(picks));
    return low;
}

template <class Block, int N_WEIGHTS>
struct coded_format : int_format<Block, N_WEIGHTS, no_offset> {
    static constexpr bool all_tiles = false;
};

/* The group whose 16 bytes of nibbles are `words`. */
template <int... LEVELS>
DEVICE int_group unpack_levels(const uint32_t (&words)[4], float scale) {
    constexpr int8_t levels[16] = {LEVELS...};
    uint32_t table[4] = {};
#pragma unroll
    for (int i = 0; i < 16; i++) table[i / 4] |= (uint32_t)(uint8_t)levels[i] << i % 4 * 8;

    int_group group = {{}, {scale, scale}, {}};
#pragma unroll
    for (int i = 0; i < 4; i++) {
        /* Three bits pick a level from each half of the table, and the fourth one of those two. */
        uint32_t within = words[i] & 0x77777777;
        uint32_t between = select_bits(0x44444444, words[i] >> 1, 0x32103210);
        auto four = [&](int shift) {
            return pick_bytes(pick_bytes(table[0], table[1], within >> shift),
                              pick_bytes(table[2], table[3], within >> shift), between >> shift);
        };
        uint32_t first = four(0), last = four(16);
        group.q[i] = pick_bytes(first, last, 0x6420);
        group.q[i + 4] = pick_bytes(first, last, 0x7531);
    }
    return group;
}

struct mxfp4 : coded_format<block_mxfp4, 32> {
    static DEVICE int_group unpack(const block *blocks, uint32_t g) {
        uint32_t words[4], exponent = blocks[g].exponent;
        load_words<1>(words, blocks[g].q);
        uint32_t scale = exponent < 2 ? (exponent + 1) << 21 : (exponent - 1) << 23;
        return unpack_levels<MXFP4_LEVELS>(words, __uint_as_float(scale));
    }
};

/* Each half of a group has its low and high nibbles in two words of its own. */
struct nvfp4 : coded_format<block_nvfp4, 64> {
    static constexpr bool has_two_scales = true, has_matrix_scale = true;

    /* As in quant_groups.c. */
    static DEVICE float scale_of(uint32_t e4m3) {
        return e4m3 == 127 ? 0 : from_half((e4m3 & 127) << 7) * 128;
    }

    static DEVICE int_group unpack(const block *blocks, uint32_t g) {
        static_assert(sizeof(block) % sizeof(uint32_t) == 0, "its words are aligned");
        const block &b = blocks[g / 2];
        const uint32_t *words = (const uint32_t *)b.q + g % 2 * 4;
        uint32_t scales = load_pair(b.groups + g % 2 * 2);
        int_group mixed = unpack_levels<MXFP4_LEVELS>({words[0], words[1], words[2], words[3]}, 0);
        const uint32_t *q = mixed.q;
        return {{q[0], q[1], q[4], q[5], q[2], q[3], q[6], q[7]},
                {scale_of(scales & 255), scale_of(scales >> 8)},
                {}};
    }
};

struct iq4_nl : coded_format<block_iq4_nl, 32> {
    static DEVICE int_group unpack(const block *blocks, uint32_t g) {
        uint32_t words[4];
        load_words(words, blocks[g].q);
        return unpack_levels<IQ4_LEVELS>(words, from_half(blocks[g].scale));
    }
};

struct iq4_xs : coded_format<block_iq4_xs, 256> {
    static DEVICE int_group unpack(const block *blocks, uint32_t g) {
        static_assert(sizeof(block) % sizeof(uint2) == 0, "its pairs of words are aligned");
        const uint2 *pairs = (const uint2 *)&blocks[g / 8];
        uint32_t j = g % 8;
        uint2 head = pairs[0], first = pairs[1 + 2 * j], last = pairs[2 + 2 * j];
        int s = (head.y >> 4 * j & 15) | (head.x >> (16 + 2 * j) & 3) << 4;
        return unpack_levels<IQ4_LEVELS>({first.x, first.y, last.x, last.y},
                                         from_half(head.x) * (s - 32));
    }
};

/* An IQ3 point is its four magnitudes. An IQ2 point has a nibble to pick each of its eight.
 * signs[bits] has a nibble for each of eight weights too: its place in a word, plus 4 to negate it.
 */
template <int N_POINTS, int SIGN_BITS>
struct alignas(CHUNK) grid_table {
    uint32_t points[N_POINTS], signs[1 << SIGN_BITS];
};

template <int SIGN_BITS, int N_POINTS>
constexpr auto make_grid_table(const uint32_t (&points)[N_POINTS]) {
    grid_table<N_POINTS, SIGN_BITS> table = {};
    for (int i = 0; i < N_POINTS; i++) table.points[i] = points[i];
    for (uint32_t bits = 0; bits < 1 << SIGN_BITS; bits++)
        for (uint32_t i = 0, parity = 0; i < 8; i++) {
            uint32_t negates = i < SIGN_BITS ? bits >> i & 1 : parity;
            table.signs[bits] |= (i % 4 + 4 * negates) << 4 * i;
            parity ^= negates;
        }
    return table;
}

constexpr uint32_t pairs_to_nibbles(uint32_t pairs) {
    uint32_t nibbles = 0;
    for (int i = 0; i < 8; i++) nibbles |= (pairs >> 2 * i & 3) << 4 * i;
    return nibbles;
}

/* An IQ1 point has a nibble to pick each of its eight levels, and no signs. */
struct alignas(CHUNK) level_table {
    uint32_t points[2048];
};

#define PICKS(hex) pairs_to_nibbles(0x##hex),
__device__ constexpr level_table iq1_table = {{IQ1_POINTS(PICKS)}};
__device__ constexpr auto iq2_xxs_table = make_grid_table<7>({IQ2_XXS_POINTS(PICKS)});
__device__ constexpr auto iq2_xs_table = make_grid_table<7>({IQ2_XS_POINTS(PICKS)});
__device__ constexpr auto iq2_s_table = make_grid_table<8>({IQ2_S_POINTS(PICKS)});
__device__ constexpr auto iq3_xxs_table = make_grid_table<7>({IQ3_XXS_GRID});
__device__ constexpr auto iq3_s_table = make_grid_table<8>({IQ3_S_GRID});
#undef PICKS

/* Of each byte. None may be zero, so that each borrows from the next. */
DEVICE uint32_t negated(uint32_t bytes) {
    return (EACH_BYTE << 8) - bytes;
}

/* These three set weights 8i to 8i + 7, from entries of their tables. */
DEVICE void set_iq1(int_group &group, int i, uint32_t point, bool is_lowered) {
    uint32_t levels = is_lowered ? 0x07fff7 : 0x0901f9; /* -9, -1 and 7; or -7, 1 and 9 */
    group.q[2 * i] = pick_bytes(levels, 0, point);
    group.q[2 * i + 1] = pick_bytes(levels, 0, point >> 16);
}

DEVICE void set_iq2(int_group &group, int i, uint32_t point, uint32_t signs) {
    constexpr uint32_t MAGNITUDES = 0x2b2b1908; /* 8, 25 and 43; the last byte is never picked */
    uint32_t picks = select_bits(0x44444444, signs, point);
    group.q[2 * i] = pick_bytes(MAGNITUDES, negated(MAGNITUDES), picks);
    group.q[2 * i + 1] = pick_bytes(MAGNITUDES, negated(MAGNITUDES), picks >> 16);
}

DEVICE void set_iq3(int_group &group, int i, uint32_t first, uint32_t last, uint32_t signs) {
    group.q[2 * i] = pick_bytes(first, negated(first), signs);
    group.q[2 * i + 1] = pick_bytes(last, negated(last), signs >> 16);
}

/* Byte i of `low`, under byte i of `high`, whose bytes are all below 128. */
DEVICE uint32_t index_at(int i, uint32_t low, uint32_t high = 0) {
    return pick_bytes(low, high, 0xcc40 + 0x11 * i);
}

/* Without its weights, from the 3- or 4-bit scales of its halves. */
DEVICE int_group grid_group(float scale, uint32_t first, uint32_t last) {
    return {{}, {scale * (2 * first + 1), scale * (2 * last + 1)}, {}};
}

struct iq1_s : coded_format<block_iq1_s, 256> {
    static constexpr int table_bytes = sizeof iq1_table;
    static DEVICE auto table() { return &iq1_table; }

    static DEVICE int_group unpack(const block *blocks, uint32_t g, const level_table &t) {
        const block &b = blocks[g / 8];
        uint32_t high = b.high[g % 8], s = high >> 12 & 7, points[1];
        int_group group = grid_group(from_half(b.scale) / 8, s, s);
        load_words(points, b.points + g % 8 * 4);
        uint32_t tops = (high & 0x3f) | (high & 0xfc0) << 10;
        tops = (tops | tops << 5) & 7 * EACH_BYTE; /* field i in byte i */
#pragma unroll
        for (int i = 0; i < 4; i++)
            set_iq1(group, i, t.points[index_at(i, points[0], tops)], high >> 15);
        return group;
    }
};

struct iq1_m : coded_format<block_iq1_m, 256> {
    static constexpr bool has_two_scales = true;
    static constexpr int table_bytes = sizeof iq1_table;
    static DEVICE auto table() { return &iq1_table; }

    static DEVICE int_group unpack(const block *blocks, uint32_t g, const level_table &t) {
        static_assert(sizeof(block) % sizeof(uint2) == 0, "its pairs of words are aligned");
        const block &b = blocks[g / 8];
        uint32_t j = g % 8, points = ((const uint32_t *)b.points)[j];
        uint2 groups = *(const uint2 *)b.groups;
        uint32_t scale = select_bits(0x0f0f, pick_bytes(groups.x, groups.y, 0x51) >> 4,
                                     pick_bytes(groups.x, groups.y, 0x73));
        uint32_t scales = (j < 4 ? groups.x : groups.y) >> (j / 2 % 2 * 16 + j % 2 * 6);
        int_group group = grid_group(from_half(scale) / 8, scales & 7, scales >> 3 & 7);
        uint32_t high = load_pair(b.high + 2 * j);
        uint32_t tops = pick_bytes(high, high >> 4, 0x5140) & 7 * EACH_BYTE; /* from nibble i */
#pragma unroll
        for (int i = 0; i < 4; i++)
            set_iq1(group, i, t.points[index_at(i, points, tops)], high & 8 << 4 * i);
        return group;
    }
};

struct iq2_xxs : coded_format<block_iq2_xxs, 256> {
    static constexpr int table_bytes = sizeof iq2_xxs_table;
    static DEVICE auto table() { return &iq2_xxs_table; }

    static DEVICE int_group unpack(const block *blocks, uint32_t g, const grid_table<256, 7> &t) {
        const block &b = blocks[g / 8];
        uint32_t words[2];
        load_words(words, &b.groups[g % 8]);
        uint32_t points = words[0], signs = words[1];
        int_group group = grid_group(from_half(b.scale) / 8, signs >> 28, signs >> 28);
#pragma unroll
        for (int i = 0; i < 4; i++)
            set_iq2(group, i, t.points[index_at(i, points)], t.signs[signs >> 7 * i & 127]);
        return group;
    }
};

struct iq2_xs : coded_format<block_iq2_xs, 256> {
    static constexpr bool has_two_scales = true;
    static constexpr int table_bytes = sizeof iq2_xs_table;
    static DEVICE auto table() { return &iq2_xs_table; }

    static DEVICE int_group unpack(const block *blocks, uint32_t g, const grid_table<512, 7> &t) {
        const block &b = blocks[g / 8];
        uint32_t scales = b.groups[g % 8];
        int_group group = grid_group(from_half(b.scale) / 8, scales & 15, scales >> 4);
        uint32_t words[2];
        load_words(words, b.points + g % 8 * 4);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            uint32_t code = words[i / 2] >> i % 2 * 16;
            set_iq2(group, i, t.points[code & 511], t.signs[code >> 9 & 127]);
        }
        return group;
    }
};

struct iq2_s : coded_format<block_iq2_s, 256> {
    static constexpr bool has_two_scales = true;
    static constexpr int table_bytes = sizeof iq2_s_table;
    static DEVICE auto table() { return &iq2_s_table; }

    static DEVICE int_group unpack(const block *blocks, uint32_t g, const grid_table<1024, 8> &t) {
        const block &b = blocks[g / 8];
        uint32_t j = g % 8, scales = b.groups[j], points[1], signs[1];
        int_group group = grid_group(from_half(b.scale) / 8, scales & 15, scales >> 4);
        load_words(points, b.points + 4 * j);
        load_words(signs, b.signs + 4 * j);
        uint32_t high = b.high[j] * 0x1001;
        high = (high | high << 6) & 3 * EACH_BYTE; /* bit pair i in byte i */
#pragma unroll
        for (int i = 0; i < 4; i++)
            set_iq2(group, i, t.points[index_at(i, points[0], high)],
                    t.signs[index_at(i, signs[0])]);
        return group;
    }
};

struct iq3_xxs : coded_format<block_iq3_xxs, 256> {
    static constexpr int table_bytes = sizeof iq3_xxs_table;
    static DEVICE auto table() { return &iq3_xxs_table; }

    static DEVICE int_group unpack(const block *blocks, uint32_t g, const grid_table<256, 7> &t) {
        const block &b = blocks[g / 8];
        uint32_t points[2], signs[1];
        load_words(points, b.points + g % 8 * 8);
        load_words(signs, b.signs[g % 8]);
        int_group group = grid_group(from_half(b.scale) / 4, signs[0] >> 28, signs[0] >> 28);
        auto point = [&](int i) { return t.points[index_at(i % 4, points[i / 4])]; };
#pragma unroll
        for (int i = 0; i < 4; i++)
            set_iq3(group, i, point(2 * i), point(2 * i + 1), t.signs[signs[0] >> 7 * i & 127]);
        return group;
    }
};

struct iq3_s : coded_format<block_iq3_s, 256> {
    static constexpr int table_bytes = sizeof iq3_s_table;
    static DEVICE auto table() { return &iq3_s_table; }

    static DEVICE int_group unpack(const block *blocks, uint32_t g, const grid_table<512, 8> &t) {
        const block &b = blocks[g / 8];
        uint32_t j = g % 8, s = b.groups[j / 2] >> j % 2 * 4 & 15, points[2], signs[1];
        int_group group = grid_group(from_half(b.scale), s, s);
        load_words(points, b.points + 8 * j);
        load_words(signs, b.signs + 4 * j);
        auto point = [&](int i) {
            /* The product has bit k of its factor in bit 0 of byte k. */
            uint32_t high = (b.high[j] >> i / 4 * 4 & 15) * 0x00204081 & EACH_BYTE;
            return t.points[index_at(i % 4, points[i / 4], high)];
        };
#pragma unroll
        for (int i = 0; i < 4; i++)
            set_iq3(group, i, point(2 * i), point(2 * i + 1), t.signs[index_at(i, signs[0])]);
        return group;
    }
};

#endif
