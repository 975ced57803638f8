/* IEEE binary16 and bfloat16 in portable C, bit for bit as F16C and CUDA convert them. */
#ifndef NTX_SHARED_MODEL_HALF_H
#define NTX_SHARED_MODEL_HALF_H

#include <stdint.h>
#include <string.h>

#define HALF_MAX 65504.0f

static inline float float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline uint32_t float_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float bf16_to_float(uint16_t value) {
    return float_from_bits((uint32_t)value << 16);
}

static inline float half_to_float(uint16_t half) {
    uint32_t sign = (uint32_t)(half & 0x8000) << 16, rest = half & 0x7fff;
    if (rest >= 0x7c00) return float_from_bits(sign | 0x7f800000 | rest << 13);
    if (rest < 0x0400) return float_from_bits(sign | float_bits((float)rest * 0x1p-24f));
    return float_from_bits(sign | ((rest << 13) + ((127 - 15) << 23)));
}

/* Rounds to nearest, ties to even; beyond the largest half it gives infinity. */
static inline uint16_t half_from_float(float value) {
    uint32_t sign = float_bits(value) >> 16 & 0x8000, rest = float_bits(value) & 0x7fffffff;
    if (rest > 0x7f800000) return (uint16_t)(sign | 0x7e00);
    if (rest >= float_bits(65520.0f)) return (uint16_t)(sign | 0x7c00);
    /* Floats near 0.5 are 2^-24 apart, as subnormal halves are, so the addition does the rounding.
     */
    if (rest < float_bits(0x1p-14f))
        return (uint16_t)(sign | (float_bits(float_from_bits(rest) + 0.5f) - float_bits(0.5f)));
    rest += 0xfff + (rest >> 13 & 1) - ((127 - 15) << 23);
    return (uint16_t)(sign | rest >> 13);
}

#endif
