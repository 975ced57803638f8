/* The inner loops in plain C, with fixed lengths where that lets a compiler vectorize them. */
#include <math.h>

#include "kernels/cpu/isa.h"
#include "shared/model/half.h"
#include "shared/model/quant_groups.h"
#include "shared/util.h"

enum { LANES = 8, HALF_GROUP = GROUP_COLS / 2 };

/* Compilers map this to any processor's vectors, but will not vectorize shifts of bytes unasked. */
typedef uint64_t word_pair __attribute__((vector_size(16)));
#define EACH_BYTE UINT64_C(0x0101010101010101)

static void normalize(const float *x, const float *gain, float eps, float *out, uint32_t n_cols) {
    double squares = 0; /* in a float they overflow from 2^64 */
    for (uint32_t i = 0; i < n_cols; i++) squares += (double)x[i] * x[i];
    float factor = (float)(1 / sqrt(squares / n_cols + eps));
    for (uint32_t i = 0; i < n_cols; i++) out[i] = x[i] * factor * gain[i];
}

static void quantize(const float x[TILE_COLS], struct tile *tile) {
    for (size_t g = 0; g < TILE_GROUPS; g++, x += GROUP_COLS) {
        uint32_t most_bits = 0; /* as integers, so that a NaN wins and reaches the result */
        for (int i = 0; i < GROUP_COLS; i++)
            most_bits = (uint32_t)max_u64(most_bits, float_bits(fabsf(x[i])));
        float most = float_from_bits(most_bits), factor = most >= GROUP_FLOOR ? 127 / most : 0;
        int sums[2] = {0};
        for (size_t i = 0; i < GROUP_COLS; i++) {
            int8_t q = (int8_t)lrintf(x[i] * factor);
            tile->q[g * GROUP_COLS + i] = q;
            sums[i / HALF_GROUP] += q;
        }
        tile->scales[g] = most / 127;
        tile->sums[g] = tile->scales[g] * (float)(sums[0] + sums[1]);
        tile->half_sums[2 * g] = (int16_t)sums[0];
        tile->half_sums[2 * g + 1] = (int16_t)sums[1];
    }
}

static void set_scale(struct quant_group *w, float scale, float offset) {
    w->scales[0] = w->scales[1] = scale;
    w->mins[0] = w->mins[1] = -offset;
}

/* Takes `width` bits from bit `from` of each source byte and sets them at bit `to` of each q. */
static inline void add_bits(int8_t *q, const void *source, size_t count, size_t from, int width,
                            int to) {
    for (size_t at = 0; at < count; at += sizeof(word_pair)) {
        word_pair bits, words;
        memcpy(&bits, (const char *)source + at, sizeof bits);
        memcpy(&words, q + at, sizeof words);
        words |= (bits >> from & EACH_BYTE * ((1u << width) - 1)) << to;
        memcpy(q + at, &words, sizeof words);
    }
}

static inline void unpack_nibbles(struct quant_group *w, const uint8_t *q, const uint8_t *high) {
    add_bits(w->q, q, HALF_GROUP, 0, 4, 0);
    add_bits(w->q + HALF_GROUP, q, HALF_GROUP, 4, 4, 0);
    for (size_t at = 0; high && at < GROUP_COLS; at += HALF_GROUP, high += 2) {
        /* Byte j keeps bit j, and the addition carries that up to bit 7. */
        word_pair spread = {EACH_BYTE * high[0], EACH_BYTE * high[1]};
        spread = (spread & 0x8040201008040201) + EACH_BYTE * 0x7f;
        add_bits(w->q + at, &spread, HALF_GROUP, 7, 1, 4);
    }
}

static void unpack_k(struct quant_group *w, uint16_t block_scale, uint16_t min_scale,
                     const uint8_t *groups, const uint8_t *q, const uint8_t *high, size_t g) {
    int scale, min;
    quant_k_group(groups, (int)g, &scale, &min);
    set_scale(w, half_to_float(block_scale) * (float)scale, -half_to_float(min_scale) * (float)min);
    add_bits(w->q, q + g / 2 * GROUP_COLS, GROUP_COLS, g % 2 * 4, 4, 0);
    if (high) add_bits(w->q, high, GROUP_COLS, g, 1, 4);
}

static void unpack_q6_k(struct quant_group *w, const struct block_q6_k *b, size_t g) {
    add_bits(w->q, b->low + g / 4 * 64 + g % 2 * 32, GROUP_COLS, g % 4 / 2 * 4, 4, 0);
    add_bits(w->q, b->high + g / 4 * 32, GROUP_COLS, g % 4 * 2, 2, 4);
    for (int i = 0; i < GROUP_COLS; i++) w->q[i] -= 32;
    for (size_t i = 0; i < 2; i++)
        w->scales[i] = half_to_float(b->scale) * (float)b->groups[2 * g + i];
}

/* Group `index` of a row, into zeros. */
static void unpack(struct quant_group *w, enum quant_type type, const void *row, size_t index) {
    size_t block = index / TILE_GROUPS, g = index % TILE_GROUPS;
    switch (type) {
    case QUANT_Q4_0: {
        const struct block_q4_0 *b = (const struct block_q4_0 *)row + index;
        unpack_nibbles(w, b->q, NULL);
        set_scale(w, half_to_float(b->scale), -8 * half_to_float(b->scale));
        break;
    }
    case QUANT_Q4_1: {
        const struct block_q4_1 *b = (const struct block_q4_1 *)row + index;
        unpack_nibbles(w, b->q, NULL);
        set_scale(w, half_to_float(b->scale), half_to_float(b->offset));
        break;
    }
    case QUANT_Q5_0: {
        const struct block_q5_0 *b = (const struct block_q5_0 *)row + index;
        unpack_nibbles(w, b->q, b->high);
        set_scale(w, half_to_float(b->scale), -16 * half_to_float(b->scale));
        break;
    }
    case QUANT_Q5_1: {
        const struct block_q5_1 *b = (const struct block_q5_1 *)row + index;
        unpack_nibbles(w, b->q, b->high);
        set_scale(w, half_to_float(b->scale), half_to_float(b->offset));
        break;
    }
    case QUANT_Q8_0: {
        const struct block_q8_0 *b = (const struct block_q8_0 *)row + index;
        memcpy(w->q, b->q, sizeof w->q);
        set_scale(w, half_to_float(b->scale), 0);
        break;
    }
    case QUANT_Q4_K: {
        const struct block_q4_k *b = (const struct block_q4_k *)row + block;
        unpack_k(w, b->scale, b->min_scale, b->groups, b->q, NULL, g);
        break;
    }
    case QUANT_Q5_K: {
        const struct block_q5_k *b = (const struct block_q5_k *)row + block;
        unpack_k(w, b->scale, b->min_scale, b->groups, b->q, b->high, g);
        break;
    }
    case QUANT_Q6_K: unpack_q6_k(w, (const struct block_q6_k *)row + block, g); break;
    default: quant_unpack_group(type, row, index, w);
    }
}

static float dot_half_group(const int8_t *w, const int8_t *x) {
    int sum = 0;
    for (int i = 0; i < HALF_GROUP; i++) sum += w[i] * x[i];
    return (float)sum;
}

static float dot_group(const struct quant_group *w, const struct tile *x, size_t g) {
    const int8_t *q = x->q + g * GROUP_COLS;
    float sum = w->scales[0] * dot_half_group(w->q, q) +
                w->scales[1] * dot_half_group(w->q + HALF_GROUP, q + HALF_GROUP);
    if (w->mins[1] != w->mins[0]) sum -= (w->mins[1] - w->mins[0]) * (float)x->half_sums[2 * g + 1];
    return sum * x->scales[g] - w->mins[0] * x->sums[g];
}

static void dot_tiles(const struct dots *d) {
    for (size_t r = 0; r < d->n_rows; r++) {
        const char *row = (const char *)d->rows + quant_bytes(d->type, r * d->n_cols);
        for (uint32_t t = 0; t < d->n_tokens; t++) d->out[t][r] = 0;
        for (size_t g = 0; g < d->n_cols / GROUP_COLS; g++) {
            const struct tile *tiles = d->tiles + g / TILE_GROUPS * d->n_tokens;
            struct quant_group w = {0};
            unpack(&w, d->type, row, g);
            for (uint32_t t = 0; t < d->n_tokens; t++)
                d->out[t][r] += dot_group(&w, &tiles[t], g % TILE_GROUPS);
        }
    }
}

static void load_floats(enum quant_type type, const void *rows, size_t at, float w[LANES]) {
    const uint16_t *halves = (const uint16_t *)rows + at;
    if (type == QUANT_F32)
        memcpy(w, (const float *)rows + at, LANES * sizeof *w);
    else if (type == QUANT_F16)
        for (int i = 0; i < LANES; i++) w[i] = half_to_float(halves[i]);
    else
        for (int i = 0; i < LANES; i++) w[i] = bf16_to_float(halves[i]);
}

static void dot_floats(const struct dots *d) {
    for (size_t r = 0; r < d->n_rows; r++) {
        float sums[ISA_TOKENS][LANES], w[LANES];
        memset(sums, 0, d->n_tokens * sizeof *sums);
        for (size_t at = 0; at < d->n_cols; at += LANES) {
            load_floats(d->type, d->rows, r * d->n_cols + at, w);
            for (size_t t = 0; t < d->n_tokens; t++)
                for (size_t i = 0; i < LANES; i++)
                    sums[t][i] += w[i] * d->floats[t * d->n_cols + at + i];
        }
        for (uint32_t t = 0; t < d->n_tokens; t++) {
            d->out[t][r] = 0;
            for (int i = 0; i < LANES; i++) d->out[t][r] += sums[t][i];
        }
    }
}

static void swiglu(float gate[ISA_ROWS], const float *up, uint32_t count) {
    for (uint32_t i = 0; i < count; i++) gate[i] = gate[i] / (1 + expf(-gate[i])) * up[i];
}

static void to_halves(const float *x, uint16_t *out, uint32_t count) {
    for (uint32_t i = 0; i < count; i++)
        out[i] = half_from_float(fabsf(x[i]) > HALF_MAX ? copysignf(HALF_MAX, x[i]) : x[i]);
}

static void soften(struct softmax *softmax, float scores[ISA_ROWS], uint32_t n_scores, float *sums,
                   uint32_t n_cols) {
    float most = softmax->most;
    for (uint32_t i = 0; i < n_scores; i++) most = scores[i] > most ? scores[i] : most;
    float shrink = expf(softmax->most - most), total = 0;
    for (uint32_t i = 0; i < n_cols; i++) sums[i] *= shrink;
    for (uint32_t i = 0; i < n_scores; i++) total += scores[i] = expf(scores[i] - most);
    *softmax = (struct softmax){most, softmax->total * shrink + total};
}

static void blend(const struct blend *b) {
    for (size_t r = 0; r < b->n_rows; r++)
        for (size_t at = 0; at < b->n_cols; at += LANES) {
            float v[LANES];
            load_floats(QUANT_F16, b->rows, r * b->n_cols + at, v);
            for (size_t t = 0; t < b->n_tokens; t++) {
                float weight = b->weights[t][r], *sums = b->sums + t * b->n_cols + at;
                for (int i = 0; i < LANES; i++) sums[i] += weight * v[i];
            }
        }
}

static void delta_step(const struct delta_step *s, const float *from, float *to, const float *v,
                       float *read) {
    float by_k[DELTA_STRIP] = {0}, by_q[DELTA_STRIP] = {0}, d[DELTA_STRIP];
    for (size_t key = 0; key < DELTA_SIZE; key++)
        for (size_t i = 0; i < DELTA_STRIP; i++) {
            by_k[i] += from[key * DELTA_STRIP + i] * s->k[key];
            by_q[i] += from[key * DELTA_STRIP + i] * s->q[key];
        }
    for (size_t i = 0; i < DELTA_STRIP; i++) {
        d[i] = s->beta * (v[i] - s->decay * by_k[i]);
        read[i] = s->decay * by_q[i] + s->overlap * d[i];
    }
    for (size_t key = 0; to && key < DELTA_SIZE; key++) {
        float row[DELTA_STRIP];
        for (size_t i = 0; i < DELTA_STRIP; i++)
            row[i] = s->decay * from[key * DELTA_STRIP + i] + s->k[key] * d[i];
        memcpy(to + key * DELTA_STRIP, row, sizeof row);
    }
}

const struct isa isa_portable = {
    .name = "portable C",
    .normalize = normalize,
    .quantize = quantize,
    .dot_floats = dot_floats,
    .dot_tiles = dot_tiles,
    .swiglu = swiglu,
    .to_halves = to_halves,
    .soften = soften,
    .blend = blend,
    .delta_step = delta_step,
};
