/* The steps of hyper-connections, against float64. */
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

int main(int argc, char **argv) {
    static const struct CMUnitTest tests[] = {cmocka_unit_test(each_step)};
    return suite_main(argc, argv, tests, ARRAY_SIZE(tests));
}
