/* Products with a matrix for each head, against float64. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "tests/kernels/matmul_case.h"
#include "tests/kernels/suite.h"

#define DEVIATIONS 6

struct stack_shape {
    uint32_t n_heads, n_rows, n_cols, n_unused; /* the last are floats after each head's input */
};

/* The inputs survive rounding to 8 bits, and poison lies between them. */
static float *random_inputs(const struct kern_matmul *op, uint64_t *seed) {
    size_t n_inputs = (size_t)op->n_tokens * op->n_heads;
    float *x = xcalloc(n_inputs * op->x_stride, sizeof *x);
    for (float *row = x; row < x + n_inputs * op->x_stride; row += op->x_stride) {
        for (size_t at = 0; at < op->n_cols; at += 32)
            matmul_random_exact_group(row + at, min_u64(32, op->n_cols - at), 1, seed);
        for (size_t at = op->n_cols; at < op->x_stride; at++) row[at] = NAN;
    }
    return x;
}

static bool is_right(const struct rig *rig, const struct kern_matmul *op, const float *y) {
    const struct kern_matrix *w = op->w;
    size_t row_bytes = quant_bytes(w->type, op->n_cols), head_rows = w->n_rows / op->n_heads;
    float *weights = xcalloc(op->n_cols, sizeof *weights);
    struct verdict verdict = {0};
    for (size_t row = 0; row < w->n_rows; row++) {
        quant_decode(w->type, (const char *)w->data + row * row_bytes, weights, op->n_cols);
        double largest = 0; /* a weight with an offset is rounded as its two terms are */
        for (size_t i = 0; i < op->n_cols; i++) largest = fmax(largest, fabsf(weights[i]));
        for (size_t token = 0; token < op->n_tokens; token++) {
            const float *x = op->x + (token * op->n_heads + row / head_rows) * op->x_stride;
            double sum = 0, squares = 0;
            for (size_t i = 0; i < op->n_cols; i++)
                sum += (double)weights[i] * x[i], squares += (double)x[i] * x[i];
            size_t at = token * w->n_rows + row;
            verdict_add(&verdict, at, y[at], sum,
                        DEVIATIONS * rig->rounding * largest * sqrt(squares));
        }
    }
    free(weights);
    return verdict_passes(&verdict, "y", w->n_rows);
}

static void run(struct rig *rig, enum quant_type type, struct stack_shape s, uint32_t n_tokens) {
    const struct quant_info *info = quant_info(type);
    uint64_t seed = n_tokens;
    uint32_t n_cols = (uint32_t)round_up(s.n_cols, info->block_weights),
             n_rows = s.n_heads * s.n_rows;
    size_t size = quant_bytes(type, n_cols) * n_rows, y_bytes = sizeof(float) * n_tokens * n_rows;
    char *weights = xcalloc(size, 1);
    for (size_t at = 0; at < size; at += info->block_bytes)
        matmul_random_block(type, weights + at, &seed);
    struct kern_matmul host = {n_tokens,
                               n_cols,
                               .n_matrices = 1,
                               .w = {{weights, type, n_rows}},
                               .n_heads = s.n_heads,
                               .x_stride = n_cols + s.n_unused};
    host.x = random_inputs(&host, &seed);

    struct kern_limits limits = {n_tokens, n_cols, n_rows, s.n_heads, .n_stack_cols = n_cols};
    struct kern_matmul op = host;
    op.w[0].data = rig_put(rig, weights, size);
    op.x = rig_put(rig, host.x, sizeof(float) * n_tokens * s.n_heads * op.x_stride);
    op.y[0] = rig_put(rig, NULL, y_bytes);
    op.scratch = rig_put(rig, NULL, rig->backend->ops->scratch_bytes(&limits));
    RIG_DO(rig, matmul, &op);
    float *y = rig_get(rig, op.y[0], y_bytes);

    char name[80];
    snprintf(name, sizeof name, "%s, %u tokens, %u heads of %u x %u", info->name, n_tokens,
             s.n_heads, s.n_rows, n_cols);
    bool passed = is_right(rig, &host, y);
    suite_count(rig_clear(rig) && passed, name);
    free(y);
    free((void *)host.x);
    free(weights);
}

static void each_type(void **state) {
    static const uint32_t batches[] = {1, 3, 37};
    struct rig *rig = *state;
    uint32_t turn = 0;
    foreach (type, matmul_types)
        foreach (n_tokens, batches)
            if (++turn % 7 == 0 || !rig->is_quick)
                run(rig, *type, (struct stack_shape){3, 32, 96, 8}, *n_tokens);
    suite_finish();
}

/* Those of GLM-4.7-Flash and of DeepSeek V3, more heads than multiprocessors, and several tiles. */
static void real_sizes(void **state) {
    struct rig *rig = *state;
    if (rig->is_quick) skip();
    run(rig, QUANT_Q8_0, (struct stack_shape){20, 512, 192, 64}, 1);
    run(rig, QUANT_Q4_K, (struct stack_shape){20, 256, 512, 0}, 5);
    run(rig, QUANT_Q5_0, (struct stack_shape){128, 512, 128, 64}, 2);
    run(rig, QUANT_F16, (struct stack_shape){200, 32, 40, 0}, 1);
    run(rig, QUANT_Q8_0, (struct stack_shape){2, 160, 128, 64}, 300);
    suite_finish();
}

int main(int argc, char **argv) {
    static const struct CMUnitTest tests[] = {cmocka_unit_test(each_type),
                                              cmocka_unit_test(real_sizes)};
    return suite_main(argc, argv, tests, ARRAY_SIZE(tests));
}
