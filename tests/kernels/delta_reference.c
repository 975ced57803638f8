#include "tests/kernels/delta_reference.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "shared/model/half.h"
#include "shared/util.h"

enum { N = DELTA_SIZE, DEVIATIONS = 6 };
enum { MAX_HEAD_TOKENS = 2000 }; /* in a span; beyond it, heads are sampled */

struct true_state {
    double s[N][N]; /* [key][value] */
    float history[DELTA_HISTORY][DELTA_PARTS][N];
    /* For each column, the squares of the terms that have gone into it, faded as S fades them. Its
     * errors are the rounding times the root of this, spread over its keys. */
    double squares[N];
};

struct judge {
    const struct delta_case *c;
    const struct delta_results *results;
    double rounding;
    enum delta_fault fault;
    const struct delta_sequence *span;
    uint32_t head;
    struct verdict out, states, commits;
};

static double sigmoid(double x) {
    return 1 / (1 + exp(-x));
}

static double sum_squares(const double x[N]) {
    double sum = 0;
    for (int i = 0; i < N; i++) sum += x[i] * x[i];
    return sum;
}

static const struct delta_state *head_in(const struct judge *j, uint8_t *store, uint32_t offset) {
    return delta_case_frame(j->c, store, j->span->first_frame + offset) + j->head;
}

static float element(const struct delta_state *state, int key, int value) {
    return state->s.strips[value / DELTA_STRIP][key][value % DELTA_STRIP];
}

/* Or zeros, from NULL. */
static void load_state(struct true_state *t, const struct delta_state *state) {
    memset(t, 0, sizeof *t);
    if (!state) return;
    memcpy(t->history, state->history, sizeof t->history);
    for (int key = 0; key < N; key++)
        for (int i = 0; i < N; i++) {
            t->s[key][i] = element(state, key, i);
            t->squares[i] += t->s[key][i] * t->s[key][i];
        }
}

static void convolve(const struct judge *j, struct true_state *t, uint32_t token, int part,
                     double x[N]) {
    struct kern_delta_heads heads = j->c->spec.heads;
    uint32_t key =
        heads.is_tiled ? j->head % heads.n_keys : j->head * heads.n_keys / heads.n_values;
    size_t first = (size_t)(part * heads.n_keys + (part == DELTA_V ? j->head : key)) * N;
    const float *input = delta_case_input(j->c, token, part, j->head);
    for (int i = 0; i < N; i++) {
        const float *taps = j->c->layer.taps + (first + i) * KERN_DELTA_TAPS;
        float window[] = {t->history[0][part][i], t->history[1][part][i], t->history[2][part][i],
                          input[i]};
        double sum = 0;
        for (int tap = 0; tap < KERN_DELTA_TAPS; tap++)
            sum += (double)window[tap] *
                   taps[j->fault == FAULT_TAPS_REVERSED ? DELTA_HISTORY - tap : tap];
        x[i] = sum * sigmoid(sum);
        for (int tap = 0; tap < DELTA_HISTORY; tap++) t->history[tap][part][i] = window[tap + 1];
    }
    if (part == DELTA_V) return;
    double eps = j->c->layer.norm_eps, length = sqrt(sum_squares(x) + eps);
    if (j->fault == FAULT_EPSILON_AS_FLOOR) length = fmax(sqrt(sum_squares(x)), eps);
    if (part == DELTA_Q && j->fault != FAULT_Q_UNSCALED) length *= sqrt(N);
    for (int i = 0; i < N; i++) x[i] /= length;
}

static void multiply(const struct true_state *t, const double x[N], double *restrict product) {
    memset(product, 0, N * sizeof *product);
    for (int key = 0; key < N; key++)
        for (int i = 0; i < N; i++) product[i] += t->s[key][i] * x[key];
}

/* S^T q, and its deviation as a multiple of the rounding. */
struct reading {
    double values[N], deviations[N];
};

/* exp(g) of each row of S. Returns the largest. */
static double find_decays(const struct judge *j, uint32_t token, double decays[N]) {
    const struct kern_delta_layer *layer = &j->c->layer;
    size_t count = layer->heads.is_kda ? N : 1;
    double a = layer->decay[j->head], largest = 0;
    for (size_t i = 0; i < count; i++) {
        double alpha = delta_case_input(j->c, token, INPUT_ALPHA, j->head)[i];
        if (j->fault != FAULT_NO_ALPHA_BIAS) alpha += layer->alpha_bias[j->head * count + i];
        decays[i] =
            exp(layer->least_g < 0 ? layer->least_g * sigmoid(-a * alpha) : a * log1p(exp(alpha)));
        largest = fmax(largest, decays[i]);
    }
    for (size_t i = count; i < N; i++) decays[i] = largest;
    return largest;
}

static struct reading advance(const struct judge *j, struct true_state *t, uint32_t token) {
    double x[DELTA_PARTS][N], d[N];
    for (int part = 0; part < DELTA_PARTS; part++) convolve(j, t, token, part, x[part]);
    double decays[N], faded_k[N], decay = find_decays(j, token, decays);
    for (int key = 0; key < N; key++)
        faded_k[key] = x[DELTA_K][key] * (j->fault == FAULT_DECAY_TOO_LATE ? 1 : decays[key]);
    double beta = sigmoid(*delta_case_input(j->c, token, INPUT_BETA, j->head));
    double k_squares = sum_squares(x[DELTA_K]), q_squares = sum_squares(x[DELTA_Q]);

    struct reading r;
    if (j->fault == FAULT_OWN_TERM_MISSING) multiply(t, x[DELTA_Q], r.values);
    multiply(t, faded_k, d);
    for (int i = 0; i < N; i++) {
        double v = x[DELTA_V][i], known = d[i];
        d[i] = beta * (v - known);
        t->squares[i] *= decay * decay * (1 - beta * k_squares / N);
        t->squares[i] += beta * beta * (v * v + known * known) * k_squares;
    }
    for (int key = 0; key < N; key++)
        for (int i = 0; i < N; i++)
            t->s[key][i] = decays[key] * t->s[key][i] + x[DELTA_K][key] * d[i];
    if (j->fault != FAULT_OWN_TERM_MISSING) multiply(t, x[DELTA_Q], r.values);

    /* A term passes four products, each of which rounds it. */
    for (int i = 0; i < N; i++)
        r.deviations[i] = 2 * sqrt(t->squares[i] / N * q_squares + r.values[i] * r.values[i]);
    return r;
}

/* A kernel may stop at a decay of 2^-28, which leaves that much of any state. */
static double residue(const struct judge *j) {
    return j->c->spec.values == VALUES_HUGE ? 0x1p-8 : 0x1p-28;
}

/* An error in the norm moves all of a head. A fast sigmoid is good to 2^-16. */
static void check_output(struct judge *j, uint32_t token, const struct reading *r) {
    const struct delta_case *c = j->c;
    size_t at = token * delta_case_width(c) + (size_t)j->head * N;
    const float *z = delta_case_input(c, token, INPUT_Z, j->head);
    double root = sqrt(sum_squares(r->values) / N + c->layer.norm_eps);
    double root_deviation = sqrt(sum_squares(r->deviations) / N) / 4;
    for (int i = 0; i < N; i++) {
        double factor =
            c->norm[i] * sigmoid(z[i]) * (j->fault == FAULT_SIGMOID_GATE ? 1 : z[i]) / root;
        double wanted = r->values[i] * factor;
        double deviation = r->deviations[i] * fabs(factor) + root_deviation / root * fabs(wanted);
        verdict_add(&j->out, at + i, j->results->out[at + i], wanted,
                    DEVIATIONS * j->rounding * deviation + 0x1p-16 * fabs(wanted) +
                        residue(j) * fabs(factor));
    }
}

/* An element of k is rarely above a third, and so is a key's share of its column's error. */
static void check_state(const struct judge *j, const struct true_state *t,
                        const struct delta_state *got, double rounding, struct verdict *verdict) {
    size_t at = (size_t)j->head * (N + 1) * N; /* the history counts as one more row */
    for (int key = 0; key < N; key++)
        for (int i = 0; i < N; i++)
            verdict_add(verdict, at++, element(got, key, i), t->s[key][i],
                        DEVIATIONS * rounding * (sqrt(t->squares[i]) / 3 + fabs(t->s[key][i])) +
                            residue(j));
    for (int row = 0; row < DELTA_HISTORY * DELTA_PARTS; row++)
        for (int i = 0, tap = row / DELTA_PARTS, part = row % DELTA_PARTS; i < N; i++)
            verdict_add(verdict, at + i, got->history[tap][part][i], t->history[tap][part][i], 0);
}

static void check_certain(struct judge *j, struct true_state *t) {
    const struct delta_span_spec *spec = &j->span->spec;
    for (uint32_t i = 0; i < spec->n_certain; i++) {
        struct reading r = advance(j, t, j->span->first_token + i);
        check_output(j, j->span->first_token + i, &r);
        for (uint32_t n = 0; n < DELTA_MAX_CHECKPOINTS; n++)
            if (spec->checkpoints[n] == i + 1 + (j->fault == FAULT_EARLY_CHECKPOINT))
                check_state(j, t, head_in(j, j->results->states, 1 + n), j->rounding, &j->states);
    }
    if (spec->n_certain)
        check_state(j, t, head_in(j, j->results->states, 0), j->rounding, &j->states);
}

/* Every guess has a state of its own, until its last child has had it. */
static void check_guesses(struct judge *j, const struct true_state *root) {
    const struct delta_sequence *s = j->span;
    struct true_state *states[KERN_DELTA_MAX_GUESSES] = {0}, last = *root;
    uint32_t last_uses[KERN_DELTA_MAX_GUESSES] = {0};
    for (uint32_t i = 0; i < s->spec.n_guesses; i++)
        if (s->parents[i] != DELTA_NO_PARENT) last_uses[s->parents[i]] = i;

    for (uint32_t i = 0; i < s->spec.n_guesses; i++) {
        uint32_t parent = s->parents[i], token = s->first_token + s->spec.n_certain + i;
        struct true_state *t = xcalloc(1, sizeof *t);
        memcpy(t, parent == DELTA_NO_PARENT ? root : states[parent], sizeof *t);
        if (j->fault == FAULT_HISTORY_OF_NEIGHBOUR)
            memcpy(t->history, last.history, sizeof t->history);
        struct reading r = advance(j, t, token);
        check_output(j, token, &r);
        memcpy(last.history, t->history, sizeof t->history);
        if (parent != DELTA_NO_PARENT && last_uses[parent] == i) free(states[parent]);
        if (last_uses[i])
            states[i] = t;
        else
            free(t);
    }
}

/* It starts from the state as the kernel left it, so the rounding of that does not count. */
static void check_commit(struct judge *j, struct true_state *t) {
    const struct delta_sequence *s = j->span;
    bool is_empty = s->spec.is_empty && s->spec.n_certain == 0;
    load_state(t, is_empty ? NULL : head_in(j, j->results->states, 0));
    uint32_t path[KERN_DELTA_MAX_GUESSES] = {0}, depth = delta_path(s, s->spec.n_guesses - 1, path);
    for (uint32_t i = 0; i < depth; i++)
        advance(j, t, s->first_token + s->spec.n_certain + path[i]);
    for (int i = 0; j->fault == FAULT_COMMIT_IN_HALVES && i < N * N; i++)
        t->s[i / N][i % N] = half_to_float(half_from_float((float)t->s[i / N][i % N]));
    check_state(j, t, head_in(j, j->results->committed, 0), RIG_CPU_ROUNDING, &j->commits);
}

static void check_head(struct judge *j) {
    struct true_state t;
    load_state(&t, j->span->spec.is_empty ? NULL : head_in(j, j->c->layer.states.data, 0));
    check_certain(j, &t);
    if (j->span->spec.n_guesses == 0) return;
    check_guesses(j, &t);
    check_commit(j, &t);
}

static bool is_unchanged(const struct delta_case *c, uint8_t *after, uint8_t *before,
                         uint32_t frame, bool may_write) {
    size_t stride = c->layer.states.stride_bytes;
    size_t skipped = may_write ? kern_delta_state_bytes(c->spec.heads) : 0;
    size_t at = frame * stride + skipped;
    if (memcmp(after + at, before + at, stride - skipped) == 0) return true;
    printf("  frame %u changed where it should not\n", frame);
    return false;
}

static bool keeps_the_rest(const struct delta_case *c, const struct delta_results *results) {
    bool passed = true;
    for (const struct delta_sequence *s = c->spans; s < c->spans + c->n_spans; s++) {
        uint32_t end = s + 1 < c->spans + c->n_spans ? s[1].first_frame : c->n_frames;
        for (uint32_t frame = s->first_frame; frame < end; frame++) {
            passed &= is_unchanged(c, results->states, c->layer.states.data, frame,
                                   s->spec.n_certain && frame + 1 < end);
            passed &= is_unchanged(c, results->committed, results->states, frame,
                                   s->spec.n_guesses && frame == s->first_frame);
        }
    }
    return passed;
}

bool delta_results_pass(const struct delta_case *c, const struct delta_results *results,
                        double rounding, enum delta_fault fault) {
    struct judge j = {.c = c, .results = results, .rounding = rounding, .fault = fault};
    uint32_t n_heads = c->spec.heads.n_values;
    for (j.span = c->spans; j.span < c->spans + c->n_spans; j.span++) {
        uint32_t stride = (uint32_t)div_up((uint64_t)n_heads * j.span->n_tokens, MAX_HEAD_TOKENS);
        for (j.head = (n_heads - 1) % stride; j.head < n_heads; j.head += stride) check_head(&j);
    }
    for (size_t i = 0; i < c->n_tokens * delta_case_width(c); i++)
        if (!isfinite(results->out[i])) verdict_add(&j.out, i, results->out[i], 0, INFINITY);
    bool passed = verdict_passes(&j.out, "out", delta_case_width(c));
    passed &= verdict_passes(&j.states, "states and checkpoints", N);
    passed &= verdict_passes(&j.commits, "committed states", N);
    return keeps_the_rest(c, results) && passed;
}
