#include "tests/kernels/matmul_case.h"

#include <assert.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "shared/model/half.h"
#include "shared/util.h"

/* Rows and tokens are drawn in no pattern from a few distinct ones, so that every output of a large
 * product has a reference at little cost. */
enum { N_ROW_KINDS = 23, N_TOKEN_KINDS = 11, GROUP = 32 };

#define NORM_EPS 1e-5f

/* An error is a sum of many small independent ones. Six deviations are passed once in 5e8. */
#define DEVIATIONS 6

struct product {
    double value;
    double term_squares;   /* over the groups of 32 columns: (largest weight)^2 * sum of x^2 */
    double step_variances; /* over the columns: weight^2 * variance of x's rounding to 8 bits */
};

struct matmul_case {
    struct matmul_spec spec;
    char name[160];
    float *x, *gain, *residual, *biases[KERN_MAX_MATRICES];
    uint8_t *w[KERN_MAX_MATRICES];
    float scales[KERN_MAX_MATRICES]; /* of whole matrices; a 1 is passed as NULL */
    struct product products[KERN_MAX_MATRICES][N_TOKEN_KINDS][N_ROW_KINDS];
};

const enum quant_type matmul_types[] = {
    QUANT_F32,     QUANT_F16,   QUANT_BF16,    QUANT_Q4_0,  QUANT_Q4_1,
    QUANT_Q5_0,    QUANT_Q5_1,  QUANT_Q8_0,    QUANT_Q2_K,  QUANT_Q3_K,
    QUANT_Q4_K,    QUANT_Q5_K,  QUANT_Q6_K,    QUANT_MXFP4, QUANT_IQ4_NL,
    QUANT_IQ4_XS,  QUANT_IQ3_S, QUANT_IQ3_XXS, QUANT_IQ2_S, QUANT_IQ2_XS,
    QUANT_IQ2_XXS, QUANT_Q2_0,  QUANT_IQ1_S,   QUANT_IQ1_M, QUANT_NVFP4};

enum quant_type matmul_type_at(uint32_t turn) {
    return matmul_types[turn % ARRAY_SIZE(matmul_types)];
}

struct matmul_spec matmul_spec_of(enum quant_type type, enum kern_epilogue epilogue,
                                  uint32_t n_tokens, uint32_t n_rows, uint32_t n_cols) {
    return (struct matmul_spec){
        .n_tokens = n_tokens,
        .n_cols = (uint32_t)round_up(n_cols, quant_info(type)->block_weights),
        .epilogue = epilogue,
        .n_matrices = epilogue == KERN_SWIGLU ? 2 : 1,
        .w = {{.type = type, .n_rows = n_rows}, {.type = type, .n_rows = n_rows}},
    };
}

static uint32_t kind_of(uint32_t index, uint32_t n_kinds) {
    uint64_t state = index;
    return index < n_kinds ? index : (uint32_t)(random_next(&state) % n_kinds);
}

static void repeat_kinds(void *rows, size_t row_bytes, uint32_t n_rows, uint32_t n_kinds) {
    for (uint32_t r = n_kinds; r < n_rows; r++)
        memcpy((char *)rows + r * row_bytes, (char *)rows + kind_of(r, n_kinds) * row_bytes,
               row_bytes);
}

static uint16_t random_scale(uint64_t *seed, float size) {
    return half_from_float(size * (1 + random_uniform(seed) / 2));
}

static void set_iq1_m_scale(struct block_iq1_m *b, uint16_t scale) {
    for (int i = 0; i < 4; i++)
        b->groups[i] = (uint16_t)((b->groups[i] & 0xfff) | scale >> 4 * i << 12);
}

/* They give weights of about 0.05, as in real models, and offsets that centre them. */
void matmul_random_scales(enum quant_type type, void *block, uint64_t *seed) {
    float size = random_next(seed) & 1 ? 0.1f : -0.1f, weight = random_normal(seed) * 0.05f;
    uint16_t *halves = block;
    switch (type) {
    case QUANT_F32: memcpy(block, &weight, sizeof weight); break;
    case QUANT_F16: halves[0] = half_from_float(weight); break;
    case QUANT_BF16: halves[0] = (uint16_t)(float_bits(weight) >> 16); break;
    case QUANT_Q4_0: halves[0] = random_scale(seed, size / 8); break;
    case QUANT_Q5_0: halves[0] = random_scale(seed, size / 16); break;
    case QUANT_Q8_0: halves[0] = random_scale(seed, size / 128); break;
    case QUANT_Q2_0: halves[0] = random_scale(seed, size / 2); break;
    case QUANT_Q4_1:
    case QUANT_Q5_1:
        halves[0] = random_scale(seed, size / (type == QUANT_Q4_1 ? 8 : 16));
        halves[1] = random_scale(seed, -size);
        break;
    case QUANT_Q4_K:
    case QUANT_Q5_K:
        halves[0] = random_scale(seed, size / 32 / (type == QUANT_Q4_K ? 8 : 16));
        halves[1] = random_scale(seed, size / 32);
        break;
    case QUANT_Q6_K:
        ((struct block_q6_k *)block)->scale = random_scale(seed, size / 32 / 64);
        break;
    case QUANT_Q2_K:
        ((struct block_q2_k *)block)->scale = random_scale(seed, size / 8 / 2);
        ((struct block_q2_k *)block)->min_scale = random_scale(seed, size * 0.75f / 8);
        break;
    case QUANT_Q3_K: ((struct block_q3_k *)block)->scale = random_scale(seed, size / 16 / 4); break;
    case QUANT_MXFP4: ((struct block_mxfp4 *)block)->exponent = 120 + random_next(seed) % 3; break;
    case QUANT_IQ4_NL: halves[0] = random_scale(seed, size / 128); break;
    case QUANT_IQ4_XS: halves[0] = random_scale(seed, size / 16 / 128); break;
    case QUANT_IQ3_S: halves[0] = random_scale(seed, size / 16 / 16); break;
    case QUANT_IQ3_XXS: halves[0] = random_scale(seed, size / 4 / 64); break;
    case QUANT_IQ2_S:
    case QUANT_IQ2_XS:
    case QUANT_IQ2_XXS: halves[0] = random_scale(seed, size / 2 / 48); break;
    case QUANT_IQ1_S: halves[0] = random_scale(seed, size / 16); break;
    case QUANT_IQ1_M: set_iq1_m_scale(block, random_scale(seed, size / 16)); break;
    case QUANT_NVFP4: /* below 2^-5, and half of them subnormal */
        for (int g = 0; g < 4; g++)
            ((struct block_nvfp4 *)block)->groups[g] = random_next(seed) % 16;
        break;
    default: abort();
    }
}

void matmul_random_block(enum quant_type type, void *block, uint64_t *seed) {
    uint32_t size = quant_info(type)->block_bytes;
    for (uint32_t i = 0; i < size; i++) ((uint8_t *)block)[i] = (uint8_t)random_next(seed);
    matmul_random_scales(type, block, seed);
}

static uint8_t *random_matrix(const struct matmul_spec *spec, struct kern_matrix w,
                              uint64_t *seed) {
    size_t row_bytes = quant_bytes(w.type, spec->n_cols);
    uint8_t *data = xcalloc(w.n_rows, row_bytes);
    for (uint32_t r = 0; r < min_u64(w.n_rows, N_ROW_KINDS); r++) {
        if (spec->input == INPUT_ZEROS && r % 5 == 1) continue;
        for (size_t at = 0; at < row_bytes; at += quant_info(w.type)->block_bytes)
            matmul_random_block(w.type, data + r * row_bytes + at, seed);
    }
    repeat_kinds(data, row_bytes, w.n_rows, N_ROW_KINDS);
    return data;
}

static bool is_exact(enum matmul_input input) {
    return input != INPUT_NORMAL && input != INPUT_OUTLIERS;
}

void matmul_random_exact_group(float *x, size_t n, float size, uint64_t *seed) {
    assert(n > 0);
    float step = ldexpf(size, -5 - (int)(random_next(seed) % 3));
    for (size_t i = 0; i < n; i++) x[i] = step * rintf(random_uniform(seed) * 127);
    x[random_next(seed) % n] = step * copysignf(127, random_uniform(seed));
}

static void random_token(const struct matmul_spec *spec, uint32_t kind, float *x, uint64_t *seed) {
    if (!is_exact(spec->input)) {
        for (uint32_t i = 0; i < spec->n_cols; i++)
            x[i] =
                random_normal(seed) * (spec->input == INPUT_OUTLIERS && i % 211 == 5 ? 1000.f : 1);
        return;
    }
    static const float huge_sizes[] = {0x1p20f, 1, 0x1p40f, 0x1p-30f};
    float size = spec->input == INPUT_HUGE ? huge_sizes[kind % ARRAY_SIZE(huge_sizes)] : 1;
    for (uint32_t at = 0; at < spec->n_cols; at += GROUP)
        if (spec->input != INPUT_ZEROS || (kind % 3 != 1 && random_next(seed) % 4))
            matmul_random_exact_group(x + at, min_u64(GROUP, spec->n_cols - at), size, seed);
}

static void make_input(struct matmul_case *c, uint64_t *seed) {
    uint32_t n_cols = c->spec.n_cols;
    c->x = xcalloc((size_t)c->spec.n_tokens * n_cols, sizeof *c->x);
    c->gain = xcalloc(n_cols, sizeof *c->gain);
    for (uint32_t i = 0; i < n_cols; i++)
        c->gain[i] = c->spec.has_norm ? 1 + random_uniform(seed) / 2 : 1;
    for (uint32_t t = 0; t < min_u64(c->spec.n_tokens, N_TOKEN_KINDS); t++) {
        float *x = c->x + (size_t)t * n_cols;
        random_token(&c->spec, t, x, seed);
        for (uint32_t i = 0; i < n_cols; i++) x[i] /= c->gain[i]; /* exact after the norm */
    }
    repeat_kinds(c->x, n_cols * sizeof *c->x, c->spec.n_tokens, N_TOKEN_KINDS);
}

static void normalize(const struct matmul_case *c, const float *x, double *normed) {
    uint32_t n = c->spec.n_cols;
    double squares = 0;
    for (uint32_t i = 0; i < n; i++) squares += (double)x[i] * x[i];
    double factor = c->spec.has_norm ? 1 / sqrt(squares / n + NORM_EPS) : 1;
    for (uint32_t i = 0; i < n; i++) normed[i] = x[i] * factor * c->gain[i];
}

/* Of the squares of 32 columns. */
struct group_squares {
    double sum, most;
};

/* A row or a token, filled up with zeros to whole groups. */
struct operand {
    double *values;
    struct group_squares *groups;
};

static struct operand operand_new(size_t n_groups) {
    return (struct operand){xcalloc(n_groups * GROUP, sizeof(double)),
                            xcalloc(n_groups, sizeof(struct group_squares))};
}

static void operand_free(struct operand o) {
    free(o.groups);
    free(o.values);
}

static void square_groups(struct operand o, size_t n_groups) {
    for (size_t g = 0; g < n_groups; g++) {
        double sum = 0, most = 0;
        for (size_t i = g * GROUP; i < (g + 1) * GROUP; i++) {
            double square = o.values[i] * o.values[i];
            sum += square;
            most = square > most ? square : most;
        }
        o.groups[g] = (struct group_squares){sum, most};
    }
}

/* Rounding to 8 bits moves each x of a group evenly within a step of (largest |x|) / 127, which is
 * a variance of step^2 / 12. Halves and bfloat16 move it less. A relative rounding of weights is
 * charged at the group's largest, since a small weight may be the difference of two large terms. */
static struct product multiply(struct operand w, struct operand x, size_t n_groups) {
    struct product p = {0};
    double sums[GROUP] = {0}; /* apart, so that a compiler can vectorize them */
    for (size_t g = 0; g < n_groups; g++) {
        for (size_t i = 0; i < GROUP; i++)
            sums[i] += w.values[g * GROUP + i] * x.values[g * GROUP + i];
        p.term_squares += w.groups[g].most * x.groups[g].sum;
        p.step_variances += w.groups[g].sum * x.groups[g].most / (127.0 * 127 * 12);
    }
    for (size_t i = 0; i < GROUP; i++) p.value += sums[i];
    return p;
}

static void make_reference(struct matmul_case *c) {
    const struct matmul_spec *s = &c->spec;
    size_t n_kinds = min_u64(s->n_tokens, N_TOKEN_KINDS), n = s->n_cols;
    size_t n_groups = div_up(n, GROUP);
    struct operand x[N_TOKEN_KINDS], w = operand_new(n_groups);
    float *row = xcalloc(n, sizeof *row);
    for (size_t t = 0; t < n_kinds; t++) {
        x[t] = operand_new(n_groups);
        normalize(c, c->x + t * n, x[t].values);
        square_groups(x[t], n_groups);
    }
    for (uint32_t m = 0; m < s->n_matrices; m++)
        for (size_t r = 0; r < min_u64(s->w[m].n_rows, N_ROW_KINDS); r++) {
            quant_decode(s->w[m].type, c->w[m] + quant_bytes(s->w[m].type, r * n), row, n);
            for (size_t i = 0; i < n; i++) w.values[i] = (double)row[i] * c->scales[m];
            square_groups(w, n_groups);
            for (size_t t = 0; t < n_kinds; t++) c->products[m][t][r] = multiply(w, x[t], n_groups);
        }
    for (size_t t = 0; t < n_kinds; t++) operand_free(x[t]);
    operand_free(w);
    free(row);
}

static void make_name(struct matmul_case *c) {
    static const char *const epilogues[] = {"store", "add", "swiglu"};
    static const char *const inputs[] = {"exact", "normal", "outliers", "huge", "zeros"};
    const struct matmul_spec *s = &c->spec;
    int at = snprintf(c->name, sizeof c->name, "%u tokens (%s%s), %s", s->n_tokens,
                      inputs[s->input], s->has_norm ? ", norm" : "", epilogues[s->epilogue]);
    for (uint32_t m = 0; m < s->n_matrices; m++)
        at += snprintf(c->name + at, sizeof c->name - (size_t)at, " %s[%u][%u]%s",
                       quant_info(s->w[m].type)->name, s->w[m].n_rows, s->n_cols,
                       s->has_bias[m] ? "+bias" : "");
}

static float *random_floats(size_t count, uint64_t *seed) {
    float *values = xcalloc(count, sizeof *values);
    for (size_t i = 0; i < count; i++) values[i] = random_normal(seed);
    return values;
}

struct matmul_case *matmul_case_new(const struct matmul_spec *spec) {
    struct matmul_case *c = xcalloc(1, sizeof *c);
    uint64_t seed = (uint64_t)spec->n_tokens << 32 | spec->n_cols << 8 | spec->w[0].type;
    c->spec = *spec;
    make_name(c);
    make_input(c, &seed);
    for (uint32_t m = 0; m < spec->n_matrices; m++)
        c->w[m] = random_matrix(spec, spec->w[m], &seed);
    if (spec->epilogue == KERN_ADD)
        c->residual = random_floats((size_t)spec->n_tokens * spec->w[0].n_rows, &seed);
    for (uint32_t m = 0; m < spec->n_matrices; m++)
        if (spec->has_bias[m]) c->biases[m] = random_floats(spec->w[m].n_rows, &seed);
    for (uint32_t m = 0; m < spec->n_matrices; m++) {
        bool is_scaled = spec->w[m].type == QUANT_NVFP4 && random_next(&seed) % 4;
        c->scales[m] = is_scaled ? 1 + random_uniform(&seed) / 2 : 1;
    }
    make_reference(c);
    return c;
}

void matmul_case_free(struct matmul_case *c) {
    for (uint32_t m = 0; m < c->spec.n_matrices; m++) {
        free(c->biases[m]);
        free(c->w[m]);
    }
    free(c->residual);
    free(c->gain);
    free(c->x);
    free(c);
}

const char *matmul_case_name(const struct matmul_case *c) {
    return c->name;
}

struct kern_matmul matmul_case_place(const struct matmul_case *c, struct rig *rig) {
    const struct matmul_spec *s = &c->spec;
    struct kern_limits limits = {.n_tokens = s->n_tokens,
                                 .n_cols = s->n_cols,
                                 .n_heads = 1,
                                 .n_kv_heads = 1,
                                 .head_size = 8};
    struct kern_matmul op = {.n_tokens = s->n_tokens,
                             .n_cols = s->n_cols,
                             .norm_eps = NORM_EPS,
                             .epilogue = s->epilogue,
                             .n_matrices = s->n_matrices};
    op.x = rig_put(rig, c->x, (size_t)s->n_tokens * s->n_cols * sizeof(float));
    if (s->has_norm) op.norm = rig_put(rig, c->gain, s->n_cols * sizeof(float));
    for (uint32_t m = 0; m < s->n_matrices; m++) {
        size_t n_rows = s->w[m].n_rows;
        op.w[m] = s->w[m];
        op.w[m].data = rig_put(rig, c->w[m], quant_bytes(s->w[m].type, n_rows * s->n_cols));
        if (c->scales[m] != 1) op.scales[m] = rig_put(rig, &c->scales[m], sizeof(float));
        if (c->biases[m]) op.biases[m] = rig_put(rig, c->biases[m], n_rows * sizeof(float));
        if (m < matmul_n_outputs(&op))
            op.y[m] = rig_put(rig, c->residual, s->n_tokens * n_rows * sizeof(float));
        limits.n_rows = (uint32_t)max_u64(limits.n_rows, n_rows);
    }
    /* Only the output matrix is this tall, and its rows do not count. */
    if (s->n_matrices == 1 && s->epilogue == KERN_STORE && limits.n_rows > KERN_MAX_COLS)
        limits.n_rows = s->n_cols;
    op.scratch = rig_put(rig, NULL, rig->backend->ops->scratch_bytes(&limits));
    return op;
}

struct estimate {
    double value, tolerance;
};

/* With exact input and 4,096 columns, this is 0.01% of a typical output on the CPU and 0.5% on a
 * GPU, where one wrong weight moves it by 2% and one dropped block by 9%. */
static struct estimate estimate_product(const struct matmul_case *c, const struct rig *rig,
                                        const struct product *p) {
    double variance = rig->rounding * rig->rounding * p->term_squares;
    if (!is_exact(c->spec.input)) variance += p->step_variances;
    return (struct estimate){p->value, DEVIATIONS * sqrt(variance)};
}

/* SiLU's slope stays below 1.1, and a fast exponential is good to 2^-16. */
static struct estimate estimate_swiglu(struct estimate gate, struct estimate up) {
    double silu = gate.value / (1 + exp(-gate.value)), silu_tolerance = 1.1 * gate.tolerance;
    return (struct estimate){silu * up.value, silu_tolerance * (fabs(up.value) + up.tolerance) +
                                                  fabs(silu) * up.tolerance +
                                                  0x1p-16 * fabs(silu * up.value)};
}

static bool check_output(const struct matmul_case *c, const struct rig *rig, uint32_t m,
                         const float *y) {
    struct estimate kinds[N_TOKEN_KINDS][N_ROW_KINDS];
    for (int t = 0; t < N_TOKEN_KINDS; t++)
        for (int r = 0; r < N_ROW_KINDS; r++) {
            kinds[t][r] = estimate_product(c, rig, &c->products[m][t][r]);
            if (c->spec.epilogue == KERN_SWIGLU)
                kinds[t][r] =
                    estimate_swiglu(kinds[t][r], estimate_product(c, rig, &c->products[1][t][r]));
        }

    struct verdict verdict = {0};
    size_t at = 0;
    for (uint32_t t = 0; t < c->spec.n_tokens; t++) {
        const struct estimate *token = kinds[kind_of(t, N_TOKEN_KINDS)];
        for (uint32_t r = 0; r < c->spec.w[m].n_rows; r++, at++) {
            struct estimate e = token[kind_of(r, N_ROW_KINDS)];
            /* These are added in a few float steps. */
            double residual = c->residual ? c->residual[at] : 0;
            double bias = c->biases[m] ? c->biases[m][r] : 0;
            verdict_add(&verdict, at, y[at], e.value + residual + bias,
                        e.tolerance + 0x1p-21 * (fabs(residual) + fabs(bias)));
        }
    }
    static const char *const names[] = {"y[0]", "y[1]", "y[2]", "y[3]"};
    return verdict_passes(&verdict, names[m], c->spec.w[m].n_rows);
}

bool matmul_case_check(const struct matmul_case *c, struct rig *rig, const struct kern_matmul *op) {
    bool passed = true;
    for (uint32_t m = 0; m < matmul_n_outputs(op); m++) {
        float *y = rig_get(rig, op->y[m], (size_t)op->n_tokens * op->w[m].n_rows * sizeof *y);
        passed &= check_output(c, rig, m, y);
        free(y);
    }
    return passed;
}
