#include "tests/kernels/mixture_case.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "shared/model/half.h"
#include "shared/util.h"

/* Rows and tokens are drawn in no pattern from a few distinct ones. So all experts differ, and yet
 * every output of a real model's layer has a reference at little cost. */
enum { N_ROW_KINDS = 37, N_TOKEN_KINDS = 11, GROUP = 32, MAX_SHOWN = 4 };

#define NORM_EPS 1e-5f
#define WEIGHT_SIZE 0.05f /* of matmul_random_block */

/* One output may be off by six deviations, as in matmul_case.c. A row's root mean square gets only
 * three, as its errors average out, though less where a group's weights share an offset. That is
 * about 3% of an output on a GPU, and far less on the CPU. */
#define DEVIATIONS 6
#define ROW_DEVIATIONS 3

struct matrix {
    uint32_t n_rows, n_cols;
    size_t row_bytes;
    uint8_t *kinds; /* [N_ROW_KINDS][row_bytes] */
    float *decoded; /* [N_ROW_KINDS][n_cols] */
    float *scales;  /* [n_experts], or NULL */
    float *biases;  /* [n_experts][n_rows], or NULL */
};

struct mixture_case {
    struct mixture_spec spec;
    char name[200];
    float *x, *gain;
    struct kern_choice *choices;
    struct matrix w[KERN_EXPERT_MATRICES];
};

void *mixture_put_scratch(struct rig *rig, const struct mixture_shape *s, bool has_caps) {
    struct kern_limits limits = {.n_tokens = s->n_tokens,
                                 .n_cols = s->n_embd,
                                 .n_rows = s->n_embd,
                                 .n_heads = 1,
                                 .n_kv_heads = 1,
                                 .head_size = 8,
                                 .n_experts = s->n_experts,
                                 .n_choices = s->n_choices,
                                 .n_embd = s->n_embd,
                                 .n_expert_ffn = s->n_ffn,
                                 .has_capped_experts = has_caps};
    return rig_put(rig, NULL, rig->backend->ops->scratch_bytes(&limits));
}

/* Swaps the first of them with one of the `count` from there. */
static void draw(uint32_t *ranks, uint64_t count, uint64_t *seed) {
    uint32_t *other = ranks + (count > 1 ? random_next(seed) % count : 0), rank = *other;
    *other = *ranks;
    *ranks = rank;
}

/* The first n_choices of `ranks` become the token's, in any order. */
static void draw_ranks(const struct mixture_shape *s, enum routing routing, uint32_t *ranks,
                       uint64_t *seed) {
    uint32_t n_used = routing == ROUTING_EVEN ? s->n_experts : s->n_choices;
    if (routing == ROUTING_SKEWED) n_used += (s->n_experts - n_used) * 3 / 4;
    for (uint32_t i = 0; i < s->n_experts; i++) ranks[i] = i;
    for (uint32_t i = 0; i < s->n_choices; i++) {
        uint64_t count = n_used - i;
        if (routing == ROUTING_SKEWED)
            count = i ? 1 + (count * (random_next(seed) >> 32) >> 32) : 1;
        draw(ranks + i, count, seed);
    }
    for (uint32_t i = 0; i < s->n_choices; i++) draw(ranks + i, s->n_choices - i, seed);
}

struct kern_choice *random_choices(const struct mixture_shape *s, enum routing routing,
                                   uint64_t *seed) {
    struct kern_choice *choices = xcalloc((size_t)s->n_tokens * s->n_choices, sizeof *choices);
    uint32_t favourite = (uint32_t)(random_next(seed) % s->n_experts);
    for (size_t t = 0; t < s->n_tokens; t++) {
        uint32_t ranks[KERN_MAX_EXPERTS] = {0};
        draw_ranks(s, routing, ranks, seed);
        for (uint32_t i = 0; i < s->n_choices; i++)
            choices[t * s->n_choices + i] = (struct kern_choice){
                (favourite + ranks[i]) % s->n_experts, (1 + random_uniform(seed)) / 2};
    }
    return choices;
}

static size_t token_kind(uint64_t token) {
    return token < N_TOKEN_KINDS ? token : random_next(&token) % N_TOKEN_KINDS;
}

static size_t row_kind(enum kern_expert_matrix m, uint32_t expert, uint32_t row) {
    uint64_t state = (uint64_t)m << 48 | (uint64_t)expert << 32 | row;
    return random_next(&state) % N_ROW_KINDS;
}

static void make_matrix(struct mixture_case *c, enum kern_expert_matrix m, uint64_t *seed) {
    const struct mixture_shape *s = &c->spec.shape;
    enum quant_type type = c->spec.types[m];
    struct matrix *w = &c->w[m];
    w->n_rows = m == KERN_DOWN ? s->n_embd : s->n_ffn;
    w->n_cols = m == KERN_DOWN ? s->n_ffn : s->n_embd;
    w->row_bytes = quant_bytes(type, w->n_cols);
    w->kinds = xcalloc(N_ROW_KINDS, w->row_bytes);
    for (size_t at = 0; at < N_ROW_KINDS * w->row_bytes; at += quant_info(type)->block_bytes)
        matmul_random_block(type, w->kinds + at, seed);
    w->decoded = xcalloc((size_t)N_ROW_KINDS * w->n_cols, sizeof *w->decoded);
    quant_decode(type, w->kinds, w->decoded, (size_t)N_ROW_KINDS * w->n_cols);

    bool may_scale = type == QUANT_NVFP4 || (c->spec.caps.gate > 0 && !c->spec.biased);
    if (may_scale && random_next(seed) % 4) {
        w->scales = xcalloc(s->n_experts, sizeof *w->scales);
        for (size_t e = 0; e < s->n_experts; e++) w->scales[e] = 1 + random_uniform(seed) / 2;
    }
    if (!(c->spec.biased >> m & 1)) return;
    size_t count = (size_t)s->n_experts * w->n_rows;
    w->biases = xcalloc(count, sizeof *w->biases);
    for (size_t i = 0; i < count; i++) w->biases[i] = 2 * random_normal(seed);
}

/* After the norm it survives rounding to 8 bits. Gates and ups are about 4, so some get clamped. */
static void make_input(struct mixture_case *c, uint64_t *seed) {
    static const float huge_sizes[] = {0x1p20f, 1, 0x1p40f, 0x1p-30f};
    size_t n_tokens = c->spec.shape.n_tokens, n = c->spec.shape.n_embd;
    bool is_huge = c->spec.input == INPUT_HUGE;
    float gain_size = (is_huge ? 1000.f : 4) / WEIGHT_SIZE / sqrtf((float)n);
    c->gain = xcalloc(n, sizeof *c->gain);
    for (size_t i = 0; i < n; i++) c->gain[i] = gain_size * (1 + random_uniform(seed) / 2);

    c->x = xcalloc(n_tokens * n, sizeof *c->x);
    for (size_t t = 0; t < min_u64(n_tokens, N_TOKEN_KINDS); t++) {
        float *x = c->x + t * n, size = is_huge ? huge_sizes[t % ARRAY_SIZE(huge_sizes)] : 1;
        for (size_t at = 0; at < n; at += GROUP)
            if (c->spec.input != INPUT_ZEROS || (t % 3 != 1 && random_next(seed) % 4))
                matmul_random_exact_group(x + at, GROUP, size, seed);
        for (size_t i = 0; i < n; i++) x[i] /= c->gain[i];
    }
    for (size_t t = N_TOKEN_KINDS; t < n_tokens; t++)
        memcpy(c->x + t * n, c->x + token_kind(t) * n, n * sizeof *c->x);
}

static void make_name(struct mixture_case *c) {
    static const char *const routings[] = {"even", "skewed", "same"};
    const struct mixture_spec *spec = &c->spec;
    const struct mixture_shape *s = &spec->shape;
    int at = snprintf(c->name, sizeof c->name, "%u tokens (%s%s), %u of %u experts [%u][%u], %s",
                      s->n_tokens, routings[spec->routing],
                      spec->input == INPUT_HUGE    ? ", huge"
                      : spec->input == INPUT_ZEROS ? ", zeros"
                                                   : "",
                      s->n_choices, s->n_experts, s->n_ffn, s->n_embd,
                      (const char *[]){"silu", "clamped", "gelu"}[spec->gating]);
    for (int m = 0; m < KERN_EXPERT_MATRICES; m++)
        at += snprintf(c->name + at, sizeof c->name - (size_t)at, " %s%s",
                       quant_info(spec->types[m])->name, c->w[m].biases ? "+bias" : "");
}

struct mixture_case *mixture_case_new(const struct mixture_spec *spec) {
    struct mixture_case *c = xcalloc(1, sizeof *c);
    c->spec = *spec;
    struct mixture_shape *s = &c->spec.shape;
    for (int m = 0; m < KERN_EXPERT_MATRICES; m++) {
        uint32_t *n_cols = m == KERN_DOWN ? &s->n_ffn : &s->n_embd;
        *n_cols = (uint32_t)round_up(*n_cols, quant_info(spec->types[m])->block_weights);
    }
    uint64_t seed = (uint64_t)s->n_tokens << 32 | s->n_embd << 8 | spec->types[0];
    for (int m = 0; m < KERN_EXPERT_MATRICES; m++) make_matrix(c, m, &seed);
    make_input(c, &seed);
    c->choices = random_choices(s, spec->routing, &seed);
    make_name(c);
    return c;
}

void mixture_case_free(struct mixture_case *c) {
    for (struct matrix *w = c->w; w < c->w + KERN_EXPERT_MATRICES; w++) {
        free(w->biases);
        free(w->scales);
        free(w->decoded);
        free(w->kinds);
    }
    free(c->choices);
    free(c->gain);
    free(c->x);
    free(c);
}

const char *mixture_case_name(const struct mixture_case *c) {
    return c->name;
}

/* Each matrix is an odd multiple of the alignment from the one before, with poison between. */
static void place_matrices(const struct mixture_case *c, struct rig *rig, enum kern_expert_matrix m,
                           struct kern_expert *experts) {
    const struct matrix *w = &c->w[m];
    const size_t gap = KERN_EXPERT_ALIGN, n_experts = c->spec.shape.n_experts;
    size_t size = w->n_rows * w->row_bytes, lead_step = c->spec.is_as_in_cache ? 2 * gap * m : 0;
    for (int other = 0; c->spec.is_as_in_cache && other < KERN_EXPERT_MATRICES; other++)
        size = max_u64(size, c->w[other].n_rows * c->w[other].row_bytes + 16 * gap);
    size_t stride = round_up(size, 2 * gap) + gap;
    char *host = memset(xcalloc(n_experts, stride), RIG_POISON, n_experts * stride);
    for (uint32_t e = 0; e < n_experts; e++)
        for (uint32_t r = 0; r < w->n_rows; r++)
            memcpy(host + e * stride + gap + e % 4 * lead_step + r * w->row_bytes,
                   w->kinds + row_kind(m, e, r) * w->row_bytes, w->row_bytes);
    const char *device = rig_put(rig, host, n_experts * stride);
    for (uint32_t e = 0; e < n_experts; e++)
        experts[e].matrices[m] = device + e * stride + gap + e % 4 * lead_step;
    free(host);
}

struct kern_experts mixture_case_place(const struct mixture_case *c, struct rig *rig,
                                       struct kern_expert experts[KERN_MAX_EXPERTS]) {
    const struct mixture_shape *s = &c->spec.shape;
    struct kern_experts op = {.n_tokens = s->n_tokens,
                              .n_embd = s->n_embd,
                              .n_ffn = s->n_ffn,
                              .n_experts = s->n_experts,
                              .n_choices = s->n_choices,
                              .norm_eps = NORM_EPS,
                              .host_experts = experts,
                              .gating = c->spec.gating,
                              .caps = c->spec.caps};
    op.x = rig_put(rig, c->x, sizeof *c->x * s->n_tokens * s->n_embd);
    op.norm = rig_put(rig, c->gain, sizeof *c->gain * s->n_embd);
    op.choices = rig_put(rig, c->choices, sizeof *c->choices * s->n_tokens * s->n_choices);
    for (int m = 0; m < KERN_EXPERT_MATRICES; m++) {
        const struct matrix *w = &c->w[m];
        op.types[m] = c->spec.types[m];
        place_matrices(c, rig, m, experts);
        if (w->scales) op.scales[m] = rig_put(rig, w->scales, sizeof(float) * s->n_experts);
        if (w->biases)
            op.biases[m] = rig_put(rig, w->biases, sizeof(float) * s->n_experts * w->n_rows);
    }
    op.outputs = rig_put(rig, NULL, mixture_output_count(&op) * sizeof(float));
    op.scratch = mixture_put_scratch(rig, s, c->spec.caps.gate > 0);
    return op;
}

/* A number, and the variance of what a back end may get for it. */
struct estimate {
    double value, variance;
};

/* A vector times each kind of row. */
struct products {
    bool is_known;
    struct estimate of[N_ROW_KINDS];
};

struct reference {
    const struct mixture_case *c;
    const struct rig *rig;
    struct products gates[N_TOKEN_KINDS], ups[N_TOKEN_KINDS];
    struct products downs[][N_TOKEN_KINDS]; /* for each expert */
};

/* A relative rounding of weights is charged at the group's largest, since a small weight may be the
 * difference of two large terms. */
static struct products multiply(const struct matrix *w, const struct estimate *x, double rounding) {
    struct products p = {.is_known = true};
    for (size_t kind = 0; kind < N_ROW_KINDS; kind++)
        for (size_t at = 0; at < w->n_cols; at += GROUP) {
            double w_most = 0, x_squares = 0;
            for (size_t i = at; i < at + GROUP; i++) {
                double weight = w->decoded[kind * w->n_cols + i], square = weight * weight;
                p.of[kind].value += weight * x[i].value;
                p.of[kind].variance += square * x[i].variance;
                x_squares += x[i].value * x[i].value;
                w_most = square > w_most ? square : w_most;
            }
            p.of[kind].variance += rounding * rounding * w_most * x_squares;
        }
    return p;
}

static void multiply_token(struct reference *ref, size_t kind) {
    const struct mixture_case *c = ref->c;
    size_t n = c->spec.shape.n_embd;
    const float *x = c->x + kind * n;
    struct estimate *normed = xcalloc(n, sizeof *normed);
    double squares = 0;
    for (size_t i = 0; i < n; i++) squares += (double)x[i] * x[i];
    for (size_t i = 0; i < n; i++)
        normed[i].value = x[i] / sqrt(squares / (double)n + NORM_EPS) * c->gain[i];
    ref->gates[kind] = multiply(&c->w[KERN_GATE], normed, ref->rig->rounding);
    ref->ups[kind] = multiply(&c->w[KERN_UP], normed, ref->rig->rounding);
    free(normed);
}

/* A bias is added in a few float steps. */
static struct estimate row_of(const struct mixture_case *c, enum kern_expert_matrix m,
                              const struct products *p, uint32_t expert, uint32_t row) {
    const struct matrix *w = &c->w[m];
    struct estimate e = p->of[row_kind(m, expert, row)];
    double scale = w->scales ? w->scales[expert] : 1;
    double bias = w->biases ? w->biases[(size_t)expert * w->n_rows + row] : 0;
    return (struct estimate){scale * e.value + bias,
                             scale * scale * e.variance + 0x1p-46 * bias * bias};
}

/* The slope of either gate stays below 1.1, and a fast exponential is good to 2^-16. */
static struct estimate apply_gating(const struct mixture_spec *spec, struct estimate gate,
                                    struct estimate up) {
    enum kern_gating gating = spec->gating;
    double slope = 1, steepest = 1.1;
    if (gating == KERN_GATING_GELU) {
        slope = 2 * sqrt(2 / M_PI) * (1 + 0.044715 * gate.value * gate.value);
        steepest = 1.13;
    }
    if (gating == KERN_GATING_CLAMPED) {
        slope = KERN_CLAMPED_SLOPE;
        gate.value = fmin(gate.value, KERN_CLAMPED_LIMIT);
        up.value = fmax(-KERN_CLAMPED_LIMIT, fmin(up.value, KERN_CLAMPED_LIMIT)) + 1;
    }
    double height = gate.value;
    if (spec->caps.are_hard) {
        height = gate.value = fmin(gate.value, spec->caps.gate);
        up.value = fmax(-spec->caps.up, fmin(up.value, spec->caps.up));
    } else if (spec->caps.gate > 0) {
        height = spec->caps.gate * tanh(gate.value / spec->caps.gate);
        up.value = spec->caps.up * tanh(up.value / spec->caps.up);
    }
    double opening = height / (1 + exp(-slope * gate.value)), value = opening * up.value;
    return (struct estimate){value, steepest * steepest * gate.variance *
                                            (up.value * up.value + up.variance) +
                                        opening * opening * up.variance + 0x1p-32 * value * value};
}

static struct estimate step_of(const struct estimate group[GROUP]) {
    struct estimate most = {0};
    for (size_t i = 0; i < GROUP; i++)
        if (fabs(group[i].value) > fabs(most.value)) most = group[i];
    return (struct estimate){fabs(most.value) / 127, most.variance / (127 * 127)};
}

/* A GPU may round to 8 bits or to more, which moves each value evenly within a step at most. */
static void allow_8_bits(struct estimate group[GROUP]) {
    double step = step_of(group).value;
    for (size_t i = 0; i < GROUP; i++) group[i].variance += step * step / 12;
}

/* The CPU is known to. Only a value next to the middle of two steps may go either way. */
static void round_to_8_bits(struct estimate group[GROUP]) {
    struct estimate step = step_of(group);
    for (struct estimate *e = group; e < group + GROUP && step.value > 0; e++) {
        double q = rint(e->value / step.value);
        double margin = step.value / 2 - fabs(e->value - q * step.value);
        e->value = q * step.value;
        e->variance += q * q * step.variance;
        if (margin < DEVIATIONS * sqrt(e->variance)) e->variance += step.value * step.value / 4;
    }
}

static const struct products *downs_of(struct reference *ref, size_t kind, uint32_t expert) {
    const struct mixture_case *c = ref->c;
    struct products *downs = &ref->downs[expert][kind];
    if (downs->is_known) return downs;
    if (!ref->gates[kind].is_known) multiply_token(ref, kind);

    uint32_t n_ffn = c->spec.shape.n_ffn;
    struct estimate *hidden = xcalloc(n_ffn, sizeof *hidden);
    for (uint32_t r = 0; r < n_ffn; r++)
        hidden[r] = apply_gating(&c->spec, row_of(c, KERN_GATE, &ref->gates[kind], expert, r),
                                 row_of(c, KERN_UP, &ref->ups[kind], expert, r));
    for (size_t at = 0; at < n_ffn; at += GROUP)
        if (!ref->rig->is_cpu)
            allow_8_bits(hidden + at);
        else if (quant_info(c->spec.types[KERN_DOWN])->block_weights > 1)
            round_to_8_bits(hidden + at);
    *downs = multiply(&c->w[KERN_DOWN], hidden, ref->rig->rounding);
    free(hidden);
    return downs;
}

static bool is_poison(float value) {
    return float_bits(value) == 0x01010101u * RIG_POISON;
}

/* These two return NULL, or what is wrong with a row, which the caller frees. */
static char *judge_untouched(const float *got, uint32_t n_embd) {
    for (uint32_t i = 0; i < n_embd; i++)
        if (!is_poison(got[i])) return xasprintf("left out, but [%u] became %.7g", i, got[i]);
    return NULL;
}

static char *judge_computed(const struct mixture_case *c, const struct products *downs,
                            uint32_t expert, const float *got) {
    uint32_t n_embd = c->spec.shape.n_embd, n_unwritten = 0;
    struct verdict v = {0};
    double variances = 0;
    for (uint32_t r = 0; r < n_embd; r++) {
        struct estimate e = row_of(c, KERN_DOWN, downs, expert, r);
        verdict_add(&v, r, got[r], e.value, DEVIATIONS * sqrt(e.variance));
        variances += e.variance;
        n_unwritten += is_poison(got[r]);
    }
    double error = sqrt(v.error_squares / v.wanted_squares);
    if (v.n_bad)
        return xasprintf("%zu of %u wrong (%u never written), relative error %.2g; [%zu] is %.7g, "
                         "not %.7g +- %.2g",
                         v.n_bad, n_embd, n_unwritten, error, v.first_bad, v.got, v.wanted,
                         v.tolerance);
    if (v.error_squares <= ROW_DEVIATIONS * ROW_DEVIATIONS * variances) return NULL;
    return xasprintf("each value is near, but the relative error is %.2g, above %.2g", error,
                     ROW_DEVIATIONS * sqrt(variances / v.wanted_squares));
}

/* Says where a row stands among its expert's, as faults tend to follow that. */
static void show_fault(const struct mixture_case *c, size_t row, const char *fault) {
    const struct mixture_shape *s = &c->spec.shape;
    uint32_t expert = c->choices[row].expert, n_before = 0, n_all = 0;
    for (size_t i = 0; i < (size_t)s->n_tokens * s->n_choices; i++) {
        n_all += c->choices[i].expert == expert;
        n_before += c->choices[i].expert == expert && i < row;
    }
    printf("  outputs[%zu][%zu] (expert %u, which has %u tokens, %u before this): %s\n",
           row / s->n_choices, row % s->n_choices, expert, n_all, n_before, fault);
}

bool mixture_case_check(const struct mixture_case *c, struct rig *rig,
                        const struct kern_experts *op) {
    struct reference *ref = xcalloc(1, sizeof *ref + op->n_experts * sizeof *ref->downs);
    ref->c = c;
    ref->rig = rig;
    float *outputs = rig_get(rig, op->outputs, mixture_output_count(op) * sizeof *outputs);
    size_t n_rows = (size_t)op->n_tokens * op->n_choices, n_bad = 0;
    for (size_t row = 0; row < n_rows; row++) {
        uint32_t expert = c->choices[row].expert;
        size_t kind = token_kind(row / op->n_choices);
        const float *got = outputs + row * op->n_embd;
        char *fault = op->host_experts[expert].matrices[0]
                          ? judge_computed(c, downs_of(ref, kind, expert), expert, got)
                          : judge_untouched(got, op->n_embd);
        if (fault && n_bad++ < MAX_SHOWN) show_fault(c, row, fault);
        free(fault);
    }
    if (n_bad) printf("  %zu of %zu rows are wrong\n", n_bad, n_rows);
    free(outputs);
    free(ref);
    return n_bad == 0;
}
