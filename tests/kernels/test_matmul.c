#include <stdlib.h>

#include "shared/util.h"
#include "tests/kernels/matmul_case.h"
#include "tests/kernels/suite.h"

static void run(struct rig *rig, const struct matmul_spec *spec) {
    struct matmul_case *c = matmul_case_new(spec);
    struct kern_matmul op = matmul_case_place(c, rig);
    RIG_DO(rig, matmul, &op);
    bool passed = matmul_case_check(c, rig, &op);
    suite_count(rig_clear(rig) && passed, matmul_case_name(c));
    matmul_case_free(c);
}

/* Of the three epilogues, each with a norm and without. */
static bool takes_variant(const struct rig *rig, uint32_t variant, uint32_t turn) {
    return !rig->is_quick || variant == turn % 6;
}

static void types_epilogues_and_batches(void **state) {
    static const uint32_t batches[] = {1, 2, 3, 4, 5, 8, 9, 17, 32, 33, 64, 65, 130, 512};
    struct rig *rig = *state;
    foreach (type, matmul_types)
        foreach (n_tokens, batches) {
            if (rig->is_quick && *n_tokens != 1 && *n_tokens != 5 && *n_tokens != 65 &&
                (rig->is_cpu || (*n_tokens != 9 && *n_tokens != 17)))
                continue;
            for (uint32_t variant = 0; variant < 6; variant++) {
                if (!takes_variant(rig, variant, *type + *n_tokens)) continue;
                struct matmul_spec spec = matmul_spec_of(*type, variant / 2, *n_tokens, 37, 328);
                spec.has_norm = variant % 2;
                run(rig, &spec);
            }
        }
    suite_finish();
}

static void awkward_shapes(void **state) {
    static const struct shape {
        uint32_t n_rows, n_cols;
    } shapes[] = {{1, 8},   {3, 24},   {131, 72},   {259, 224},
                  {7, 576}, {64, 960}, {129, 1288}, {2, 2824}};
    static const uint32_t batches[] = {1, 3, 8, 35};
    struct rig *rig = *state;
    uint32_t turn = 0;
    foreach (type, matmul_types)
        foreach (shape, shapes)
            foreach (n_tokens, batches) {
                if (++turn % 17 && rig->is_quick) continue;
                struct matmul_spec spec =
                    matmul_spec_of(*type, turn % 3, *n_tokens, shape->n_rows, shape->n_cols);
                spec.has_norm = turn % 5 < 2;
                run(rig, &spec);
            }
    suite_finish();
}

static void mixed_types(void **state) {
    static const uint32_t batches[] = {1, 6, 1, 40};
    struct rig *rig = *state;
    uint32_t turn = 0;
    foreach (first, matmul_types)
        foreach (second, matmul_types) {
            if (++turn % 31 && rig->is_quick) continue;
            uint32_t n_tokens = batches[turn % ARRAY_SIZE(batches)];
            struct matmul_spec spec = matmul_spec_of(*first, KERN_SWIGLU, n_tokens, 21, 256);
            spec.w[1].type = *second;
            spec.has_norm = turn % 5 < 2;
            run(rig, &spec);

            spec.epilogue = KERN_STORE;
            spec.n_tokens = batches[(turn + 1) % ARRAY_SIZE(batches)];
            spec.n_matrices = turn % 3 ? 3 : 2;
            spec.w[1].n_rows = 70;
            spec.w[2] = (struct kern_matrix){
                .type = matmul_types[turn / 2 % ARRAY_SIZE(matmul_types)], .n_rows = 9};
            run(rig, &spec);
        }
    suite_finish();
}

/* A delta net's product: two large matrices, and two small ones that are often not quantized. */
static void four_matrices(void **state) {
    static const enum quant_type small_types[] = {QUANT_F32, QUANT_F16, QUANT_BF16, QUANT_Q8_0,
                                                  QUANT_Q4_K};
    static const uint32_t batches[] = {1, 2, 3, 4, 5, 70};
    struct rig *rig = *state;
    uint32_t turn = 0;
    foreach (type, small_types)
        foreach (n_tokens, batches) {
            if (++turn % 4 && rig->is_quick) continue;
            uint32_t n_rows = rig->is_cpu || rig->is_quick ? 301 : 10240;
            struct matmul_spec spec =
                matmul_spec_of(QUANT_Q5_K, KERN_STORE, *n_tokens, n_rows, 2304);
            spec.has_norm = turn % 5;
            spec.n_matrices = 4;
            spec.w[1] = (struct kern_matrix){.type = QUANT_Q4_K, .n_rows = n_rows / 2};
            spec.w[2] = spec.w[3] = (struct kern_matrix){.type = *type, .n_rows = 17 + turn};
            spec.has_bias[3] = turn % 2;
            run(rig, &spec);
        }
    suite_finish();
}

/* A GPU gives the rows that are left over after even rounds of its multiprocessors a launch of
 * their own. Whatever the card, some of these sizes leave a few, and in any of the matrices. */
static void rows_left_over(void **state) {
    struct rig *rig = *state;
    if (rig->is_cpu || rig->is_quick) skip();
    for (uint32_t n_rows = 2500, turn = 0; n_rows < 6000; n_rows += 290, turn++) {
        struct matmul_spec spec = matmul_spec_of(QUANT_Q6_K, turn % 3, 500, n_rows, 4096);
        spec.has_bias[0] = spec.epilogue != KERN_SWIGLU;
        if (spec.epilogue == KERN_STORE) {
            spec.n_matrices = 3;
            spec.w[1] = spec.w[2] = (struct kern_matrix){.type = QUANT_Q6_K, .n_rows = 150};
            spec.has_bias[2] = true;
        }
        run(rig, &spec);
    }
    suite_finish();
}

/* A GPU shapes its blocks by how many there are, packs x apart unless a product is small, and may
 * take both matrices of gating in one launch. */
static void many_rows(void **state) {
    static const struct shape {
        uint32_t n_tokens, n_rows, n_cols;
    } shapes[] = {
        {7, 9001, 2208}, {16, 4000, 5152}, {27, 20003, 1184}, {50, 3001, 2080}, {300, 9001, 416}};
    struct rig *rig = *state;
    if (rig->is_cpu) skip();
    uint32_t turn = 0;
    foreach (type, matmul_types)
        foreach (shape, shapes) {
            bool is_common = *type == QUANT_Q4_K || *type == QUANT_Q6_K || *type == QUANT_Q8_0;
            if (++turn % 11 && !is_common && rig->is_quick) continue;
            struct matmul_spec spec =
                matmul_spec_of(*type, shape->n_tokens > 64 ? KERN_SWIGLU : turn % 3,
                               shape->n_tokens, shape->n_rows, shape->n_cols);
            spec.has_norm = turn % 5 < 3;
            run(rig, &spec);
        }
    suite_finish();
}

/* A GPU shares each of so few and so long rows among a whole block. The first shape is that of a
 * hyper-connection, and the others leave threads and rows over. */
static void few_long_rows(void **state) {
    static const struct shape {
        uint32_t n_tokens, n_rows, n_cols;
    } shapes[] = {{4, 320, 10240}, {1, 320, 10240}, {1, 7, 8224}, {3, 501, 8480}, {2, 1, 19232}};
    struct rig *rig = *state;
    uint32_t turn = 0;
    foreach (type, matmul_types)
        foreach (shape, shapes) {
            bool is_brief = rig->is_cpu || (rig->is_quick && *type != QUANT_Q4_K);
            if (++turn % 4 && is_brief) continue;
            struct matmul_spec spec = matmul_spec_of(
                *type, KERN_STORE, shape->n_tokens, rig->is_cpu ? 3 : shape->n_rows, shape->n_cols);
            spec.input = turn % 3 ? INPUT_EXACT : turn / 3 % INPUT_END;
            spec.n_matrices = 2;
            spec.w[1] = (struct kern_matrix){.type = turn % 3 ? *type : QUANT_Q8_0, .n_rows = 4};
            run(rig, &spec);
        }
    suite_finish();
}

/* Some rows are long enough for a GPU to split their sums, and a bias must still count once. */
static void biases(void **state) {
    static const uint32_t batches[] = {1, 3, 8, 20, 130};
    struct rig *rig = *state;
    uint32_t turn = 0;
    foreach (type, matmul_types)
        foreach (n_tokens, batches) {
            if (++turn % 13 && rig->is_quick) continue;
            struct matmul_spec spec =
                matmul_spec_of(*type, KERN_ADD, *n_tokens, 19, turn % 3 ? 328 : 2880);
            spec.has_bias[0] = true;
            run(rig, &spec);

            spec.epilogue = KERN_STORE;
            spec.has_norm = turn % 2;
            spec.n_matrices = 3;
            spec.w[1].n_rows = 70;
            spec.w[2] = (struct kern_matrix){.type = turn % 7 < 3 ? QUANT_F16 : *type, .n_rows = 9};
            for (uint32_t m = 0; m < 3; m++) spec.has_bias[m] = m != turn % 4;
            run(rig, &spec);
        }
    suite_finish();
}

static void hard_inputs(void **state) {
    static const uint32_t batches[] = {1, 4, 33};
    struct rig *rig = *state;
    uint32_t turn = 0;
    foreach (type, matmul_types)
        foreach (n_tokens, batches) {
            for (uint32_t input = INPUT_NORMAL; input < INPUT_END; input++)
                for (uint32_t variant = 0; variant < 6; variant++) {
                    if (++turn % 41 && rig->is_quick) continue;
                    struct matmul_spec spec =
                        matmul_spec_of(*type, variant / 2, *n_tokens, 19, 480);
                    spec.input = input;
                    spec.has_norm = variant % 2;
                    run(rig, &spec);
                }
        }
    suite_finish();
}

/* The CPU's kernels do not change with the number of rows, so it gets few. Its types share
 * their loops, so they take turns with the shapes. */
static void real_sizes(void **state) {
    static const struct real {
        enum kern_epilogue epilogue;
        uint32_t n_tokens, n_rows, n_cols;
    } reals[] = {
        {KERN_STORE, 1, 1024, 4096},        {KERN_SWIGLU, 1, 14336, 4096},
        {KERN_ADD, 1, 2048, 28672},         {KERN_ADD, 4, 4096, 14336},
        {KERN_STORE, 17, 1024, 8192},       {KERN_SWIGLU, 130, 3584, 4096},
        {KERN_ADD, 65, 1024, 28672},        {KERN_ADD, 512, 4096, 4096},
        {KERN_SWIGLU, 2048, 256, 1024},     {KERN_ADD, 1900, 256, 1024},
        {KERN_STORE, 2, 128256, 512},       {KERN_STORE, 20, 128256, 256},
        {KERN_STORE, 1, 40, KERN_MAX_COLS}, {KERN_STORE, 9, 40, KERN_MAX_COLS},
    };
    struct rig *rig = *state;
    if (rig->is_quick) skip();
    foreach (type, matmul_types)
        foreach (real, reals) {
            if (rig->is_cpu && (type - matmul_types + (real - reals)) % 2) continue;
            uint32_t few_rows = 9 + (1 << 20) / real->n_cols / real->n_tokens;
            uint32_t n_rows = rig->is_cpu && few_rows < real->n_rows ? few_rows : real->n_rows;
            struct matmul_spec spec =
                matmul_spec_of(*type, real->epilogue, real->n_tokens, n_rows, real->n_cols);
            spec.has_norm = real->epilogue != KERN_ADD;
            run(rig, &spec);
        }
    suite_finish();
}

/* Runs an operation in batches of `step` tokens and returns y[0]. */
static float *result_of(struct rig *rig, const struct kern_matmul *whole, uint32_t step) {
    size_t n_rows = whole->w[0].n_rows;
    for (uint32_t first = 0; first < whole->n_tokens; first += step) {
        struct kern_matmul op = *whole;
        op.n_tokens = (uint32_t)min_u64(step, whole->n_tokens - first);
        op.x += (size_t)first * op.n_cols;
        op.y[0] += first * n_rows;
        RIG_DO(rig, matmul, &op);
    }
    return rig_get(rig, whole->y[0], whole->n_tokens * n_rows * sizeof(float));
}

static bool repeats(struct rig *rig, const struct kern_matmul *op, uint32_t step, const char *what,
                    const float *wanted) {
    float *got = result_of(rig, op, step);
    bool same = same_bits(what, got, wanted, (size_t)op->n_tokens * op->w[0].n_rows);
    free(got);
    return same;
}

static void same_bits_elsewhere_and_again(void **state) {
    static const uint32_t batches[] = {1, 7, 70};
    struct rig *rig = *state;
    uint32_t turn = 0;
    foreach (type, matmul_types)
        foreach (n_tokens, batches) {
            if (++turn % 11 && rig->is_quick) continue;
            struct matmul_spec spec =
                matmul_spec_of(*type, (turn + *type) % 3, *n_tokens, 75, 2048);
            spec.input = INPUT_NORMAL;
            spec.has_norm = turn % 2;
            struct matmul_case *c = matmul_case_new(&spec);
            struct kern_matmul first = matmul_case_place(c, rig), moved = matmul_case_place(c, rig);
            struct kern_matmul again = first;
            again.y[0] = matmul_case_place(c, rig).y[0];

            float *wanted = result_of(rig, &first, *n_tokens);
            bool passed = repeats(rig, &moved, *n_tokens, "at another address", wanted);
            passed &= repeats(rig, &again, *n_tokens, "with used scratch", wanted);
            suite_count(rig_clear(rig) && passed, matmul_case_name(c));
            free(wanted);
            matmul_case_free(c);
        }
    suite_finish();
}

static void cpu_ignores_batching_and_threads(void **state) {
    static const uint32_t steps[] = {1, 2, 5, 33, 150};
    struct rig *rig = *state;
    if (!rig->is_cpu) skip();
    struct rig *others[] = {rig_open(rig->name, 1), rig_open(rig->name, 7)};
    foreach (type, matmul_types)
        for (uint32_t epilogue = 0; epilogue < 3; epilogue++) {
            if (epilogue != (type - matmul_types) % 3 && rig->is_quick) continue;
            struct matmul_spec spec = matmul_spec_of(*type, epilogue, 150, 77, 328);
            spec.input = INPUT_NORMAL;
            spec.has_norm = epilogue != KERN_ADD;
            struct matmul_case *c = matmul_case_new(&spec);
            struct kern_matmul op = matmul_case_place(c, rig);
            float *wanted = result_of(rig, &op, op.n_tokens);
            bool passed = rig_clear(rig);
            foreach (step, steps) {
                struct rig *other = others[(step - steps + epilogue) % 2];
                op = matmul_case_place(c, other);
                passed &= repeats(other, &op, *step, "in other batches", wanted);
                passed &= rig_clear(other);
            }
            suite_count(passed, matmul_case_name(c));
            free(wanted);
            matmul_case_free(c);
        }
    foreach (other, others) rig_close(*other);
    suite_finish();
}

int main(int argc, char **argv) {
    static const struct CMUnitTest tests[] = {
        cmocka_unit_test(types_epilogues_and_batches),
        cmocka_unit_test(awkward_shapes),
        cmocka_unit_test(mixed_types),
        cmocka_unit_test(four_matrices),
        cmocka_unit_test(rows_left_over),
        cmocka_unit_test(many_rows),
        cmocka_unit_test(few_long_rows),
        cmocka_unit_test(biases),
        cmocka_unit_test(hard_inputs),
        cmocka_unit_test(real_sizes),
        cmocka_unit_test(same_bits_elsewhere_and_again),
        cmocka_unit_test(cpu_ignores_batching_and_threads),
    };
    return suite_main(argc, argv, tests, ARRAY_SIZE(tests));
}
