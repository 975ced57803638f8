/* The steps of both kinds of hyper-connections, against float64. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "tests/kernels/matmul_case.h"
#include "tests/kernels/suite.h"

#define TOLERANCE 0x1p-18 /* a few roundings of floats up to 8 */

static double sigmoid(double x) {
    return 1 / (1 + exp(-x));
}

/* The sigmoid of a row of `up` times one token's activations, and how far rounding those to 8 bits
 * may move it: six deviations, if every group's step were that of the largest. */
static double true_gate(const float *w, const float *low, const struct kern_hyper_read *op,
                        double *tolerance) {
    double sum = 0, largest = 0, squares = 0, n = op->n_streams;
    for (size_t i = 0; i < op->up.n_cols; i++) {
        double x = low[i] / n * sigmoid(low[i] / n);
        sum += w[i] * x;
        squares += (double)w[i] * w[i];
        largest = fmax(largest, fabs(x));
    }
    bool is_rounded = quant_info(op->up.w[0].type)->block_weights > 1;
    double error =
        6 * sqrt(squares) * largest * (is_rounded ? 1 / (127 * sqrt(12)) : RIG_GPU_ROUNDING);
    *tolerance = sigmoid(sum + error) - sigmoid(sum - error) + TOLERANCE;
    return sigmoid(sum);
}

static bool is_read(const struct kern_hyper_read *host, const float *input) {
    struct verdict v = {0};
    const struct kern_matmul *up = &host->up;
    size_t row_bytes = quant_bytes(up->w[0].type, up->n_cols), n = host->n_cols;
    float *w = xcalloc(up->n_cols, sizeof *w);
    for (size_t i = 0; i < up->n_tokens * n; i++) {
        double sum = 0, slack = 0, tolerance;
        for (size_t row = i % n; row < up->w[0].n_rows; row += n) {
            quant_decode(up->w[0].type, (const uint8_t *)up->w[0].data + row * row_bytes, w,
                         up->n_cols);
            double normed = host->normed[i / n * up->w[0].n_rows + row] / host->n_streams;
            sum += normed * true_gate(w, up->x + i / n * up->n_cols, host, &tolerance);
            slack += fabs(normed) * tolerance;
        }
        verdict_add(&v, i, input[i], sum, slack + TOLERANCE);
    }
    free(w);
    return verdict_passes(&v, "input", n);
}

static void *random_matrix(enum quant_type type, size_t n_weights, uint64_t *seed) {
    const struct quant_info *info = quant_info(type);
    uint8_t *matrix = xcalloc(1, quant_bytes(type, n_weights));
    for (size_t i = 0; i < n_weights / info->block_weights; i++)
        matmul_random_block(type, matrix + i * info->block_bytes, seed);
    return matrix;
}

static void run_read(struct rig *rig, enum quant_type type, const uint32_t *shape) {
    uint32_t n_tokens = shape[0], n_streams = shape[1], n_cols = shape[2];
    uint32_t rank = round_up(shape[3], quant_info(type)->block_weights),
             n_rows = n_streams * n_cols;
    uint64_t seed = n_cols;
    size_t count = (size_t)n_tokens * n_cols, size = count * sizeof(float);
    void *matrix = random_matrix(type, (size_t)n_rows * rank, &seed);
    float *low = random_normals((size_t)n_tokens * rank, (float)n_streams, &seed);
    float *normed = random_normals(count * n_streams, 1, &seed);
    struct kern_hyper_read host = {
        {n_tokens, rank, low, .n_matrices = 1, .w = {{matrix, type, n_rows}}},
        n_streams,
        n_cols,
        .normed = normed};

    struct kern_hyper_read op = host;
    struct kern_limits limits = {n_tokens, rank, .n_rows = n_rows};
    op.up.w[0].data = rig_put(rig, matrix, quant_bytes(type, rank) * n_rows);
    op.up.x = rig_put(rig, low, sizeof *low * n_tokens * rank);
    op.up.y[0] = rig_put(rig, NULL, size * n_streams);
    op.up.scratch = rig_put(rig, NULL, rig->backend->ops->scratch_bytes(&limits));
    op.normed = rig_put(rig, normed, size * n_streams);
    op.input = rig_put(rig, NULL, size);
    op.update = rig_put(rig, NULL, size);
    RIG_DO(rig, hyper_read, &op);
    float *input = rig_get(rig, op.input, size), *update = rig_get(rig, op.update, size);
    float *zeros = xcalloc(size, 1);

    char name[80];
    snprintf(name, sizeof name, "%s: %u tokens of %u x %u", quant_info(type)->name, n_tokens,
             n_streams, n_cols);
    bool passed = same_bits("update", update, zeros, count) && is_read(&host, input);
    suite_count(rig_clear(rig) && passed, name);
    free(zeros);
    free(update);
    free(input);
    free(normed);
    free(low);
    free(matrix);
}

static void reading(void **state) {
    /* Tokens, streams, columns, and the rank. */
    static const uint32_t any[][4] = {{1, 4, 152, 320}, {3, 3, 200, 8}, {6, 4, 24, 64}};
    static const uint32_t large[][4] = {
        {1, 4, 2560, 320}, {4, 4, 2560, 320}, {70, 4, 64, 320}, {2, 130, 8, 32}, {1, 4, 8, 16384}};
    struct rig *rig = *state;
    foreach (type, matmul_types)
        foreach (shape, any) run_read(rig, *type, *shape);
    foreach (shape, large) {
        if (!rig->is_quick) run_read(rig, QUANT_F16, *shape);
        run_read(rig, QUANT_Q5_0, *shape);
    }
    suite_finish();
}

static bool is_written(const struct kern_hyper_write *host, const float *streams,
                       const float *normed) {
    struct verdict written = {0}, next = {0};
    size_t n = host->n_cols;
    for (size_t row = 0; row < (size_t)host->n_tokens * host->n_streams; row++) {
        double weight = 2 * sigmoid((double)host->injections[row] / host->n_streams), squares = 0;
        for (size_t i = row * n; i < (row + 1) * n; i++) {
            double sum =
                host->streams[i] + weight * host->update[row / host->n_streams * n + i % n];
            verdict_add(&written, i, streams[i], sum, TOLERANCE);
            squares += sum * sum;
        }
        for (size_t i = row * n; normed && i < (row + 1) * n; i++) {
            double gain = host->next.gain[row % host->n_streams * n + i % n];
            verdict_add(&next, i, normed[i],
                        streams[i] * gain / sqrt(squares / (double)n + host->next.norm_eps),
                        2 * TOLERANCE);
        }
    }
    return verdict_passes(&written, "streams", n) &&
           (!normed || verdict_passes(&next, "normed", n));
}

static void run_write(struct rig *rig, const uint32_t *shape, bool has_norm) {
    struct kern_hyper_write host = {shape[0], shape[1], .n_cols = shape[2]};
    uint64_t seed = host.n_cols;
    uint32_t n_rows = host.n_tokens * host.n_streams;
    size_t count = (size_t)n_rows * host.n_cols, size = count * sizeof(float);
    float *all = random_normals(3 * count, 1, &seed);
    float *injections = random_normals(n_rows, 4, &seed);
    injections[0] = -1000; /* whose exponential overflows */
    host.streams = all, host.update = all + count, host.injections = injections;
    host.next = (struct kern_norm){n_rows,
                                   host.n_cols,
                                   .gain = all + 2 * count,
                                   .norm_eps = 0.25f,
                                   .y_stride = host.n_cols,
                                   .n_streams = host.n_streams};

    struct kern_hyper_write op = host;
    op.next.x = op.streams = rig_put(rig, host.streams, size);
    op.update = rig_put(rig, host.update, size / host.n_streams);
    op.injections = rig_put(rig, injections, n_rows * sizeof *injections);
    op.next.gain = has_norm ? rig_put(rig, host.next.gain, size / host.n_tokens) : NULL;
    op.next.y = rig_put(rig, NULL, size);
    RIG_DO(rig, hyper_write, &op);
    float *streams = rig_get(rig, op.streams, size), *normed = rig_get(rig, op.next.y, size);

    char name[80];
    snprintf(name, sizeof name, "%u tokens of %u x %u, norm %d", op.n_tokens, op.n_streams,
             op.n_cols, has_norm);
    bool passed = is_written(&host, streams, has_norm ? normed : NULL);
    suite_count(rig_clear(rig) && passed, name);
    free(normed);
    free(streams);
    free(injections);
    free(all);
}

static void writing(void **state) {
    static const uint32_t shapes[][3] = {{1, 4, 2560}, {2, 2, 9000}, {70, 3, 8}};
    foreach (shape, shapes) {
        run_write(*state, *shape, false);
        run_write(*state, *shape, true);
    }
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
    static const struct CMUnitTest tests[] = {cmocka_unit_test(reading), cmocka_unit_test(writing),
                                              cmocka_unit_test(mhc)};
    return suite_main(argc, argv, tests, ARRAY_SIZE(tests));
}
