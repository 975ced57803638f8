/* The plain RMSNorm and the soft cap, against float64. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tests/kernels/suite.h"

enum way { IN_PLACE, STRIDED, ADDED, GATHERED, STREAMS, COPIED, N_WAYS };

static bool is_normalized(const struct kern_norm *host) {
    struct verdict verdict = {0};
    bool keeps_gaps = true;
    for (size_t row = 0; row < host->n_rows; row++) {
        size_t n_streams = max_u64(host->n_streams, 1), token = row / n_streams,
               stream = row % n_streams;
        const float *x = host->x + ((host->rows ? host->rows[token] : token) * n_streams + stream) *
                                       host->n_cols;
        const float *y = host->y + row * host->y_stride;
        double squares = 0;
        for (size_t i = 0; i < host->n_cols; i++) squares += (double)x[i] * x[i];
        double root = sqrt(squares / host->n_cols + host->norm_eps);
        for (size_t i = 0; i < host->n_cols; i++) {
            double wanted = host->gain ? x[i] / root * host->gain[stream * host->n_cols + i] : x[i];
            double old = host->adds && host->gain ? host->gain[i] : 0,
                   scale = host->scale ? *host->scale : 1;
            verdict_add(&verdict, row * host->n_cols + i, y[i], (old + wanted) * scale,
                        0x1p-20 * (fabs(old) + fabs(wanted)) * fabs(scale));
        }
        for (size_t i = host->n_cols; i < host->y_stride; i++) keeps_gaps &= isnan(y[i]) != 0;
    }
    if (!keeps_gaps) puts("  something was written between the rows");
    return verdict_passes(&verdict, "y", host->n_cols) && keeps_gaps;
}

/* Rows to add to, each of them the gain. */
static float *put_addends(struct rig *rig, const struct kern_norm *host) {
    size_t size = sizeof(float) * host->n_rows * host->y_stride;
    float *y = memset(xcalloc(size, 1), RIG_POISON, size);
    for (size_t row = 0; row < host->n_rows; row++)
        memcpy(y + row * host->y_stride, host->gain, sizeof *y * host->n_cols);
    float *device = rig_put(rig, y, size);
    free(y);
    return device;
}

/* Rows are in turn ordinary, too large to square, about as small as the epsilon, and zeros. */
static void run(struct rig *rig, uint32_t n_tokens, uint32_t n_cols, enum way way) {
    uint32_t n_streams = way == STREAMS ? 3 : 1, n_rows = n_tokens * n_streams;
    size_t n_gains = (size_t)n_streams * n_cols;
    static const float sizes[] = {1, 0x1p70f, 0x1p-10f, 0};
    uint64_t seed = n_cols;
    size_t count = (size_t)n_rows * n_cols;
    float *x = xcalloc(count, sizeof *x), *gain = xcalloc(n_gains, sizeof *gain);
    uint32_t *rows = xcalloc(n_rows, sizeof *rows);
    for (size_t i = 0; i < count; i++)
        x[i] = sizes[i / n_cols % ARRAY_SIZE(sizes)] * random_normal(&seed);
    for (size_t i = 0; i < n_gains; i++) gain[i] = 1 + random_normal(&seed);
    for (size_t i = 0; i < n_rows; i++) rows[i] = (uint32_t)(random_next(&seed) % n_tokens);

    struct kern_norm host = {n_rows,
                             n_cols,
                             x,
                             way >= GATHERED ? rows : NULL,
                             way == COPIED ? NULL : gain,
                             1e-6f,
                             .y_stride = way == IN_PLACE ? n_cols : 2 * n_cols,
                             .n_streams = way == STREAMS ? n_streams : 0,
                             .adds = way == ADDED,
                             .scale = way == ADDED && n_tokens > 1 ? gain : NULL};
    struct kern_norm op = host;
    size_t y_bytes = sizeof *x * n_rows * op.y_stride;
    op.x = rig_put(rig, x, count * sizeof *x);
    if (op.gain) op.gain = rig_put(rig, gain, n_gains * sizeof *gain);
    if (op.rows) op.rows = rig_put(rig, rows, n_rows * sizeof *rows);
    op.y = way == IN_PLACE ? (float *)op.x : rig_put(rig, NULL, y_bytes);
    if (op.adds) op.y = put_addends(rig, &host);
    if (op.scale) op.scale = op.gain;
    RIG_DO(rig, norm, &op);
    host.y = rig_get(rig, op.y, y_bytes);

    char name[80];
    snprintf(name, sizeof name, "%u rows of %u, way %d", n_rows, n_cols, way);
    bool passed = is_normalized(&host);
    suite_count(rig_clear(rig) && passed, name);
    free(host.y);
    free(rows);
    free(gain);
    free(x);
}

static void rows_in_place_strided_and_gathered(void **state) {
    static const struct {
        uint32_t n_rows, n_cols;
    } shapes[] = {{1, 8}, {1, 5120}, {9, 264}, {5, 17408}, {300, 64}};
    foreach (shape, shapes)
        for (enum way way = 0; way < N_WAYS; way++) run(*state, shape->n_rows, shape->n_cols, way);
    suite_finish();
}

static void soft_cap(void **state) {
    enum { COUNT = 1003 };
    struct rig *rig = *state;
    uint64_t seed = 1;
    float *x = random_normals(COUNT, 20, &seed);
    x[0] = 0, x[1] = 1e-3f, x[2] = 1e30f, x[3] = -1e30f;
    struct kern_softcap op = {rig_put(rig, x, COUNT * sizeof *x), COUNT, 30};
    RIG_DO(rig, softcap, &op);
    float *got = rig_get(rig, op.x, COUNT * sizeof *x);
    struct verdict verdict = {0};
    for (size_t i = 0; i < COUNT; i++) {
        double wanted = 30 * tanh(x[i] / 30.0);
        verdict_add(&verdict, i, got[i], wanted, 0x1p-20 * fabs(wanted));
    }
    bool passed = verdict_passes(&verdict, "x", COUNT);
    suite_count(rig_clear(rig) && passed, "a cap of 30");
    free(got);
    free(x);
    suite_finish();
}

int main(int argc, char **argv) {
    static const struct CMUnitTest tests[] = {cmocka_unit_test(rows_in_place_strided_and_gathered),
                                              cmocka_unit_test(soft_cap)};
    return suite_main(argc, argv, tests, ARRAY_SIZE(tests));
}
