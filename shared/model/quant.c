#include "shared/model/quant.h"

#include <pthread.h>
#include <string.h>

#include "shared/model/half.h"
#include "shared/model/quant_groups.h"

static void decode_f32(const void *block, float *weights) {
    memcpy(weights, block, sizeof *weights);
}

static void decode_f16(const void *block, float *weights) {
    *weights = half_to_float(*(const uint16_t *)block);
}

static void decode_bf16(const void *block, float *weights) {
    *weights = bf16_to_float(*(const uint16_t *)block);
}

static int nibble(const uint8_t q[16], int i) {
    return q[i % 16] >> i / 16 * 4 & 15;
}

static int five_bits(const uint8_t q[16], const uint8_t high[4], int i) {
    return nibble(q, i) | (high[i / 8] >> i % 8 & 1) << 4;
}

static void decode_q4_0(const void *block, float *restrict weights) {
    const struct block_q4_0 *b = block;
    float scale = half_to_float(b->scale);
    for (int i = 0; i < 32; i++) weights[i] = scale * (float)(nibble(b->q, i) - 8);
}

static void decode_q4_1(const void *block, float *restrict weights) {
    const struct block_q4_1 *b = block;
    float scale = half_to_float(b->scale), offset = half_to_float(b->offset);
    for (int i = 0; i < 32; i++) weights[i] = scale * (float)nibble(b->q, i) + offset;
}

static void decode_q5_0(const void *block, float *restrict weights) {
    const struct block_q5_0 *b = block;
    float scale = half_to_float(b->scale);
    for (int i = 0; i < 32; i++) weights[i] = scale * (float)(five_bits(b->q, b->high, i) - 16);
}

static void decode_q5_1(const void *block, float *restrict weights) {
    const struct block_q5_1 *b = block;
    float scale = half_to_float(b->scale), offset = half_to_float(b->offset);
    for (int i = 0; i < 32; i++) weights[i] = scale * (float)five_bits(b->q, b->high, i) + offset;
}

static void decode_q8_0(const void *block, float *restrict weights) {
    const struct block_q8_0 *b = block;
    float scale = half_to_float(b->scale);
    for (int i = 0; i < 32; i++) weights[i] = scale * (float)b->q[i];
}

/* Q4_K is Q5_K without high bits. A prompt's embeddings pass through here, so compilers should be
 * able to vectorize the inner loops. */
static void decode_k(uint16_t block_scale, uint16_t min_scale, const uint8_t *groups,
                     const uint8_t *q, const uint8_t *high, float *restrict weights) {
    for (int g = 0; g < 8; g++) {
        int group_scale, group_min;
        quant_k_group(groups, g, &group_scale, &group_min);
        float scale = half_to_float(block_scale) * (float)group_scale;
        float min = half_to_float(min_scale) * (float)group_min;
        for (int i = 0; i < 32; i++) {
            int value = (q[g / 2 * 32 + i] >> g % 2 * 4 & 15) | (high[i] >> g & 1) << 4;
            *weights++ = scale * (float)value - min;
        }
    }
}

static void decode_q4_k(const void *block, float *restrict weights) {
    const struct block_q4_k *b = block;
    decode_k(b->scale, b->min_scale, b->groups, b->q, (const uint8_t[32]){0}, weights);
}

static void decode_q5_k(const void *block, float *restrict weights) {
    const struct block_q5_k *b = block;
    decode_k(b->scale, b->min_scale, b->groups, b->q, b->high, weights);
}

static void decode_q6_k(const void *block, float *restrict weights) {
    const struct block_q6_k *b = block;
    float scale = half_to_float(b->scale);
    for (int g = 0; g < 16; g++) {
        int h = g / 8, j = g / 2 % 4, first = g % 2 * 16;
        const uint8_t *low = &b->low[64 * h + 32 * (j % 2) + first],
                      *high = &b->high[32 * h + first];
        for (int i = 0; i < 16; i++) {
            int value = (low[i] >> j / 2 * 4 & 15) | (high[i] >> 2 * j & 3) << 4;
            *weights++ = scale * (float)b->groups[g] * (float)(value - 32);
        }
    }
}

static void decode_groups(enum quant_type type, const void *block, float *restrict weights) {
    for (size_t g = 0; g < quant_info(type)->block_weights / 32; g++) {
        struct quant_group w;
        quant_unpack_group(type, block, g, &w);
        for (int half = 0; half < 2; half++, weights += 16)
            for (int i = 0; i < 16; i++)
                weights[i] = w.scales[half] * (float)w.q[16 * half + i] - w.mins[half];
    }
}

#define DECODE_BY_GROUPS(name, type)                                                               \
    static void name(const void *block, float *weights) {                                          \
        decode_groups(type, block, weights);                                                       \
    }

DECODE_BY_GROUPS(decode_q2_0, QUANT_Q2_0)
DECODE_BY_GROUPS(decode_q2_k, QUANT_Q2_K)
DECODE_BY_GROUPS(decode_q3_k, QUANT_Q3_K)
DECODE_BY_GROUPS(decode_iq1_s, QUANT_IQ1_S)
DECODE_BY_GROUPS(decode_iq1_m, QUANT_IQ1_M)
DECODE_BY_GROUPS(decode_iq2_xxs, QUANT_IQ2_XXS)
DECODE_BY_GROUPS(decode_iq2_xs, QUANT_IQ2_XS)
DECODE_BY_GROUPS(decode_iq2_s, QUANT_IQ2_S)
DECODE_BY_GROUPS(decode_iq3_xxs, QUANT_IQ3_XXS)
DECODE_BY_GROUPS(decode_iq3_s, QUANT_IQ3_S)
DECODE_BY_GROUPS(decode_iq4_nl, QUANT_IQ4_NL)
DECODE_BY_GROUPS(decode_iq4_xs, QUANT_IQ4_XS)
DECODE_BY_GROUPS(decode_mxfp4, QUANT_MXFP4)
DECODE_BY_GROUPS(decode_nvfp4, QUANT_NVFP4)

static const struct quant_info types[QUANT_TYPE_END] = {
    [QUANT_F32] = {"F32", 1, 4, decode_f32},
    [QUANT_F16] = {"F16", 1, 2, decode_f16},
    [QUANT_BF16] = {"BF16", 1, 2, decode_bf16},
    [QUANT_Q4_0] = {"Q4_0", 32, sizeof(struct block_q4_0), decode_q4_0},
    [QUANT_Q4_1] = {"Q4_1", 32, sizeof(struct block_q4_1), decode_q4_1},
    [QUANT_Q5_0] = {"Q5_0", 32, sizeof(struct block_q5_0), decode_q5_0},
    [QUANT_Q5_1] = {"Q5_1", 32, sizeof(struct block_q5_1), decode_q5_1},
    [QUANT_Q8_0] = {"Q8_0", 32, sizeof(struct block_q8_0), decode_q8_0},
    [QUANT_Q4_K] = {"Q4_K", 256, sizeof(struct block_q4_k), decode_q4_k},
    [QUANT_Q5_K] = {"Q5_K", 256, sizeof(struct block_q5_k), decode_q5_k},
    [QUANT_Q6_K] = {"Q6_K", 256, sizeof(struct block_q6_k), decode_q6_k},
    [QUANT_Q2_0] = {"Q2_0", 64, sizeof(struct block_q2_0), decode_q2_0},
    [QUANT_Q2_K] = {"Q2_K", 256, sizeof(struct block_q2_k), decode_q2_k},
    [QUANT_Q3_K] = {"Q3_K", 256, sizeof(struct block_q3_k), decode_q3_k},
    [QUANT_IQ1_S] = {"IQ1_S", 256, sizeof(struct block_iq1_s), decode_iq1_s},
    [QUANT_IQ1_M] = {"IQ1_M", 256, sizeof(struct block_iq1_m), decode_iq1_m},
    [QUANT_IQ2_XXS] = {"IQ2_XXS", 256, sizeof(struct block_iq2_xxs), decode_iq2_xxs},
    [QUANT_IQ2_XS] = {"IQ2_XS", 256, sizeof(struct block_iq2_xs), decode_iq2_xs},
    [QUANT_IQ2_S] = {"IQ2_S", 256, sizeof(struct block_iq2_s), decode_iq2_s},
    [QUANT_IQ3_XXS] = {"IQ3_XXS", 256, sizeof(struct block_iq3_xxs), decode_iq3_xxs},
    [QUANT_IQ3_S] = {"IQ3_S", 256, sizeof(struct block_iq3_s), decode_iq3_s},
    [QUANT_IQ4_NL] = {"IQ4_NL", 32, sizeof(struct block_iq4_nl), decode_iq4_nl},
    [QUANT_IQ4_XS] = {"IQ4_XS", 256, sizeof(struct block_iq4_xs), decode_iq4_xs},
    [QUANT_MXFP4] = {"MXFP4", 32, sizeof(struct block_mxfp4), decode_mxfp4},
    [QUANT_NVFP4] = {"NVFP4", 64, sizeof(struct block_nvfp4), decode_nvfp4},
    /* Known only so that a header can be checked and the type refused by name. */
    [9] = {"Q8_1", 32, 36, NULL},
    [15] = {"Q8_K", 256, 292, NULL},
    [24] = {"I8", 1, 1, NULL},
    [25] = {"I16", 1, 2, NULL},
    [26] = {"I32", 1, 4, NULL},
    [27] = {"I64", 1, 8, NULL},
    [28] = {"F64", 1, 8, NULL},
    [34] = {"TQ1_0", 256, 54, NULL},
    [35] = {"TQ2_0", 256, 66, NULL},
    [41] = {"Q1_0", 128, 18, NULL},
    [43] = {"F8_E4M3", 1, 1, NULL},
};

const struct quant_info *quant_info(uint32_t type) {
    return type < QUANT_TYPE_END && types[type].name ? &types[type] : NULL;
}

const char *quant_fork_name(uint32_t type) {
    /* Forks disagree about some numbers. */
    /* clang-format off */
    static const struct {
        uint32_t type;
        const char *name;
    } forks[] = {
        {36, "I2_S"}, {133, "Q6_0"}, {134, "IQ1_BN"}, {135, "IQ2_BN"}, {137, "IQ2_K"},
        {138, "IQ3_K"}, {139, "IQ4_K"}, {140, "IQ5_K"}, {141, "IQ6_K"}, {142, "PQ2_0"},
        {143, "PTQ1_0"}, {144, "IQ4_KS or TQ2_T"}, {145, "IQ2_KS or TQK6"},
        {146, "IQ4_KSS or TQK7"}, {147, "TQP5"}, {148, "TQP6"}, {149, "TQP7"}, {152, "IQ5_KS"},
        {153, "IQ2_KT"}, {154, "IQ3_KT"}, {155, "IQ4_KT"}, {156, "IQ3_KS"}, {157, "IQ2_KL"},
        {158, "IQ1_KT"}, {208, "Q8_0_R8"}, {219, "IQ1_S_R4"}, {229, "IQ1_M_R4"}, {337, "IQ2_K_R4"},
        {338, "IQ3_K_R4"}, {339, "IQ4_K_R4"}, {340, "IQ5_K_R4"}, {344, "IQ4_KS_R4"},
        {352, "IQ5_KS_R4"},
    };
    /* clang-format on */
    for (size_t i = 0; i < sizeof forks / sizeof *forks; i++)
        if (forks[i].type == type) return forks[i].name;
    return NULL;
}

static char supported_names[QUANT_TYPE_END * sizeof "IQ2_XXS, "];

static void list_supported_names(void) {
    char *end = supported_names;
    for (int type = 0; type < QUANT_TYPE_END; type++)
        if (types[type].decode_block)
            end = stpcpy(stpcpy(end, end > supported_names ? ", " : ""), types[type].name);
}

const char *quant_supported_names(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, list_supported_names);
    return supported_names;
}

size_t quant_bytes(enum quant_type type, size_t n_weights) {
    return n_weights / types[type].block_weights * types[type].block_bytes;
}

void quant_decode(enum quant_type type, const void *blocks, float *weights, size_t n_weights) {
    const struct quant_info *info = &types[type];
    const uint8_t *block = blocks;
    for (size_t i = 0; i < n_weights; i += info->block_weights, block += info->block_bytes)
        info->decode_block(block, weights + i);
}
