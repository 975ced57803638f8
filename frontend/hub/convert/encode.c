#include "frontend/hub/convert/encode.h"

#include <errno.h>
#include <float.h>
#include <math.h>
#include <string.h>

#include "shared/model/half.h"

enum { Q8_WEIGHTS = 32, Q8_MAX = 127 };

/* To nearest, ties to even. */
static uint16_t bf16_from_float(float value) {
    uint32_t bits = float_bits(value);
    return (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

/* roundf, which is a library call on baseline x86-64. A double holds the sum exactly. */
static int8_t round_half_away(float value) {
    return (int8_t)(value + copysign(0.5, value));
}

static void encode_q8_0(const float *weights, struct block_q8_0 *block) {
    float largest = 0;
    for (int i = 0; i < Q8_WEIGHTS; i++)
        largest = fabsf(weights[i]) > largest ? fabsf(weights[i]) : largest;
    float scale = largest / Q8_MAX, inverse = scale >= FLT_MIN ? 1 / scale : 0;
    block->scale = half_from_float(scale);
    for (int i = 0; i < Q8_WEIGHTS; i++) block->q[i] = round_half_away(weights[i] * inverse);
}

static int check_range(enum quant_type type, const float *weights, size_t n_weights,
                       struct err *err) {
    float limit = type == QUANT_F16 ? HALF_MAX : type == QUANT_Q8_0 ? HALF_MAX * Q8_MAX : FLT_MAX;
    for (size_t i = 0; i < n_weights; i++) {
        if (fabsf(weights[i]) <= limit) continue;
        if (!isfinite(weights[i])) return err_set(err, EINVAL, "it holds a NaN or an infinity");
        return err_set(err, ERANGE, "a weight of %g is too large for %s; pull it as :BF16",
                       weights[i], quant_info(type)->name);
    }
    return 0;
}

int encode_weights(enum quant_type type, const float *weights, size_t n_weights, void *blocks,
                   struct err *err) {
    if (check_range(type, weights, n_weights, err) < 0) return -1;
    uint16_t *halves = blocks;
    switch (type) {
    case QUANT_Q8_0:
        for (size_t b = 0; b < n_weights / Q8_WEIGHTS; b++)
            encode_q8_0(weights + b * Q8_WEIGHTS, (struct block_q8_0 *)blocks + b);
        break;
    case QUANT_F16:
        for (size_t i = 0; i < n_weights; i++) halves[i] = half_from_float(weights[i]);
        break;
    case QUANT_BF16:
        for (size_t i = 0; i < n_weights; i++) halves[i] = bf16_from_float(weights[i]);
        break;
    default: memcpy(blocks, weights, n_weights * sizeof *weights);
    }
    return 0;
}
