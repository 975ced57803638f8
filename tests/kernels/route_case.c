#include "tests/kernels/route_case.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "shared/util.h"

enum { DEVIATIONS = 6, N_TIED_KINDS = 3, MAX_SHOWN = 4, N_LISTED_TOKENS = 50 };

static float *random_floats(size_t count, float mean, float size, uint64_t *seed) {
    float *values = xcalloc(count, sizeof *values);
    for (size_t i = 0; i < count; i++) values[i] = mean + size * random_normal(seed);
    return values;
}

static const float *hand_over(struct rig *rig, float *host, size_t count) {
    const float *device = rig_put(rig, host, count * sizeof *host);
    free(host);
    return device;
}

static float bad_number(size_t turn) {
    static const float numbers[] = {NAN, INFINITY, -NAN, -INFINITY};
    return numbers[turn % ARRAY_SIZE(numbers)];
}

struct kern_route route_case_place(struct rig *rig, const struct mixture_shape *s,
                                   enum scores scores, bool has_bias) {
    static const float huge_sizes[] = {0x1p20f, 1, 0x1p40f, 0x1p-30f};
    uint64_t seed = (uint64_t)s->n_tokens << 32 | s->n_embd << 9 | s->n_experts;
    size_t n = s->n_embd;
    float *x = random_floats(s->n_tokens * n, 0, 1, &seed);
    for (size_t t = 0; t < s->n_tokens; t++) {
        for (size_t i = t * n; i < (t + 1) * n; i++) {
            if (scores == SCORES_HUGE) x[i] *= huge_sizes[t % ARRAY_SIZE(huge_sizes)];
            if (scores == SCORES_TIED && t % 3 == 1) x[i] = 0;
        }
        if (scores == SCORES_BAD_TOKENS && t % 3 == 0)
            x[t * n + t % KERN_EXPERT_MULTIPLE] = bad_number(t);
    }

    float spread = scores == SCORES_HUGE ? 100 : 1;
    float *router = random_floats(s->n_experts * n, 0, spread / sqrtf((float)n), &seed);
    float *bias = random_floats(s->n_experts, scores == SCORES_NEGATIVE ? -200 : 0, 0.3f, &seed);
    for (size_t e = 0; e < s->n_experts; e++) {
        if (scores == SCORES_TIED && e >= N_TIED_KINDS) {
            size_t twin = random_next(&seed) % N_TIED_KINDS;
            memcpy(router + e * n, router + twin * n, n * sizeof *router);
            bias[e] = bias[twin];
        }
        if (scores == SCORES_BAD_EXPERTS && e % 50 != 1)
            *(has_bias ? &bias[e] : &router[e * n]) = s->n_tokens % 2 ? bad_number(e) : -INFINITY;
    }

    struct kern_route op = {.n_tokens = s->n_tokens,
                            .n_embd = s->n_embd,
                            .n_experts = s->n_experts,
                            .n_choices = s->n_choices,
                            .norm_eps = 1e-5f};
    op.x = hand_over(rig, x, s->n_tokens * n);
    op.norm = hand_over(rig, random_floats(n, 1, 0.2f, &seed), n);
    op.router = hand_over(rig, router, s->n_experts * n);
    op.bias = hand_over(rig, bias, s->n_experts);
    if (!has_bias) op.bias = NULL;
    op.choices = rig_put(rig, NULL, sizeof *op.choices * s->n_tokens * s->n_choices);
    op.scratch = mixture_put_scratch(rig, s, false);
    return op;
}

void route_case_share(struct rig *rig, struct kern_route *op) {
    uint64_t seed = op->n_embd;
    float size = 2 / sqrtf((float)op->n_embd);
    op->shared_router = hand_over(rig, random_floats(op->n_embd, 0, size, &seed), op->n_embd);
    op->shared_weights = rig_put(rig, NULL, op->n_tokens * sizeof(float));
}

void route_case_scale(struct rig *rig, struct kern_route *op) {
    uint64_t seed = op->n_experts;
    op->expert_scales = hand_over(rig, random_floats(op->n_experts, 1, 0.2f, &seed), op->n_experts);
}

void route_case_use_sigmoid(struct rig *rig, struct kern_route *op,
                            struct kern_sigmoid_routing routing, enum scores scores) {
    uint64_t seed = op->n_experts;
    float *bias = random_floats(op->n_experts, scores == SCORES_NEGATIVE ? -3 : 0,
                                scores == SCORES_TIED ? 0 : 0.1f, &seed);
    op->rank_bias = hand_over(rig, bias, op->n_experts);
    op->sigmoid = routing;
}

void route_case_use_roots(struct rig *rig, struct kern_route *op, bool is_listed) {
    uint32_t table[N_LISTED_TOKENS * KERN_MAX_CHOICES], tokens[N_LISTED_TOKENS];
    uint64_t seed = op->n_experts;
    op->weighs_by_root = true;
    if (!is_listed) return;
    for (size_t i = 0; i < ARRAY_SIZE(table); i++) table[i] = random_next(&seed) % op->n_experts;
    for (size_t i = 0; i < ARRAY_SIZE(tokens); i++)
        tokens[i] = random_next(&seed) % N_LISTED_TOKENS;
    op->listed_experts = rig_put(rig, table, sizeof table);
    op->tokens = rig_put(rig, tokens, sizeof tokens);
    op->rank_bias = NULL;
}

/* Of one token. */
struct true_scores {
    double of[KERN_MAX_EXPERTS];
    double tolerance; /* of any of them; not finite if one of them is not */
};

/* Every back end keeps floats here, so the rounding is the CPU's. */
static struct true_scores score(const struct kern_route *host, const float *x) {
    size_t n = host->n_embd;
    double squares = 0;
    for (size_t i = 0; i < n; i++) squares += (double)x[i] * x[i];
    double factor = host->norm ? 1 / sqrt(squares / (double)n + host->norm_eps) : 1;

    struct true_scores s = {0};
    for (size_t e = 0; e < host->n_experts; e++) {
        double sum = 0, term_squares = 0, bias = host->bias ? host->bias[e] : 0;
        for (size_t i = 0; i < n; i++) {
            double term =
                x[i] * factor * (host->norm ? host->norm[i] : 1) * host->router[e * n + i];
            sum += term;
            term_squares += term * term;
        }
        s.of[e] = sum + bias;
        double tolerance =
            DEVIATIONS * RIG_CPU_ROUNDING * sqrt(term_squares) + 0x1p-22 * fabs(bias);
        s.tolerance = isfinite(s.of[e]) ? fmax(s.tolerance, tolerance) : INFINITY;
    }
    return s;
}

/* These two return NULL, or what is wrong with a token's choices, which the caller frees. */
static char *judge_experts(const struct kern_route *op, const struct true_scores *s,
                           const struct kern_choice *choices) {
    bool is_taken[KERN_MAX_EXPERTS] = {0};
    for (uint32_t i = 0; i < op->n_choices; i++) {
        uint32_t chosen = choices[i].expert;
        if (chosen >= op->n_experts || is_taken[chosen])
            return xasprintf("[%u] is expert %u, which %s", i, chosen,
                             chosen >= op->n_experts ? "does not exist" : "was chosen before");
        is_taken[chosen] = true;
        for (uint32_t e = 0; e < op->n_experts && isfinite(s->tolerance); e++)
            if (!is_taken[e] && (s->of[e] > s->of[chosen] + 2 * s->tolerance ||
                                 (s->of[e] == s->of[chosen] && e < chosen)))
                return xasprintf("[%u] is expert %u with a score of %.7g, though %u has %.7g", i,
                                 chosen, s->of[chosen], e, s->of[e]);
    }
    return NULL;
}

/* A fast exponential is good to 2^-16, and may end at 2^-80. */
static char *judge_weights(const struct kern_route *op, const struct true_scores *s,
                           const struct kern_choice *choices) {
    double most = s->of[choices->expert], total = 0;
    for (uint32_t i = 0; i < op->n_choices; i++) total += exp(s->of[choices[i].expert] - most);
    for (uint32_t i = 0; i < op->n_choices; i++) {
        double wanted = exp(s->of[choices[i].expert] - most) / total;
        if (op->expert_scales) wanted *= op->expert_scales[choices[i].expert];
        double tolerance = wanted * (2 * s->tolerance + 0x1p-15) + 0x1p-80;
        if (!(fabs(choices[i].weight - wanted) <= tolerance))
            return xasprintf("[%u] has a weight of %.7g, not %.7g +- %.2g", i, choices[i].weight,
                             wanted, tolerance);
    }
    return NULL;
}

static double true_sigmoid(double x) {
    return 1 / (1 + exp(-x));
}

static double sum_of_best_two(const double *ranks, uint32_t count) {
    double first = -INFINITY, second = -INFINITY;
    for (uint32_t i = 0; i < count; i++) {
        second = fmax(second, fmin(first, ranks[i]));
        first = fmax(first, ranks[i]);
    }
    return first + second;
}

/* Where rounding could change which groups are best, the tolerance becomes infinite. */
static void keep_best_groups(const struct kern_route *op, struct true_scores *ranks) {
    uint32_t n_groups = op->sigmoid.n_groups, size = op->n_experts / n_groups;
    double sums[KERN_MAX_GROUPS], least_kept = INFINITY, most_lost = -INFINITY;
    for (size_t g = 0; g < n_groups; g++) sums[g] = sum_of_best_two(ranks->of + g * size, size);
    for (uint32_t g = 0; g < n_groups; g++) {
        uint32_t place = 0;
        for (uint32_t other = 0; other < n_groups; other++)
            place += sums[other] > sums[g] || (sums[other] == sums[g] && other < g);
        if (place < op->sigmoid.n_best_groups) {
            least_kept = fmin(least_kept, sums[g]);
            continue;
        }
        most_lost = fmax(most_lost, sums[g]);
        for (uint32_t i = 0; i < size; i++) ranks->of[g * size + i] = -INFINITY;
    }
    if (least_kept - most_lost < 4 * ranks->tolerance) ranks->tolerance = INFINITY;
}

static double true_root(double x) {
    return sqrt(fmax(x, 0) + log1p(exp(-fabs(x))));
}

/* The slope of a sigmoid is at most a quarter and that of a root a third, and that of either's
 * logarithm at most 1. `op` has the token's own row as its listed_experts. */
static char *judge_by_sigmoid(const struct kern_route *op, const struct true_scores *s,
                              const struct kern_choice *choices) {
    struct true_scores ranks = {.tolerance = s->tolerance / (op->weighs_by_root ? 3 : 4) + 0x1p-19};
    double weights[KERN_MAX_EXPERTS] = {0};
    for (uint32_t i = 0; op->listed_experts && i < op->n_choices; i++)
        ranks.of[op->listed_experts[i]]++;
    for (uint32_t e = 0; e < op->n_experts; e++) {
        weights[e] = (op->weighs_by_root ? true_root : true_sigmoid)(s->of[e]);
        if (op->listed_experts)
            weights[e] *= ranks.of[e];
        else
            ranks.of[e] = weights[e] + op->rank_bias[e];
    }
    if (op->listed_experts) ranks.tolerance = 0;
    if (op->sigmoid.n_groups) keep_best_groups(op, &ranks);
    char *fault = judge_experts(op, &ranks, choices);
    if (fault || !isfinite(s->tolerance)) return fault;

    double total = 0;
    for (uint32_t i = 0; i < op->n_choices; i++) total += weights[choices[i].expert];
    double factor = op->sigmoid.scale / (op->sigmoid.normalizes ? fmax(total, 1.0 / 16384) : 1);
    double least = op->weighs_by_root ? 0x1p-40 : 0x1p-80;
    for (uint32_t i = 0; i < op->n_choices; i++) {
        double wanted = factor * weights[choices[i].expert];
        double tolerance = wanted * (2 * s->tolerance + 0x1p-15) + least;
        if (!(fabs(choices[i].weight - wanted) <= tolerance))
            return xasprintf("[%u] has a weight of %.7g, not %.7g +- %.2g", i, choices[i].weight,
                             wanted, tolerance);
    }
    return NULL;
}

static char *judge_by_softmax(const struct kern_route *op, const struct true_scores *s,
                              const struct kern_choice *choices) {
    char *fault = judge_experts(op, s, choices);
    return fault || !isfinite(s->tolerance) ? fault : judge_weights(op, s, choices);
}

static bool is_copied(const char *name, const void *copy, const void *original, size_t size) {
    return !copy || same_bits(name, copy, original, size / sizeof(float));
}

/* A sigmoid's slope is at most a quarter. */
static bool weighs_shared(struct rig *rig, struct kern_route host) {
    if (!host.shared_router) return true;
    float *router = rig_get(rig, host.shared_router, host.n_embd * sizeof *router);
    float *weights = rig_get(rig, host.shared_weights, host.n_tokens * sizeof *weights);
    host.router = router, host.bias = NULL, host.n_experts = 1;
    struct verdict verdict = {0};
    for (size_t t = 0; t < host.n_tokens; t++) {
        struct true_scores s = score(&host, host.x + t * host.n_embd);
        double wanted = true_sigmoid(s.of[0]);
        if (isfinite(s.tolerance))
            verdict_add(&verdict, t, weights[t], wanted, s.tolerance / 4 + 0x1p-16 * wanted);
    }
    free(weights);
    free(router);
    return verdict_passes(&verdict, "shared_weights", 1);
}

bool route_passes(struct rig *rig, const struct kern_route *op) {
    RIG_DO(rig, route, op);
    size_t row_bytes = op->n_embd * sizeof(float), n_bad = 0;
    size_t choices_bytes = sizeof *op->choices * op->n_tokens * op->n_choices;
    struct kern_route host = *op;
    host.x = rig_get(rig, op->x, op->n_tokens * row_bytes);
    if (op->norm) host.norm = rig_get(rig, op->norm, row_bytes);
    host.router = rig_get(rig, op->router, op->n_experts * row_bytes);
    if (op->bias) host.bias = rig_get(rig, op->bias, op->n_experts * sizeof(float));
    if (op->rank_bias) host.rank_bias = rig_get(rig, op->rank_bias, op->n_experts * sizeof(float));
    if (op->expert_scales)
        host.expert_scales = rig_get(rig, op->expert_scales, op->n_experts * sizeof(float));
    host.choices = rig_get(rig, op->choices, choices_bytes);
    uint32_t *tokens = op->tokens ? rig_get(rig, op->tokens, op->n_tokens * sizeof *tokens) : NULL;
    uint32_t *table =
        tokens ? rig_get(rig, op->listed_experts, sizeof *table * N_LISTED_TOKENS * op->n_choices)
               : NULL;

    for (size_t t = 0; t < op->n_tokens; t++) {
        struct true_scores s = score(&host, host.x + t * op->n_embd);
        const struct kern_choice *choices = host.choices + t * op->n_choices;
        if (table) host.listed_experts = table + (size_t)tokens[t] * op->n_choices;
        char *fault =
            (op->rank_bias || table ? judge_by_sigmoid : judge_by_softmax)(&host, &s, choices);
        if (fault && n_bad++ < MAX_SHOWN) printf("  choices[%zu]%s\n", t, fault);
        free(fault);
    }
    if (n_bad) printf("  %zu of %u tokens are wrong\n", n_bad, op->n_tokens);
    bool passed =
        is_copied("host_choices, as floats", op->host_choices, host.choices, choices_bytes);
    passed &= is_copied("host_x", op->host_x, host.x, op->n_tokens * row_bytes);
    passed &= weighs_shared(rig, host);
    free(table);
    free(tokens);
    free(host.choices);
    free((void *)host.expert_scales);
    free((void *)host.rank_bias);
    free((void *)host.bias);
    free((void *)host.router);
    free((void *)host.norm);
    free((void *)host.x);
    return passed && n_bad == 0;
}

/* Up to 32 roundings, each of at most 2^-24 of the terms' magnitudes. */
bool mix_passes(struct rig *rig, const struct kern_mix *op) {
    size_t n = op->n_embd, y_bytes = op->n_tokens * n * sizeof(float);
    float *before = rig_get(rig, op->y, y_bytes);
    if (op->overwrites) memset(before, 0, y_bytes);
    RIG_DO(rig, mix, op);
    float *y = rig_get(rig, op->y, y_bytes);
    float *outputs = rig_get(rig, op->outputs, op->n_choices * y_bytes);
    struct kern_choice *choices =
        rig_get(rig, op->choices, sizeof *choices * op->n_tokens * op->n_choices);
    float *shared = op->shared ? rig_get(rig, op->shared, y_bytes) : NULL;
    float *weights = op->shared_weights
                         ? rig_get(rig, op->shared_weights, op->n_tokens * sizeof *weights)
                         : NULL;

    struct verdict verdict = {0};
    for (size_t at = 0; at < op->n_tokens * n; at++) {
        double last = shared ? (weights ? weights[at / n] : 1.0) * shared[at] : 0;
        double sum = before[at] + last, magnitudes = fabsf(before[at]) + fabs(last);
        for (size_t row = at / n * op->n_choices, i = 0; i < op->n_choices; i++, row++) {
            const float *rows = op->is_on_host[choices[row].expert] ? op->host_outputs : outputs;
            double term = (double)choices[row].weight * rows[row * n + at % n];
            sum += term;
            magnitudes += fabs(term);
        }
        verdict_add(&verdict, at, y[at], sum, 0x1p-19 * magnitudes);
    }
    free(weights);
    free(shared);
    free(choices);
    free(outputs);
    free(y);
    free(before);
    return verdict_passes(&verdict, "y", n);
}
