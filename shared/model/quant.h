/* GGUF's tensor types: their block layouts, and the plain decoder that defines each one. */
#ifndef NTX_SHARED_MODEL_QUANT_H
#define NTX_SHARED_MODEL_QUANT_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The types that ntx computes with, by GGUF's numbers. */
enum quant_type {
    QUANT_F32 = 0,
    QUANT_F16 = 1,
    QUANT_Q4_0 = 2,
    QUANT_Q4_1 = 3,
    QUANT_Q5_0 = 6,
    QUANT_Q5_1 = 7,
    QUANT_Q8_0 = 8,
    QUANT_Q2_K = 10,
    QUANT_Q3_K = 11,
    QUANT_Q4_K = 12,
    QUANT_Q5_K = 13,
    QUANT_Q6_K = 14,
    QUANT_IQ2_XXS = 16,
    QUANT_IQ2_XS = 17,
    QUANT_IQ3_XXS = 18,
    QUANT_IQ1_S = 19,
    QUANT_IQ4_NL = 20,
    QUANT_IQ3_S = 21,
    QUANT_IQ2_S = 22,
    QUANT_IQ4_XS = 23,
    QUANT_IQ1_M = 29,
    QUANT_BF16 = 30,
    QUANT_MXFP4 = 39,
    QUANT_NVFP4 = 40,
    QUANT_Q2_0 = 42,
    QUANT_TYPE_END = 44, /* above every number that quant_info knows */
};

/* Blocks of 32 weights. `scale` and `offset` are halves. Weight i < 16 is the low nibble of
 * q[i], weight 16 + i its high nibble, and bit i of `high` is weight i's fifth bit. */
struct block_q4_0 { /* scale * (q - 8) */
    uint16_t scale;
    uint8_t q[16];
};
struct block_q4_1 { /* scale * q + offset */
    uint16_t scale, offset;
    uint8_t q[16];
};
struct block_q5_0 { /* scale * (q - 16) */
    uint16_t scale;
    uint8_t high[4], q[16];
};
struct block_q5_1 { /* scale * q + offset */
    uint16_t scale, offset;
    uint8_t high[4], q[16];
};
struct block_q8_0 { /* scale * q */
    uint16_t scale;
    int8_t q[32];
};

/* The same nibbles, as indices into the tables of quant_codes.h. */
struct block_iq4_nl { /* scale * iq4_levels[q] */
    uint16_t scale;
    uint8_t q[16];
};
struct block_mxfp4 { /* 2^(exponent - 128) * mxfp4_levels[q]; at odd addresses too */
    uint8_t exponent, q[16];
};

/* 64 weights in 4 groups of 16: groups[g] / 2 * mxfp4_levels[q]. A group's scale is an E4M3 float
 * without its sign. Weight 16g + i < 16g + 8 is the low nibble of q[8g + i], and weight 16g + 8 + i
 * its high nibble. */
struct block_nvfp4 {
    uint8_t groups[4], q[32];
};

/* 64 weights, of which weight 4i + j has bits 2j and 2j + 1 of q[i]. */
struct block_q2_0 { /* scale * (q - 1) */
    uint16_t scale;
    uint8_t q[16];
};

/* 256 weights in 16 groups of 16. Weight 128h + 32j + i has bits 2j and 2j + 1 of q[32h + i]. */
struct block_q2_k { /* scale * (groups[g] & 15) * q - min_scale * (groups[g] >> 4) */
    uint8_t groups[16], q[64];
    uint16_t scale, min_scale;
};

/* scale * (group scale - 32) * (q - 4). Bit j of high[i] is the third bit of weight 32j + i. Group
 * g's scale is nibble g / 8 of groups[g % 8] under bit pair g / 4 of groups[8 + g % 4]. */
struct block_q3_k {
    uint8_t high[32], q[64], groups[12];
    uint16_t scale;
};

/* Blocks of 256 weights in 8 groups of 32: scale * group scale * q - min_scale * group min.
 * Groups 2j and 2j + 1 are the low and high nibbles of q[32j ...], and bit g of high[i] is the
 * fifth bit of weight i in group g. quant_k_group unpacks `groups`. */
struct block_q4_k {
    uint16_t scale, min_scale;
    uint8_t groups[12], q[128];
};
struct block_q5_k {
    uint16_t scale, min_scale;
    uint8_t groups[12], high[32], q[128];
};

/* 256 weights in 16 groups of 16: scale * groups[g] * (q - 32). Weight 128h + 32j + i has nibble
 * j / 2 of low[64h + 32(j % 2) + i] under bits 2j and 2j + 1 of high[32h + i]. */
struct block_q6_k {
    uint8_t low[128], high[64];
    int8_t groups[16];
    uint16_t scale;
};

/* 8 groups like IQ4_NL's blocks: scale * (group scale - 32) * iq4_levels[q]. Group g's scale is
 * nibble g of `groups` under bit pair g of `groups_high`. */
struct block_iq4_xs {
    uint16_t scale, groups_high;
    uint8_t groups[4], q[128];
};

/* Blocks of 256 weights that are points of a grid in quant_codes.h, with signs: a set bit negates.
 * A weight is scale * (2s + 1) * magnitude / a divisor, where s is its group's 4-bit scale. Arrays
 * of bits, bit pairs and nibbles start at the low end of their first byte.
 *
 * Three types store only 7 signs for 8 weights; the last makes the number of set bits even. In the
 * XXS types 32 weights have a 32-bit word, `signs`, of four such sevens under s. */
struct block_iq2_xxs { /* divisor 8 */
    uint16_t scale;
    struct {
        uint8_t points[4], signs[4];
    } groups[8];
};
struct block_iq2_xs { /* divisor 8; an s for 16 weights; points[i] has 9 bits under 7 signs */
    uint16_t scale, points[32];
    uint8_t groups[8];
};
struct block_iq2_s { /* divisor 8; an s for 16 weights; points[i] lies under bit pair i of `high` */
    uint16_t scale;
    uint8_t points[32], signs[32], high[8], groups[8];
};
struct block_iq3_xxs { /* divisor 4 */
    uint16_t scale;
    uint8_t points[64], signs[8][4];
};
struct block_iq3_s { /* divisor 1; an s for 32 weights; points[i] lies under bit i of `high` */
    uint16_t scale;
    uint8_t points[64], high[8], signs[32], groups[4];
};

/* Blocks of 256 weights that are points of iq1_grid, with indices of 11 bits, of which `points` has
 * the low 8. A weight is scale * (2s + 1) * (level - 7) / 8, where s is a 3-bit scale; or with a
 * bit that lowers it, level - 9. */
struct block_iq1_s {
    uint16_t scale;
    uint8_t points[32];
    uint16_t high[8]; /* for 32 weights, from the low end: 3 bits of 4 points, s, and that bit */
};
struct block_iq1_m {
    uint8_t points[32], high[16]; /* a nibble for each point: that bit over 3 bits of its index */
    uint16_t groups[4];           /* an s for 16 weights, four times, under a nibble of the scale */
};

static inline uint16_t quant_iq1_m_scale(const struct block_iq1_m *b) {
    const uint16_t *g = b->groups;
    return (uint16_t)(g[0] >> 12 | g[1] >> 12 << 4 | g[2] >> 12 << 8 | g[3] >> 12 << 12);
}

/* The 6-bit scale and min of group g of a Q4_K or Q5_K block. */
static inline void quant_k_group(const uint8_t groups[12], int g, int *scale, int *min) {
    *scale = g < 4 ? groups[g] & 63 : (groups[g + 4] & 15) | (groups[g - 4] >> 6) << 4;
    *min = g < 4 ? groups[g + 4] & 63 : groups[g + 4] >> 4 | (groups[g] >> 6) << 4;
}

struct quant_info {
    const char *name;
    uint32_t block_weights, block_bytes;
    void (*decode_block)(const void *block, float *weights); /* NULL if ntx cannot run the type */
};

/* Knows every type that GGUF defines, supported or not; NULL for any other number. */
const struct quant_info *quant_info(uint32_t type);

/* The name of a type that only forks of llama.cpp publish files in, or NULL. */
const char *quant_fork_name(uint32_t type);

/* "F32, F16, ...", for messages. */
const char *quant_supported_names(void);

/* For supported types and whole blocks. */
size_t quant_bytes(enum quant_type type, size_t n_weights);
void quant_decode(enum quant_type type, const void *blocks, float *weights, size_t n_weights);

#ifdef __cplusplus
}
#endif

#endif
