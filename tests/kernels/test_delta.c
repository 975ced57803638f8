#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tests/kernels/delta_reference.h"
#include "tests/kernels/suite.h"

#define ONE_PASS UINT32_MAX

static const struct kern_delta_heads few_heads = {1, 2, false, false},
                                     five_heads = {1, 5, false, false};

static struct delta_results results_of(struct rig *rig, const struct delta_case *c, uint32_t step) {
    struct kern_delta_net placed = delta_case_place(c, rig);
    return delta_case_run(c, rig, &placed, step);
}

static void run_with(struct rig *rig, const struct delta_spec *spec, uint32_t step,
                     double rounding) {
    struct delta_case *c = delta_case_new(spec);
    struct delta_results results = results_of(rig, c, step);
    bool passed = delta_results_pass(c, &results, rounding, FAULT_NONE);
    if (!passed && step != ONE_PASS) printf("  in passes of %u\n", step);
    suite_count(rig_clear(rig) && passed, c->name);
    delta_results_free(&results);
    delta_case_free(c);
}

static void run(struct rig *rig, const struct delta_spec *spec, uint32_t step) {
    run_with(rig, spec, step, rig->rounding);
}

static void heads_and_layouts(void **state) {
    static const struct kern_delta_heads shapes[] = {{1, 1, false, false},
                                                     {3, 3, true, false},
                                                     {2, 6, false, false},
                                                     {2, 6, true, false},
                                                     {3, 6, true, false}};
    struct rig *rig = *state;
    uint32_t turn = 0;
    foreach (heads, shapes)
        for (int is_joined = 0; is_joined < 2; is_joined++)
            if (++turn % 3 == 2 || !rig->is_quick)
                run(rig,
                    &(struct delta_spec){*heads, .spans = {{1, .n_guesses = 3}, {.n_certain = 9}},
                                         .is_joined = is_joined},
                    ONE_PASS);
    suite_finish();
}

/* An error that each token adds would grow through an answer, so even a GPU gets no allowance. */
static void decoding_keeps_floats(void **state) {
    struct rig *rig = *state;
    uint32_t n_tokens = rig->is_quick ? 5 : 100;
    for (enum delta_values values = 0; values < VALUES_END; values++)
        run_with(rig,
                 &(struct delta_spec){
                     five_heads, .spans = {{n_tokens, .checkpoints = {2}}, {3, .is_empty = true}},
                     values},
                 1 + values % 2, RIG_CPU_ROUNDING);
    suite_finish();
}

static void chains_with_checkpoints(void **state) {
    static const struct delta_span_spec spans[] = {
        {1, .checkpoints = {1}},
        {4, .checkpoints = {1, 2, 4}},
        {5, .checkpoints = {1, 2, 3, 5}},
        {.n_certain = 31},
        {32, .checkpoints = {32}},
        {33, .checkpoints = {32}},
        {.n_certain = 64},
        {70, .checkpoints = {2, 33, 64, 69}},
        {300, .checkpoints = {131}},
    };
    struct rig *rig = *state;
    foreach (span, spans)
        for (int is_empty = 0; is_empty < 2; is_empty++) {
            if (rig->is_quick && (span->n_certain > 70 || is_empty != (span - spans) % 2)) continue;
            struct delta_spec spec = {rig->is_quick ? few_heads : five_heads, .spans = {*span}};
            spec.spans->is_empty = is_empty;
            run(rig, &spec, ONE_PASS);
        }
    suite_finish();
}

static void trees_of_any_shape(void **state) {
    static const uint32_t sizes[] = {1, 7, 32, 33, 64, 150, KERN_DELTA_MAX_GUESSES};
    static const uint32_t trunks[] = {0, 1, 0, 12, 0};
    struct rig *rig = *state;
    uint32_t turn = 0;
    foreach (size, sizes)
        for (enum delta_tree tree = 0; tree < TREE_END; tree++) {
            if ((++turn % 3 || *size > 150) && rig->is_quick) continue;
            struct delta_span_spec span = {trunks[turn % ARRAY_SIZE(trunks)], *size, tree,
                                           .is_empty = turn % 4 == 2};
            run(rig, &(struct delta_spec){*size > 64 ? few_heads : five_heads, .spans = {span}},
                ONE_PASS);
        }
    suite_finish();
}

static const struct delta_spec batches[] = {
    {{2, 4, true, false},
     .spans = {{.n_certain = 1},
               {1, .is_empty = true},
               {.n_certain = 1},
               {.n_certain = 2},
               {1, .checkpoints = {1}}}},
    {{2, 4, true, false},
     .spans = {{.n_certain = 1},
               {40, .checkpoints = {7}},
               {0, .n_guesses = 45},
               {1, 70, .tree = TREE_DEEP},
               {0, 9, .is_empty = true}}},
    {{1, 2, false, false},
     .spans = {{37, 66, .is_empty = true, .checkpoints = {37}}, {3, 40, .tree = TREE_BINARY}},
     .is_joined = true},
};

/* Passes after the first find earlier guesses. */
static void several_spans_in_several_passes(void **state) {
    static const uint32_t steps[] = {ONE_PASS, 3, 20, 32, 45};
    struct rig *rig = *state;
    foreach (spec, batches)
        foreach (step, steps)
            if (!rig->is_quick || *step == 45) run(rig, spec, *step);
    suite_finish();
}

static void hard_values(void **state) {
    struct rig *rig = *state;
    for (enum delta_values values = VALUES_REPEATED; values < VALUES_END; values++) {
        uint32_t size = rig->is_quick ? 12 : 100;
        run(rig,
            &(struct delta_spec){
                five_heads,
                .spans = {{size, .is_empty = true}, {size / 2, size, .tree = TREE_DEEP}}, values},
            ONE_PASS);
    }
    suite_finish();
}

/* No tensor core rounds anything here, so a GPU gets no allowance. */
static void decay_by_channel(void **state) {
    static const uint32_t steps[] = {ONE_PASS, 2, 20};
    struct rig *rig = *state;
    uint32_t turn = 0;
    foreach (batch, batches)
        foreach (step, steps) {
            struct delta_spec spec = *batch;
            spec.heads = (struct kern_delta_heads){2, 2, .is_kda = true};
            spec.is_joined = false;
            spec.values = turn % VALUES_END;
            spec.least_g = ++turn % 2 ? -5 : 0;
            if (!rig->is_quick || turn % 4 == 1) run_with(rig, &spec, *step, RIG_CPU_ROUNDING);
        }
    suite_finish();
}

/* They change how a GPU shares out the work; the CPU only loops longer. */
static void real_sizes(void **state) {
    static const struct delta_spec specs[] = {
        {{16, 48, true, false}, .spans = {{.n_certain = 1}, {1, .n_guesses = 15}}},
        {{16, 48, true, false},
         .spans = {{512, .checkpoints = {507}}, {1, .n_guesses = 63}, {.n_certain = 1}}},
        {{16, 32, false, false}, .spans = {{2048, .is_empty = true}}, .is_joined = true},
        {{2, 4, true, false},
         .spans = {{0, .n_guesses = 600},
                   {.n_certain = 1},
                   {1, 500, .tree = TREE_DEEP},
                   {0, .n_guesses = 1024},
                   {0, .n_guesses = 40}}},
        {{64, KERN_DELTA_MAX_HEADS, true, false}, .spans = {{1, .n_guesses = 2}, {.n_certain = 6}}},
    };
    struct rig *rig = *state;
    if (rig->is_quick) skip();
    foreach (spec, specs)
        if (!rig->is_cpu || spec == specs) run(rig, spec, ONE_PASS);
    suite_finish();
}

static bool same_results(const struct delta_case *c, const struct delta_results *got,
                         const struct delta_results *wanted) {
    size_t count = delta_case_store_bytes(c) / sizeof(float);
    return same_bits("out", got->out, wanted->out, c->n_tokens * delta_case_width(c)) &&
           same_bits("states", (float *)got->states, (float *)wanted->states, count) &&
           same_bits("commits", (float *)got->committed, (float *)wanted->committed, count);
}

static void repeat(struct rig *rig, const struct delta_spec *spec, struct rig *other,
                   uint32_t step) {
    struct delta_case *c = delta_case_new(spec);
    struct kern_delta_net first = delta_case_place(c, rig), second = delta_case_place(c, other);
    if (other == rig) second.scratch = first.scratch;
    struct delta_results wanted = delta_case_run(c, rig, &first, ONE_PASS);
    struct delta_results got = delta_case_run(c, other, &second, step);
    bool passed = same_results(c, &got, &wanted);
    passed &= rig_clear(other);
    suite_count(rig_clear(rig) && passed, c->name);
    delta_results_free(&got);
    delta_results_free(&wanted);
    delta_case_free(c);
}

static void same_bits_elsewhere_and_again(void **state) {
    foreach (spec, batches) repeat(*state, spec, *state, ONE_PASS);
    suite_finish();
}

static void cpu_ignores_batching_and_threads(void **state) {
    struct rig *rig = *state;
    if (!rig->is_cpu) skip();
    struct rig *others[] = {rig_open(rig->name, 1), rig_open(rig->name, 7)};
    foreach (spec, batches) {
        repeat(rig, spec, others[0], 1);
        repeat(rig, spec, others[1], 17);
    }
    foreach (other, others) rig_close(*other);
    suite_finish();
}

/* Its output, and for the last guess also the state that its commit leaves. */
static bool is_as_if_certain(struct rig *rig, const struct delta_case *c,
                             const struct delta_results *tree, uint32_t span, uint32_t guess) {
    const struct delta_sequence *s = &c->spans[span];
    struct delta_case *path = delta_case_of_path(c, span, guess);
    struct delta_results chain = results_of(rig, path, ONE_PASS);
    size_t width = delta_case_width(c), token = s->first_token + s->spec.n_certain + guess;
    bool same = same_bits("a guess's output", tree->out + token * width,
                          chain.out + (path->n_tokens - 1) * width, width);
    if (guess == s->spec.n_guesses - 1)
        same &=
            same_bits("a commit", (float *)delta_case_frame(c, tree->committed, s->first_frame),
                      (float *)chain.states, kern_delta_state_bytes(c->spec.heads) / sizeof(float));
    delta_results_free(&chain);
    delta_case_free(path);
    return rig_clear(rig) && same;
}

static void cpu_guesses_are_as_if_certain(void **state) {
    struct rig *rig = *state;
    if (!rig->is_cpu) skip();
    foreach (spec, batches) {
        struct delta_case *c = delta_case_new(spec);
        struct delta_results tree = results_of(rig, c, ONE_PASS);
        for (uint32_t span = 0; span < c->n_spans; span++)
            for (uint32_t n = c->spans[span].spec.n_guesses; n; n = (uint32_t)sub_or_zero(n, 7))
                suite_count(is_as_if_certain(rig, c, &tree, span, n - 1), c->name);
        suite_count(rig_clear(rig), c->name);
        delta_results_free(&tree);
        delta_case_free(c);
    }
    suite_finish();
}

/* The suite's own test: even a GPU's tolerance shows each of them. */
static void the_reference_notices_faults(void **state) {
    struct rig *rig = *state;
    if (!rig->is_cpu || rig->is_quick) skip();
    puts("  These faults are meant:");
    for (enum delta_fault fault = FAULT_NONE; fault < FAULT_END; fault++) {
        bool needs_tiny = fault == FAULT_EPSILON_AS_FLOOR;
        struct delta_case *c =
            delta_case_new(&(struct delta_spec){{2, 4, true, false},
                                                .spans = {{20, 12, .checkpoints = {9}}},
                                                needs_tiny ? VALUES_TINY : VALUES_NORMAL});
        struct delta_results results = results_of(rig, c, ONE_PASS);
        assert_int_equal(delta_results_pass(c, &results, RIG_GPU_ROUNDING, fault), !fault);
        c->spec.heads.is_tiled = false;
        if (!fault) assert_false(delta_results_pass(c, &results, RIG_GPU_ROUNDING, fault));
        assert_true(rig_clear(rig));
        delta_results_free(&results);
        delta_case_free(c);
    }
}

int main(int argc, char **argv) {
    static const struct CMUnitTest tests[] = {
        cmocka_unit_test(heads_and_layouts),
        cmocka_unit_test(decoding_keeps_floats),
        cmocka_unit_test(chains_with_checkpoints),
        cmocka_unit_test(trees_of_any_shape),
        cmocka_unit_test(several_spans_in_several_passes),
        cmocka_unit_test(hard_values),
        cmocka_unit_test(decay_by_channel),
        cmocka_unit_test(real_sizes),
        cmocka_unit_test(same_bits_elsewhere_and_again),
        cmocka_unit_test(cpu_ignores_batching_and_threads),
        cmocka_unit_test(cpu_guesses_are_as_if_certain),
        cmocka_unit_test(the_reference_notices_faults),
    };
    return suite_main(argc, argv, tests, ARRAY_SIZE(tests));
}
