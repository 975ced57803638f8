/* The steps of both kinds of hyper-connections, against float64. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "tests/kernels/suite.h"

#define TOLERANCE 0x1p-18 /* a few roundings of floats up to 8 */

static double sigmoid(double x) {
    return 1 / (1 + exp(-x));
}

/* `got` is what the step made of `op`. Each array that it should not write must be as it was. */
static bool is_right(const struct kern_hyper *op, const struct kern_hyper *got) {
    struct verdict streams = {0}, rows = {0}, updates = {0};
    double n = op->n_streams;
    for (size_t i = 0; i < (size_t)op->n_tokens * op->n_cols; i++) {
        double row = op->row[i], mean = 0;
        for (size_t s = 0; s < op->n_streams; s++) {
            size_t stream = i / op->n_cols * op->n_streams + s;
            size_t at = stream * op->n_cols + i % op->n_cols;
            double gain = 2 * sigmoid(op->gates[stream] / n) * op->update[i];
            verdict_add(&streams, at, got->streams[at],
                        op->streams[at] + (op->step == KERN_HYPER_WRITE ? gain : 0), TOLERANCE);
            mean += op->streams[at] * sigmoid(op->gates[at]) / n;
        }
        if (op->step == KERN_HYPER_SILU) row = row / n * sigmoid(row / n);
        verdict_add(&rows, i, got->row[i], op->step == KERN_HYPER_READ ? mean : row, TOLERANCE);
        verdict_add(&updates, i, got->update[i], op->step == KERN_HYPER_READ ? 0 : op->update[i],
                    0);
    }
    return verdict_passes(&streams, "streams", op->n_cols) &&
           verdict_passes(&rows, "row", op->n_cols) &&
           verdict_passes(&updates, "update", op->n_cols);
}

static void free_arrays(const struct kern_hyper *op) {
    free(op->streams);
    free((void *)op->gates);
    free(op->row);
    free(op->update);
}

static void run(struct rig *rig, struct kern_hyper host) {
    uint64_t seed = host.n_cols;
    size_t n_narrow = (size_t)host.n_tokens * host.n_cols, n_wide = n_narrow * host.n_streams;
    host.streams = random_normals(n_wide, 1, &seed);
    host.gates = random_normals(n_wide, 40, &seed); /* some of whose exponentials overflow */
    host.row = random_normals(n_narrow, 4, &seed);
    host.update = random_normals(n_narrow, 1, &seed);

    struct kern_hyper op = host, got = {0};
    op.streams = rig_put(rig, host.streams, n_wide * sizeof(float));
    op.gates = rig_put(rig, host.gates, n_wide * sizeof(float));
    op.row = rig_put(rig, host.row, n_narrow * sizeof(float));
    op.update = rig_put(rig, host.update, n_narrow * sizeof(float));
    RIG_DO(rig, hyper, &op);
    got.streams = rig_get(rig, op.streams, n_wide * sizeof(float));
    got.row = rig_get(rig, op.row, n_narrow * sizeof(float));
    got.update = rig_get(rig, op.update, n_narrow * sizeof(float));

    char name[80];
    snprintf(name, sizeof name, "step %d on %u tokens of %u x %u", op.step, op.n_tokens,
             op.n_streams, op.n_cols);
    bool passed = is_right(&host, &got);
    suite_count(rig_clear(rig) && passed, name);
    free_arrays(&got);
    free_arrays(&host);
}

static void each_step(void **state) {
    static const uint32_t shapes[][3] = {{1, 4, 2560}, {7, 4, 320}, {70, 3, 8}};
    foreach (shape, shapes)
        for (enum kern_hyper_step step = KERN_HYPER_SILU; step <= KERN_HYPER_WRITE; step++)
            run(*state, (struct kern_hyper){step, (*shape)[0], (*shape)[1], .n_cols = (*shape)[2]});
    suite_finish();
}

enum { S = KERN_MHC_STREAMS };

struct true_weights {
    double read[S], write[S], carry[S][S];
};

static void balance(struct true_weights *w, bool by_row, double eps) {
    double sums[S] = {0};
    for (int i = 0; i < S * S; i++) sums[by_row ? i / S : i % S] += w->carry[i / S][i % S];
    for (int i = 0; i < S * S; i++) w->carry[i / S][i % S] /= sums[by_row ? i / S : i % S] + eps;
}

static struct true_weights weigh(const struct kern_mhc *op, size_t token) {
    struct true_weights w;
    size_t count = (size_t)S * op->n_cols;
    double squares = 0, mixes[KERN_MHC_WEIGHTS] = {0};
    for (size_t i = 0; i < count; i++) squares += pow(op->streams[token * count + i], 2);
    for (size_t i = 0; i < op->n_mixes; i++)
        mixes[i] = op->mixes[token * op->n_mixes + i] /
                       sqrt(squares / (double)count + op->norm_eps) *
                       op->scales[min_u64(i / S, 2)] +
                   op->bases[i];
    for (int s = 0; s < S; s++) {
        w.read[s] = op->n_mixes ? sigmoid(mixes[s]) + op->eps : 1.0 / S;
        w.write[s] = 2 * sigmoid(mixes[S + s]);
        for (int t = 0; t < S; t++) w.carry[s][t] = exp(mixes[(2 + s) * S + t]);
    }
    balance(&w, true, 0);
    if (op->n_mixes == 0) return w;
    for (int i = 0; i < S * S; i++) w.carry[i / S][i % S] += op->eps;
    for (uint32_t i = 1; i < 2 * op->n_rounds; i++) balance(&w, i % 2 == 0, op->eps);
    return w;
}

static bool mhc_is_right(const struct kern_mhc *op, const float *input, const float *streams) {
    struct verdict inputs = {0}, written = {0};
    size_t n = op->n_cols;
    for (size_t token = 0; token < op->n_tokens; token++) {
        struct true_weights w = weigh(op, token);
        for (size_t col = 0; col < n; col++) {
            const float *x = op->streams + token * S * n + col;
            double read = 0;
            for (size_t t = 0; t < S; t++) {
                size_t at = (token * S + t) * n + col;
                double sum = w.write[t] * op->output[token * n + col];
                for (size_t s = 0; s < S; s++) sum += w.carry[s][t] * x[s * n];
                verdict_add(&written, at, streams[at], op->n_mixes == S ? x[t * n] : sum,
                            4 * TOLERANCE);
                read += w.read[t] * x[t * n];
            }
            verdict_add(&inputs, token * n + col, input[token * n + col], read, 4 * TOLERANCE);
        }
    }
    return verdict_passes(&inputs, "input", n) && verdict_passes(&written, "streams", n);
}

/* It reads, and then unless it is a head, writes. The epsilons are large enough to matter. */
static void run_mhc(struct rig *rig, uint32_t n_tokens, uint32_t n_cols, uint32_t n_mixes) {
    uint64_t seed = n_cols;
    size_t count = (size_t)n_tokens * n_cols, size = count * sizeof(float);
    float *all =
        random_normals((S + 1) * count + (size_t)(n_tokens + 2) * KERN_MHC_WEIGHTS, 1, &seed);
    struct kern_mhc host = {KERN_MHC_READ,
                            n_tokens,
                            n_cols,
                            all,
                            .output = all + S * count,
                            .n_mixes = n_mixes,
                            .n_rounds = 3,
                            .eps = 0.01f,
                            .norm_eps = 0.25f};
    host.scales = host.output + count;
    host.bases = host.scales + KERN_MHC_WEIGHTS;
    host.mixes = host.output + count + (size_t)2 * KERN_MHC_WEIGHTS;

    struct kern_mhc op = host;
    op.streams = rig_put(rig, host.streams, S * size);
    op.input = rig_put(rig, NULL, size);
    op.output = rig_put(rig, NULL, size);
    op.mixes = n_mixes ? rig_put(rig, host.mixes, sizeof(float) * n_tokens * n_mixes) : NULL;
    op.scales = rig_put(rig, host.scales, 3 * sizeof(float));
    op.bases = rig_put(rig, host.bases, KERN_MHC_WEIGHTS * sizeof(float));
    RIG_DO(rig, mhc, &op);
    float *input = rig_get(rig, op.input, size), *output = rig_get(rig, op.output, size);
    float *zeros = xcalloc(size, 1);
    op.step = KERN_MHC_WRITE;
    op.output = rig_put(rig, host.output, size);
    if (n_mixes != S) RIG_DO(rig, mhc, &op);
    float *streams = rig_get(rig, op.streams, S * size);

    char name[80];
    snprintf(name, sizeof name, "%u mixes on %u tokens of %u", n_mixes, n_tokens, n_cols);
    bool passed = same_bits("output", output, zeros, count) && mhc_is_right(&host, input, streams);
    suite_count(rig_clear(rig) && passed, name);
    free(streams);
    free(zeros);
    free(output);
    free(input);
    free(all);
}

static void mhc(void **state) {
    static const uint32_t counts[] = {KERN_MHC_WEIGHTS, S, 0};
    foreach (n_mixes, counts) {
        run_mhc(*state, 1, 4096, *n_mixes);
        run_mhc(*state, 9, 64, *n_mixes);
    }
    suite_finish();
}

int main(int argc, char **argv) {
    static const struct CMUnitTest tests[] = {cmocka_unit_test(each_step), cmocka_unit_test(mhc)};
    return suite_main(argc, argv, tests, ARRAY_SIZE(tests));
}
