#include "shared/model/quant_groups.h"

#include <assert.h>
#include <stdbool.h>
#include <string.h>

#include "shared/model/half.h"
#include "shared/model/quant_codes.h"

#define EACH_BYTE UINT64_C(0x0101010101010101)

/* Element i of an array of fields that are 1, 2 or 4 bits wide. */
static unsigned field(const uint8_t *bytes, unsigned width, size_t i) {
    return bytes[i * width / 8] >> i * width % 8 & ((1u << width) - 1);
}

/* From each of 8 bytes, `width` bits that start at bit `from`. */
static uint64_t bits_of_eight(const uint8_t *bytes, size_t from, unsigned width) {
    uint64_t eight;
    memcpy(&eight, bytes, sizeof eight);
    return eight >> from & EACH_BYTE * ((1u << width) - 1);
}

static void unpack_q2_0(const struct block_q2_0 *b, size_t g, struct quant_group *w) {
    for (size_t i = 0; i < 32; i++) w->q[i] = (int8_t)((int)field(b->q, 2, 32 * g + i) - 1);
    w->scales[0] = w->scales[1] = half_to_float(b->scale);
}

static void unpack_q2_k(const struct block_q2_k *b, size_t g, struct quant_group *w) {
    for (size_t i = 0; i < 32; i += 8) {
        uint64_t q = bits_of_eight(b->q + g / 4 * 32 + i, g % 4 * 2, 2);
        memcpy(w->q + i, &q, sizeof q);
    }
    for (size_t half = 0; half < 2; half++) {
        w->scales[half] = half_to_float(b->scale) * (float)(b->groups[2 * g + half] & 15);
        w->mins[half] = half_to_float(b->min_scale) * (float)(b->groups[2 * g + half] >> 4);
    }
}

static void unpack_q3_k(const struct block_q3_k *b, size_t g, struct quant_group *w) {
    for (size_t i = 0; i < 32; i += 8) {
        uint64_t is_negative = bits_of_eight(b->high + i, g, 1) ^ EACH_BYTE;
        uint64_t q = bits_of_eight(b->q + g / 4 * 32 + i, g % 4 * 2, 2) | is_negative * 0xfc;
        memcpy(w->q + i, &q, sizeof q);
    }
    for (size_t i = 2 * g; i < 2 * g + 2; i++) {
        int low = b->groups[i % 8] >> i / 8 * 4 & 15, high = b->groups[8 + i % 4] >> i / 4 * 2 & 3;
        w->scales[i % 2] = half_to_float(b->scale) * (float)((low | high << 4) - 32);
    }
}

static void look_up(const int8_t levels[16], const uint8_t q[16], float scale,
                    struct quant_group *w) {
    for (int i = 0; i < 16; i++) {
        w->q[i] = levels[q[i] & 15];
        w->q[i + 16] = levels[q[i] >> 4];
    }
    w->scales[0] = w->scales[1] = scale;
}

static void unpack_iq4_nl(const struct block_iq4_nl *b, struct quant_group *w) {
    look_up(iq4_levels, b->q, half_to_float(b->scale), w);
}

static void unpack_iq4_xs(const struct block_iq4_xs *b, size_t g, struct quant_group *w) {
    int s = (int)field(b->groups, 4, g) | (b->groups_high >> 2 * g & 3) << 4;
    look_up(iq4_levels, b->q + 16 * g, half_to_float(b->scale) * (float)(s - 32), w);
}

/* The two smallest scales are subnormal. As in llama.cpp, 255 is an exponent too, not a NaN. */
static void unpack_mxfp4(const struct block_mxfp4 *b, struct quant_group *w) {
    uint32_t bits = b->exponent < 2 ? 1u << (21 + b->exponent) : (b->exponent - 1u) << 23;
    look_up(mxfp4_levels, b->q, float_from_bits(bits), w);
}

/* Moved to a half's place, an E4M3 float is 256 times too small. As in llama.cpp, the NaN 127
 * counts as zero. */
static void unpack_nvfp4(const struct block_nvfp4 *b, size_t g, struct quant_group *w) {
    for (size_t half = 0; half < 2; half++) {
        const uint8_t scale = b->groups[2 * g + half], *q = b->q + 16 * g + 8 * half;
        for (size_t i = 0; i < 8; i++) {
            w->q[16 * half + i] = mxfp4_levels[q[i] & 15];
            w->q[16 * half + 8 + i] = mxfp4_levels[q[i] >> 4];
        }
        w->scales[half] = scale == 127 ? 0 : half_to_float((uint16_t)((scale & 127) << 7)) * 128;
    }
}

/* Sets weights 8i to 8i + 7. No magnitude is zero, so negating one never carries. */
static void set_eight(struct quant_group *w, size_t i, uint64_t magnitudes, unsigned signs) {
    uint64_t own_bits = signs * EACH_BYTE & 0x8040201008040201;
    uint64_t ones = (own_bits + 0x7f * EACH_BYTE) >> 7 & EACH_BYTE;
    uint64_t q = (magnitudes ^ ones * 0xff) + ones;
    memcpy(w->q + 8 * i, &q, sizeof q);
}

static unsigned with_eighth_sign(unsigned seven) {
    return seven | (unsigned)__builtin_parity(seven) << 7;
}

static unsigned xxs_signs(const uint8_t signs[4], size_t i) {
    uint32_t word;
    memcpy(&word, signs, sizeof word);
    return with_eighth_sign(word >> 7 * i & 127);
}

static void set_grid_scales(struct quant_group *w, uint16_t scale, unsigned first, unsigned second,
                            float divisor) {
    w->scales[0] = half_to_float(scale) * (float)(2 * first + 1) / divisor;
    w->scales[1] = half_to_float(scale) * (float)(2 * second + 1) / divisor;
}

/* Sets weights 8i to 8i + 7. The top bit of each byte keeps it from borrowing. */
static void set_iq1(struct quant_group *w, size_t i, unsigned point, bool is_lowered) {
    uint64_t q = (iq1_grid[point] + (128 - (is_lowered ? 9 : 7)) * EACH_BYTE) ^ 128 * EACH_BYTE;
    memcpy(w->q + 8 * i, &q, sizeof q);
}

static void unpack_iq1_s(const struct block_iq1_s *b, size_t g, struct quant_group *w) {
    unsigned high = b->high[g];
    for (size_t i = 0; i < 4; i++)
        set_iq1(w, i, b->points[4 * g + i] | (high >> 3 * i & 7) << 8, high >> 15);
    set_grid_scales(w, b->scale, high >> 12 & 7, high >> 12 & 7, 8);
}

static void unpack_iq1_m(const struct block_iq1_m *b, size_t g, struct quant_group *w) {
    for (size_t i = 4 * g; i < 4 * g + 4; i++)
        set_iq1(w, i % 4, b->points[i] | (field(b->high, 4, i) & 7) << 8,
                field(b->high, 4, i) >> 3);
    unsigned scales = b->groups[g / 2] >> g % 2 * 6;
    set_grid_scales(w, quant_iq1_m_scale(b), scales & 7, scales >> 3 & 7, 8);
}

static void unpack_iq2_xxs(const struct block_iq2_xxs *b, size_t g, struct quant_group *w) {
    const uint8_t *points = b->groups[g].points, *signs = b->groups[g].signs;
    for (size_t i = 0; i < 4; i++) set_eight(w, i, iq2_xxs_grid[points[i]], xxs_signs(signs, i));
    set_grid_scales(w, b->scale, signs[3] >> 4, signs[3] >> 4, 8);
}

static void unpack_iq2_xs(const struct block_iq2_xs *b, size_t g, struct quant_group *w) {
    const uint16_t *points = b->points + 4 * g;
    for (size_t i = 0; i < 4; i++)
        set_eight(w, i, iq2_xs_grid[points[i] & 511], with_eighth_sign(points[i] >> 9));
    set_grid_scales(w, b->scale, b->groups[g] & 15, b->groups[g] >> 4, 8);
}

static void unpack_iq2_s(const struct block_iq2_s *b, size_t g, struct quant_group *w) {
    for (size_t i = 4 * g; i < 4 * g + 4; i++)
        set_eight(w, i % 4, iq2_s_grid[b->points[i] | field(b->high, 2, i) << 8], b->signs[i]);
    set_grid_scales(w, b->scale, b->groups[g] & 15, b->groups[g] >> 4, 8);
}

static void unpack_iq3_xxs(const struct block_iq3_xxs *b, size_t g, struct quant_group *w) {
    const uint8_t *points = b->points + 8 * g, *signs = b->signs[g];
    for (size_t i = 0; i < 4; i++, points += 2)
        set_eight(w, i, iq3_xxs_grid[points[0]] | (uint64_t)iq3_xxs_grid[points[1]] << 32,
                  xxs_signs(signs, i));
    set_grid_scales(w, b->scale, signs[3] >> 4, signs[3] >> 4, 4);
}

static uint64_t iq3_s_point(const struct block_iq3_s *b, size_t i) {
    return iq3_s_grid[b->points[i] | field(b->high, 1, i) << 8];
}

static void unpack_iq3_s(const struct block_iq3_s *b, size_t g, struct quant_group *w) {
    for (size_t i = 4 * g; i < 4 * g + 4; i++)
        set_eight(w, i % 4, iq3_s_point(b, 2 * i) | iq3_s_point(b, 2 * i + 1) << 32, b->signs[i]);
    set_grid_scales(w, b->scale, field(b->groups, 4, g), field(b->groups, 4, g), 1);
}

void quant_unpack_group(enum quant_type type, const void *row, size_t index,
                        struct quant_group *w) {
    size_t block = index / 8, g = index % 8;
    w->mins[0] = w->mins[1] = 0;
    switch (type) {
    case QUANT_IQ4_NL: unpack_iq4_nl((const struct block_iq4_nl *)row + index, w); break;
    case QUANT_MXFP4: unpack_mxfp4((const struct block_mxfp4 *)row + index, w); break;
    case QUANT_NVFP4:
        unpack_nvfp4((const struct block_nvfp4 *)row + index / 2, index % 2, w);
        break;
    case QUANT_Q2_0: unpack_q2_0((const struct block_q2_0 *)row + index / 2, index % 2, w); break;
    case QUANT_Q2_K: unpack_q2_k((const struct block_q2_k *)row + block, g, w); break;
    case QUANT_Q3_K: unpack_q3_k((const struct block_q3_k *)row + block, g, w); break;
    case QUANT_IQ4_XS: unpack_iq4_xs((const struct block_iq4_xs *)row + block, g, w); break;
    case QUANT_IQ1_S: unpack_iq1_s((const struct block_iq1_s *)row + block, g, w); break;
    case QUANT_IQ1_M: unpack_iq1_m((const struct block_iq1_m *)row + block, g, w); break;
    case QUANT_IQ2_XXS: unpack_iq2_xxs((const struct block_iq2_xxs *)row + block, g, w); break;
    case QUANT_IQ2_XS: unpack_iq2_xs((const struct block_iq2_xs *)row + block, g, w); break;
    case QUANT_IQ2_S: unpack_iq2_s((const struct block_iq2_s *)row + block, g, w); break;
    case QUANT_IQ3_XXS: unpack_iq3_xxs((const struct block_iq3_xxs *)row + block, g, w); break;
    default:
        assert(type == QUANT_IQ3_S);
        unpack_iq3_s((const struct block_iq3_s *)row + block, g, w);
    }
}
