/* The top candidates, against sorting the whole row. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "tests/kernels/suite.h"

enum { N_ROWS = 3 };

enum shape { NORMAL, FEW_VALUES, RISING, STRIPED, MASKED, N_SHAPES };

static float logit_of(enum shape shape, uint32_t token, uint64_t *seed) {
    static const float few[] = {-INFINITY, -1, -0.0f, 0};
    switch (shape) {
    case NORMAL: return 4 * random_normal(seed);
    case FEW_VALUES: return few[random_next(seed) % ARRAY_SIZE(few)];
    case RISING: return (float)token / 1024;
    case MASKED: return token % 16384 < 16 ? random_normal(seed) : -INFINITY;
    default: /* all that is large falls to the same few of a GPU's threads */
        return random_normal(seed) + (token % 1024 < 64 ? 20.0f : 0);
    }
}

static int compare_candidates(const void *left, const void *right) {
    const struct kern_candidate *a = left, *b = right;
    return a->logit != b->logit ? (a->logit < b->logit) - (a->logit > b->logit)
                                : a->token - b->token;
}

static bool row_is_right(const float *row, const struct kern_top *op, const double *got) {
    struct kern_candidate *wanted = xcalloc(op->n_cols, sizeof *wanted);
    double sum = 0;
    for (uint32_t token = 0; token < op->n_cols; token++) {
        wanted[token] = (struct kern_candidate){(int32_t)token, row[token]};
        sum += exp(row[token]);
    }
    qsort(wanted, op->n_cols, sizeof *wanted, compare_candidates);
    /* A float's rounding, through one exponential and a sum of some hundred terms. */
    bool is_right = fabs(*got - (op->wants_log_sum ? log(sum) : 0)) < 1e-5;
    const struct kern_candidate *best = (const struct kern_candidate *)(got + 1);
    for (uint32_t i = 0; i < op->n_top; i++)
        is_right &= compare_candidates(&best[i], &wanted[i]) == 0;
    free(wanted);
    return is_right;
}

/* The caller frees the result. */
static double *run_top(struct rig *rig, struct kern_top *op, const float *logits) {
    size_t out_bytes = op->n_rows * kern_top_row_bytes(op->n_top);
    op->logits = rig_put(rig, logits, sizeof *logits * op->n_rows * op->n_cols);
    op->out = rig_put(rig, NULL, out_bytes);
    RIG_DO(rig, top, op);
    return rig_get(rig, op->out, out_bytes);
}

static void candidates_are_the_start_of_the_sorted_row(void **state) {
    static const struct {
        uint32_t n_cols, n_top;
    } sizes[] = {{17, 17}, {289, 40}, {1025, 1024}, {49153, 1}, {128256, 104}, {128256, 1024}};
    struct rig *rig = *state;
    uint64_t seed = 1;
    foreach (size, sizes) {
        if (rig->is_quick && size->n_top > 200) continue;
        for (enum shape shape = NORMAL; shape < N_SHAPES; shape++) {
            struct kern_top op = {N_ROWS, size->n_cols, size->n_top,
                                  .wants_log_sum = shape != RISING};
            float *logits = xcalloc((size_t)N_ROWS * op.n_cols, sizeof *logits);
            for (uint32_t i = 0; i < N_ROWS * op.n_cols; i++)
                logits[i] = logit_of(shape, i % op.n_cols, &seed);
            double *out = run_top(rig, &op, logits);
            bool passed = rig_clear(rig);
            for (size_t row = 0; row < N_ROWS; row++)
                passed &= row_is_right(logits + row * op.n_cols, &op, out + row * (1 + op.n_top));
            char name[80];
            snprintf(name, sizeof name, "%u of %u, shape %d", op.n_top, op.n_cols, shape);
            suite_count(passed, name);
            free(out);
            free(logits);
        }
    }
    suite_finish();
}

static void a_nan_marks_its_row(void **state) {
    enum { N_COLS = 30000, N_TOP = 5 };
    static float logits[N_ROWS][N_COLS];
    logits[0][N_COLS - 1] = NAN;
    logits[2][1] = -NAN;
    double *out =
        run_top(*state, &(struct kern_top){N_ROWS, N_COLS, N_TOP, .wants_log_sum = 1}, *logits);
    for (size_t row = 0; row < N_ROWS; row++)
        assert_int_equal(((struct kern_candidate *)(out + row * (1 + N_TOP) + 1))->token,
                         row == 1 ? 0 : -1);
    assert_true(rig_clear(*state));
    free(out);
}

int main(int argc, char **argv) {
    static const struct CMUnitTest tests[] = {
        cmocka_unit_test(candidates_are_the_start_of_the_sorted_row),
        cmocka_unit_test(a_nan_marks_its_row),
    };
    return suite_main(argc, argv, tests, ARRAY_SIZE(tests));
}
