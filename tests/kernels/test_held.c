/* Operations that a back end holds may share a launch. Each test runs some one by one and then
 * held, and wants the same bits in all that they write. */
#include <math.h>
#include <stdlib.h>

#include "tests/kernels/route_case.h"
#include "tests/kernels/suite.h"

enum {
    MAX_ARRAYS = 16,
    N_REPEATS = 4, /* from the third on, the launches are a graph, */
    N_LAYERS = 24, /* if there are enough of them even when they are shared */
};

struct written {
    size_t count, sizes[MAX_ARRAYS]; /* in floats */
    const float *arrays[MAX_ARRAYS];
    bool may_have_nans;
};

static void note(struct written *w, const void *array, size_t size) {
    assert_true(w->count < MAX_ARRAYS);
    w->arrays[w->count] = array;
    w->sizes[w->count++] = size;
}

static bool are_the_same(struct rig *rig, const struct written *held, const struct written *apart) {
    bool passed = true;
    for (size_t i = 0; i < held->count; i++) {
        float *got = rig_get(rig, held->arrays[i], held->sizes[i] * sizeof *got);
        float *wanted = rig_get(rig, apart->arrays[i], apart->sizes[i] * sizeof *wanted);
        passed &= same_bits("an output", got, wanted, held->sizes[i]);
        for (size_t k = 0; k < held->sizes[i] && !held->may_have_nans; k++)
            passed &= isfinite(wanted[k]) != 0;
        free(wanted);
        free(got);
    }
    return rig_clear(rig) && passed;
}

static void hold_if(struct rig *rig, bool holds) {
    if (holds) rig->backend->ops->hold(rig->backend);
}

static void submit(struct rig *rig) {
    rig_require(rig, "submit", rig->backend->ops->submit(rig->backend, &rig->err) == 0);
}

static struct matmul_case *new_product(enum quant_type type, enum kern_epilogue epilogue,
                                       uint32_t n_tokens, uint32_t n_rows, uint32_t n_cols,
                                       bool has_norm) {
    struct matmul_spec spec = matmul_spec_of(type, epilogue, n_tokens, n_rows, n_cols);
    spec.has_norm = has_norm, spec.input = INPUT_NORMAL;
    return matmul_case_new(&spec);
}

/* Products */

enum { OUTPUT, GATE_UP, DOWN, INPUTS, N_PRODUCTS };

/* As from one attention to the next, and again and again, since some leave blocks without rows. */
static struct written run_layers(struct rig *rig, struct matmul_case *const *cases, bool holds) {
    struct kern_matmul ops[N_PRODUCTS];
    struct written written = {0};
    for (int i = 0; i < N_PRODUCTS; i++) {
        ops[i] = matmul_case_place(cases[i], rig);
        if (i == DOWN) ops[i].y[0] = ops[OUTPUT].y[0];
        if (i != OUTPUT) ops[i].x = ops[i - 1].y[0];
        for (uint32_t m = 0; m < matmul_n_outputs(&ops[i]); m++)
            note(&written, ops[i].y[m], (size_t)ops[i].n_tokens * ops[i].w[m].n_rows);
    }
    for (int repeat = 0; repeat < N_REPEATS; repeat++) {
        hold_if(rig, holds);
        for (int i = 0; i < (rig->is_cpu ? 1 : N_LAYERS) * N_PRODUCTS + 1; i++)
            RIG_DO(rig, matmul, &ops[i % N_PRODUCTS]);
        submit(rig);
    }
    return written;
}

static void products_that_follow_each_other(void **state) {
    static const uint32_t batches[] = {1, 1, 3};
    struct rig *rig = *state;
    uint32_t turn = 0;
    foreach (type, matmul_types)
        foreach (n_tokens, batches) {
            if (++turn % 13 && (rig->is_quick || rig->is_cpu)) continue;
            uint32_t n_embd = turn % 2 ? 256 : 1280, n_ffn = turn % 4 ? 512 : 5120;
            struct matmul_case *cases[] = {
                new_product(*type, KERN_ADD, *n_tokens, n_embd, 512, false),
                new_product(matmul_type_at(turn), KERN_SWIGLU, *n_tokens, n_ffn, n_embd, true),
                new_product(matmul_type_at(turn * 7), KERN_ADD, *n_tokens, n_embd, n_ffn, false),
                new_product(*type, KERN_STORE, *n_tokens, 77 * (turn % 9 + 1), n_embd, true)};
            struct written apart = run_layers(rig, cases, false);
            struct written held = run_layers(rig, cases, true);
            suite_count(are_the_same(rig, &held, &apart), matmul_case_name(cases[GATE_UP]));
            foreach (c, cases) matmul_case_free(*c);
        }
    suite_finish();
}

/* Mixtures */

enum sharing { UNSHARED, SHARED, SHARED_WITH_GATE, SHARED_BUT_NOT_MIXED, SHARING_END };

struct layer_case {
    struct mixture_shape shape;
    struct mixture_case *experts;
    struct matmul_case *shared[2];
    uint32_t turn;
};

static enum scores scores_of(const struct layer_case *c) {
    if (c->turn % 13 == 7) return c->turn % 2 ? SCORES_BAD_TOKENS : SCORES_BAD_EXPERTS;
    return c->turn % 5 ? SCORES_PLAIN : SCORES_TIED;
}

static struct kern_route place_route(struct rig *rig, const struct layer_case *c) {
    enum scores scores = scores_of(c);
    struct kern_route op = route_case_place(rig, &c->shape, scores, c->turn % 3 == 0);
    struct kern_sigmoid_routing sigmoid = {.normalizes = true, .scale = 2.5f};
    if (op.n_experts % 16 == 0 && c->turn % 7 == 5) sigmoid.n_groups = 4, sigmoid.n_best_groups = 3;
    uint32_t weighing = c->turn % 7;
    if (weighing == 0) route_case_scale(rig, &op);
    if (weighing >= 4) route_case_use_sigmoid(rig, &op, sigmoid, scores);
    if (weighing == 6) route_case_use_roots(rig, &op, c->turn % 2);
    if (c->turn % SHARING_END == SHARED_WITH_GATE) route_case_share(rig, &op);
    return op;
}

/* The result is added to x, so each repeat chooses anew. */
static struct written run_mixtures(struct rig *rig, const struct layer_case *c, bool holds) {
    enum sharing sharing = c->turn % SHARING_END;
    struct kern_expert table[KERN_MAX_EXPERTS];
    struct kern_route route = place_route(rig, c);
    struct kern_experts experts = mixture_case_place(c->experts, rig, table);
    struct kern_matmul first = matmul_case_place(c->shared[0], rig),
                       second = matmul_case_place(c->shared[1], rig);
    first.x = experts.x = route.x, second.x = first.y[0];
    experts.choices = route.choices;
    if (sharing != UNSHARED) experts.shared[0] = &first, experts.shared[1] = &second;
    struct kern_mix mix = {1,
                           route.n_embd,
                           route.n_choices,
                           route.choices,
                           experts.outputs,
                           .y = (float *)route.x,
                           .shared_weights = route.shared_weights,
                           .overwrites = c->turn % 11 == 0};
    if (sharing == SHARED || sharing == SHARED_WITH_GATE) mix.shared = second.y[0];

    for (int repeat = 0; repeat < N_REPEATS; repeat++) {
        hold_if(rig, holds);
        for (int layer = 0; layer < (rig->is_cpu ? 1 : N_LAYERS); layer++) {
            RIG_DO(rig, route, &route);
            RIG_DO(rig, experts, &experts);
            RIG_DO(rig, mix, &mix);
        }
        submit(rig);
    }
    struct written written = {.may_have_nans = scores_of(c) >= SCORES_BAD_TOKENS};
    note(&written, route.choices, route.n_choices * sizeof *route.choices / sizeof(float));
    note(&written, experts.outputs, mixture_output_count(&experts));
    if (sharing != UNSHARED) note(&written, first.y[0], first.w[0].n_rows);
    if (sharing != UNSHARED) note(&written, second.y[0], route.n_embd);
    note(&written, mix.y, route.n_embd);
    if (route.shared_weights) note(&written, route.shared_weights, 1);
    return written;
}

static void a_mixture_of_one_token(void **state) {
    static const struct mixture_shape shapes[] = {{1, 256, 256, 5, 3},
                                                  {1, 2304, 256, 16, 8},
                                                  {1, 256, 1280, 16, 10},
                                                  {1, 256, 256, 512, 2},
                                                  {1, 256, 256, 20, 16}};
    struct rig *rig = *state;
    uint32_t turn = 0;
    foreach (shape, shapes)
        foreach (type, matmul_types) {
            bool is_sparse = rig->is_quick || rig->is_cpu;
            if (++turn % (is_sparse ? 23 : shape->n_experts > 16 ? 5 : 1)) continue;
            struct mixture_spec spec = {.shape = *shape,
                                        .types = {*type, *type, matmul_type_at(turn * 3)},
                                        .biased = turn % 6 ? 0 : ALL_BIASED,
                                        .input = INPUT_NORMAL,
                                        .is_as_in_cache = turn % 9 > 0};
            uint32_t width = turn % 3 ? 256 : 1536;
            struct layer_case c = {
                *shape,
                mixture_case_new(&spec),
                {new_product(matmul_type_at(turn * 2), KERN_SWIGLU, 1, width, shape->n_embd, true),
                 new_product(turn % 5 ? QUANT_Q6_K : spec.types[KERN_DOWN], KERN_STORE, 1,
                             shape->n_embd, width, false)},
                turn};
            struct written apart = run_mixtures(rig, &c, false);
            struct written held = run_mixtures(rig, &c, true);
            suite_count(are_the_same(rig, &held, &apart), mixture_case_name(c.experts));
            foreach (product, c.shared) matmul_case_free(*product);
            mixture_case_free(c.experts);
        }
    suite_finish();
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(products_that_follow_each_other),
        cmocka_unit_test(a_mixture_of_one_token),
    };
    return suite_main(argc, argv, tests, ARRAY_SIZE(tests));
}
