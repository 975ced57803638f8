#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "shared/util.h"
#include "tests/kernels/route_case.h"
#include "tests/kernels/suite.h"

enum { HOST_GUARD_BYTES = 256 };

/* Numbers of experts and of choices. */
static const struct fan {
    uint32_t n_experts, n_choices;
} fans[] = {{1, 1},   {2, 1},  {2, 2},   {8, 2},    {5, 3},   {32, 4},  {16, 16},
            {128, 8}, {60, 6}, {256, 1}, {256, 16}, {161, 9}, {512, 10}};

/* What a test does not set changes with its turn. */
static struct mixture_spec spec_of(enum quant_type type, struct mixture_shape shape,
                                   uint64_t turn) {
    uint64_t bits = random_next(&turn);
    return (struct mixture_spec){
        .shape = shape,
        .types = {type, type, type},
        .gating = bits & 1 ? KERN_GATING_CLAMPED : KERN_GATING_SILU,
        .biased = bits & 2 ? ALL_BIASED : 0,
        .routing = (bits >> 2) % ROUTING_END,
        .is_as_in_cache = bits >> 63,
    };
}

static void run(struct rig *rig, const struct mixture_spec *spec) {
    struct kern_expert experts[KERN_MAX_EXPERTS];
    struct mixture_case *c = mixture_case_new(spec);
    struct kern_experts op = mixture_case_place(c, rig, experts);
    RIG_DO(rig, experts, &op);
    bool passed = mixture_case_check(c, rig, &op);
    suite_count(rig_clear(rig) && passed, mixture_case_name(c));
    mixture_case_free(c);
}

static void experts_of_each_type(void **state) {
    static const uint32_t batches[] = {1, 2, 5, 9, 40};
    struct rig *rig = *state;
    uint32_t turn = 0;
    foreach (type, matmul_types)
        foreach (n_tokens, batches) {
            if (++turn % 3 && rig->is_quick) continue;
            struct mixture_spec spec =
                spec_of(*type, (struct mixture_shape){*n_tokens, 160, 96, 4, 2}, turn);
            run(rig, &spec);
        }
    suite_finish();
}

/* Runs a shared expert's products on their own or with the experts, and returns all outputs. */
static float *run_with_shared(struct rig *rig, const struct mixture_case *c,
                              struct matmul_case *const *products, bool joins, size_t *count) {
    struct kern_expert experts[KERN_MAX_EXPERTS];
    struct kern_experts op = mixture_case_place(c, rig, experts);
    struct kern_matmul first = matmul_case_place(products[0], rig),
                       second = matmul_case_place(products[1], rig);
    size_t n_routed = mixture_output_count(&op);
    *count = n_routed + (size_t)op.n_tokens * second.w[0].n_rows;
    op.outputs = rig_put(rig, NULL, *count * sizeof(float));
    second.x = first.y[0];
    second.y[0] = op.outputs + n_routed;
    if (joins) {
        op.shared[0] = &first, op.shared[1] = &second;
    } else {
        RIG_DO(rig, matmul, &first);
        RIG_DO(rig, matmul, &second);
    }
    RIG_DO(rig, experts, &op);
    return rig_get(rig, op.outputs, *count * sizeof(float));
}

static void a_shared_expert_changes_no_bit(void **state) {
    static const uint32_t batches[] = {1, 1, 3, 9};
    struct rig *rig = *state;
    uint32_t turn = 0;
    foreach (type, matmul_types)
        foreach (n_tokens, batches) {
            if (++turn % 7 && rig->is_quick) continue;
            struct mixture_spec spec =
                spec_of(matmul_type_at(turn),
                        (struct mixture_shape){*n_tokens, 256, 96, 12, 1 + turn % 10}, turn);
            struct matmul_spec first = matmul_spec_of(*type, KERN_SWIGLU, *n_tokens, 512, 2560);
            struct matmul_spec second =
                matmul_spec_of(*type, KERN_STORE, *n_tokens, turn % 2 ? 256 : 301, 512);
            first.has_norm = true, first.input = INPUT_NORMAL;
            struct mixture_case *c = mixture_case_new(&spec);
            struct matmul_case *products[] = {matmul_case_new(&first), matmul_case_new(&second)};
            size_t count;
            float *apart = run_with_shared(rig, c, products, false, &count);
            float *joined = run_with_shared(rig, c, products, true, &count);
            bool passed = same_bits("outputs", joined, apart, count);
            suite_count(rig_clear(rig) && passed, matmul_case_name(products[0]));
            free(joined);
            free(apart);
            matmul_case_free(products[1]);
            matmul_case_free(products[0]);
            mixture_case_free(c);
        }
    suite_finish();
}

static void experts_with_gelu(void **state) {
    static const uint32_t batches[] = {1, 3, 40};
    foreach (n_tokens, batches) {
        struct mixture_spec spec =
            spec_of(QUANT_Q8_0, (struct mixture_shape){*n_tokens, 160, 96, 4, 2}, *n_tokens);
        spec.gating = KERN_GATING_GELU;
        run(*state, &spec);
    }
    suite_finish();
}

static void experts_with_caps(void **state) {
    static const uint32_t batches[] = {1, 3, 40}, widths[] = {96, 192};
    foreach (n_tokens, batches)
        foreach (width, widths) {
            struct mixture_spec spec = spec_of(
                QUANT_Q8_0, (struct mixture_shape){*n_tokens, 160, *width, 4, 2}, *n_tokens);
            spec.gating = KERN_GATING_SILU;
            spec.caps = (struct kern_caps){0.75f, 1.5f, false};
            run(*state, &spec);
            spec.caps.are_hard = true;
            run(*state, &spec);
        }
    suite_finish();
}

static void gate_with_hard_caps(void **state) {
    enum { N_ROWS = 3, N_COLS = 200, COUNT = N_ROWS * N_COLS };
    struct rig *rig = *state;
    uint64_t seed = 1;
    float *gates = random_normals(COUNT, 2, &seed), *ups = random_normals(COUNT, 2, &seed);
    struct kern_gate op = {{0.75f, 1.5f, true},
                           N_ROWS,
                           N_COLS,
                           rig_put(rig, gates, COUNT * sizeof *gates),
                           rig_put(rig, ups, COUNT * sizeof *ups)};
    RIG_DO(rig, gate, &op);
    float *got = rig_get(rig, op.ups, COUNT * sizeof *got);
    struct verdict verdict = {0};
    for (size_t i = 0; i < COUNT; i++) {
        double gate = fmin(gates[i], 0.75), up = fmax(-1.5, fmin(ups[i], 1.5));
        verdict_add(&verdict, i, got[i], gate / (1 + exp(-gate)) * up, 0x1p-20);
    }
    suite_count(verdict_passes(&verdict, "ups", N_COLS) && rig_clear(rig), "hard caps");
    free(got);
    free(ups);
    free(gates);
    suite_finish();
}

static void experts_with_mixed_types_and_biases(void **state) {
    static const uint32_t batches[] = {1, 3, 35};
    struct rig *rig = *state;
    uint32_t turn = 0;
    foreach (type, matmul_types)
        foreach (n_tokens, batches) {
            if (++turn % 7 && rig->is_quick) continue;
            struct mixture_spec spec =
                spec_of(*type, (struct mixture_shape){*n_tokens, 64, 96, 3, 2}, turn);
            if (turn % 2) spec.types[KERN_UP] = matmul_type_at(turn);
            spec.types[KERN_DOWN] = matmul_type_at(turn / 2 + 5);
            spec.biased = turn % (ALL_BIASED + 1);
            run(rig, &spec);
        }
    suite_finish();
}

static void experts_in_any_number_and_batch(void **state) {
    static const uint32_t batches[] = {1, 2, 4, 5, 16, 17, 32, 64, 128, 530};
    static const enum quant_type types[] = {QUANT_Q8_0, QUANT_F16, QUANT_Q4_0, QUANT_F32};
    struct rig *rig = *state;
    uint32_t turn = 0;
    foreach (fan, fans)
        foreach (n_tokens, batches)
            for (enum routing routing = 0; routing < ROUTING_END; routing++) {
                if ((++turn % 13 || *n_tokens > 64) && rig->is_quick) continue;
                if (rig->is_cpu && (*n_tokens > 17 ? turn % 5 : turn % 2 == 0)) continue;
                struct mixture_shape shape = {*n_tokens, 64, 32, fan->n_experts, fan->n_choices};
                struct mixture_spec spec = spec_of(types[turn % ARRAY_SIZE(types)], shape, turn);
                spec.routing = routing;
                run(rig, &spec);
            }
    suite_finish();
}

static void experts_of_awkward_widths(void **state) {
    static const struct widths {
        uint32_t n_embd, n_ffn;
    } widths[] = {{32, 32}, {32, 1056}, {2848, 32}, {288, 544}, {736, 224}};
    static const uint32_t batches[] = {1, 3, 20};
    struct rig *rig = *state;
    uint32_t turn = 0;
    foreach (w, widths)
        foreach (n_tokens, batches)
            for (int i = 0; i < (rig->is_quick ? 1 : 4); i++, turn++) {
                struct mixture_spec spec =
                    spec_of(matmul_type_at(turn),
                            (struct mixture_shape){*n_tokens, w->n_embd, w->n_ffn, 3, 2}, turn);
                run(rig, &spec);
            }
    suite_finish();
}

static void experts_with_hard_inputs(void **state) {
    static const uint32_t batches[] = {1, 4, 33};
    struct rig *rig = *state;
    uint32_t turn = 0;
    foreach (type, matmul_types)
        foreach (n_tokens, batches) {
            if (++turn % 7 && rig->is_quick) continue;
            struct mixture_spec spec =
                spec_of(*type, (struct mixture_shape){*n_tokens, 128, 64, 3, 2}, turn);
            spec.input = turn % 4 ? INPUT_HUGE : INPUT_ZEROS;
            run(rig, &spec);
        }
    suite_finish();
}

/* Qwen3-30B-A3B, gpt-oss-20b, Qwen3-235B-A22B and Mixtral. The CPU gets few experts and tokens. */
static void experts_of_real_sizes(void **state) {
    static const struct mixture_spec reals[] = {
        {.shape = {0, 2048, 768, 128, 8}, .types = {QUANT_Q4_K, QUANT_Q4_K, QUANT_Q6_K}},
        {.shape = {0, 2880, 2880, 32, 4},
         .types = {QUANT_MXFP4, QUANT_MXFP4, QUANT_MXFP4},
         .gating = KERN_GATING_CLAMPED,
         .biased = ALL_BIASED},
        {.shape = {0, 4096, 1536, 16, 8}, .types = {QUANT_Q4_K, QUANT_Q4_K, QUANT_Q4_K}},
        {.shape = {0, 4096, 14336, 3, 2}, .types = {QUANT_Q4_0, QUANT_Q4_0, QUANT_Q5_K}},
    };
    static const uint32_t batches[] = {1, 6, 512};
    struct rig *rig = *state;
    if (rig->is_quick) skip();
    foreach (real, reals)
        foreach (n_tokens, batches) {
            struct mixture_spec spec = *real;
            spec.shape.n_tokens = *n_tokens;
            spec.routing = ROUTING_SKEWED;
            if (rig->is_cpu && (*n_tokens > 6 || spec.shape.n_embd > 2880)) continue;
            if (rig->is_cpu) spec.shape.n_experts = spec.shape.n_choices = 2;
            run(rig, &spec);
        }
    suite_finish();
}

/* Runs the operation in batches of `step` tokens. */
static void run_in_steps(struct rig *rig, const struct kern_experts *whole, uint32_t step) {
    for (size_t first = 0; first < whole->n_tokens; first += step) {
        struct kern_experts op = *whole;
        op.n_tokens = (uint32_t)min_u64(step, whole->n_tokens - first);
        op.x += first * op.n_embd;
        op.choices += first * op.n_choices;
        op.outputs += first * op.n_choices * op.n_embd;
        RIG_DO(rig, experts, &op);
    }
}

/* A back end may take another way for fewer tokens, with the scratch that it asked for many. */
static void experts_below_the_limit_of_tokens(void **state) {
    static const uint32_t steps[] = {1, 4, 9, 31};
    struct rig *rig = *state;
    foreach (step, steps) {
        struct kern_expert experts[KERN_MAX_EXPERTS];
        struct mixture_spec spec =
            spec_of(QUANT_Q5_0, (struct mixture_shape){40, 64, 288, 24, 4}, *step);
        struct mixture_case *c = mixture_case_new(&spec);
        struct kern_experts op = mixture_case_place(c, rig, experts);
        run_in_steps(rig, &op, *step);
        bool passed = mixture_case_check(c, rig, &op);
        if (!passed) printf("  in batches of %u\n", *step);
        suite_count(rig_clear(rig) && passed, mixture_case_name(c));
        mixture_case_free(c);
    }
    suite_finish();
}

static float *outputs_of(struct rig *rig, const struct kern_experts *op) {
    return rig_get(rig, op->outputs, mixture_output_count(op) * sizeof(float));
}

static bool has_outputs(struct rig *rig, const struct kern_experts *op, const char *what,
                        const float *wanted) {
    float *got = outputs_of(rig, op);
    bool same = true;
    for (size_t row = 0; same && row < (size_t)op->n_tokens * op->n_choices; row++) {
        char name[80];
        snprintf(name, sizeof name, "%s, outputs[%zu][%zu]", what, row / op->n_choices,
                 row % op->n_choices);
        same = same_bits(name, got + row * op->n_embd, wanted + row * op->n_embd, op->n_embd);
    }
    free(got);
    return same;
}

/* As when they arrive in a cache: none, some of the upper half, one, and the rest. */
static uint32_t subset_of(uint32_t expert, uint32_t n_experts) {
    if (expert == 1) return 2;
    return expert >= n_experts / 2 && expert % 3 ? 1 : 3;
}

/* Each subset finds used scratch, and its table is overwritten while it may still be running. */
static bool comes_in_subsets(struct rig *rig, const struct mixture_case *c, const float *wanted) {
    struct kern_expert all[KERN_MAX_EXPERTS], some[KERN_MAX_EXPERTS];
    struct kern_experts op = mixture_case_place(c, rig, all);
    op.host_experts = some;
    bool passed = true;
    for (uint32_t subset = 0; subset < 4; subset++) {
        memset(some, 0, sizeof some);
        for (uint32_t e = 0; e < op.n_experts; e++)
            if (subset == subset_of(e, op.n_experts)) some[e] = all[e];
        RIG_DO(rig, experts, &op);
        if (subset < 2) passed &= mixture_case_check(c, rig, &op);
    }
    memset(some, 0, sizeof some);
    return has_outputs(rig, &op, "in subsets", wanted) && passed;
}

/* The same with the table in device memory. */
static bool comes_from_a_table(struct rig *rig, const struct mixture_case *c, const float *wanted) {
    struct kern_expert all[KERN_MAX_EXPERTS], halves[2][KERN_MAX_EXPERTS] = {0};
    struct kern_experts op = mixture_case_place(c, rig, all), launched = op;
    for (uint32_t e = 0; e < op.n_experts; e++) halves[e % 3 == 1][e] = all[e];
    const struct kern_expert *tables = rig_put(rig, halves, sizeof halves);
    launched.host_experts = NULL;
    launched.device_experts = tables;
    RIG_DO(rig, experts, &launched);
    op.host_experts = halves[0];
    bool passed = mixture_case_check(c, rig, &op);
    launched.device_experts += KERN_MAX_EXPERTS;
    RIG_DO(rig, experts, &launched);
    return has_outputs(rig, &op, "from a table", wanted) && passed;
}

static void run_in_subsets(struct rig *rig, const struct mixture_spec *spec) {
    struct kern_expert experts[KERN_MAX_EXPERTS];
    struct mixture_case *c = mixture_case_new(spec);
    struct kern_experts op = mixture_case_place(c, rig, experts);
    RIG_DO(rig, experts, &op);
    float *wanted = outputs_of(rig, &op);
    bool passed = comes_in_subsets(rig, c, wanted) && comes_from_a_table(rig, c, wanted);
    suite_count(rig_clear(rig) && passed, mixture_case_name(c));
    free(wanted);
    mixture_case_free(c);
}

static void experts_in_subsets_give_the_same_bits(void **state) {
    static const struct mixture_shape shapes[] = {
        {1, 160, 96, 6, 5}, {4, 96, 128, 7, 3}, {30, 64, 32, 5, 2}};
    static const uint32_t batches[] = {1, 16, 70};
    struct rig *rig = *state;
    uint32_t turn = 0;
    foreach (type, matmul_types)
        foreach (shape, shapes) {
            if (++turn % 11 && rig->is_quick) continue;
            struct mixture_spec spec = spec_of(*type, *shape, turn);
            run_in_subsets(rig, &spec);
        }
    foreach (n_tokens, batches) {
        struct mixture_spec spec =
            spec_of(QUANT_Q8_0, (struct mixture_shape){*n_tokens, 64, 32, 256, 16}, *n_tokens);
        spec.routing = ROUTING_EVEN;
        run_in_subsets(rig, &spec);
    }
    suite_finish();
}

/* A GPU takes these in strips of whole rows, with one to eight lanes for each. The first shape
 * is Flash-Next's, and the others leave rows over and give an expert more choices than a group. */
static void experts_with_short_rows(void **state) {
    static const struct mixture_shape shapes[] = {{4, 2560, 640, 24, 10},
                                                  {2, 768, 416, 19, 16},
                                                  {6, 416, 608, 11, 10},
                                                  {4, 160, 480, 16, 16},
                                                  {3, 2304, 224, 10, 8}};
    struct rig *rig = *state;
    uint32_t turn = 0;
    foreach (type, matmul_types)
        foreach (shape, shapes) {
            if (!is_quantized(*type) || (shape == shapes && *type != QUANT_Q2_0)) continue;
            if (++turn % 4 && rig->is_quick && *type != QUANT_Q2_0) continue;
            struct mixture_spec spec = spec_of(*type, *shape, turn);
            if (turn % 3 == 0 && shape != shapes) spec.types[KERN_DOWN] = QUANT_Q5_0;
            run_in_subsets(rig, &spec);
        }
    suite_finish();
}

/* No layout is promised, though a GPU takes the usual ones in fewer launches. */
static void experts_may_lie_anywhere(void **state) {
    static const uint32_t batches[] = {1, 3, 40};
    struct rig *rig = *state;
    foreach (n_tokens, batches) {
        struct kern_expert experts[KERN_MAX_EXPERTS], others[KERN_MAX_EXPERTS];
        struct mixture_spec spec =
            spec_of(QUANT_Q4_0, (struct mixture_shape){*n_tokens, 64, 32, 9, 6}, *n_tokens);
        struct mixture_case *c = mixture_case_new(&spec);
        struct kern_experts op = mixture_case_place(c, rig, experts);
        mixture_case_place(c, rig, others);
        for (uint32_t e = 0; e < op.n_experts; e++)
            experts[e].matrices[e % KERN_EXPERT_MATRICES] =
                others[e].matrices[e % KERN_EXPERT_MATRICES];
        RIG_DO(rig, experts, &op);
        bool passed = mixture_case_check(c, rig, &op);
        suite_count(rig_clear(rig) && passed, mixture_case_name(c));
        mixture_case_free(c);
    }
    suite_finish();
}

static void cpu_experts_ignore_batching_and_threads(void **state) {
    static const enum quant_type types[] = {QUANT_F16, QUANT_Q8_0, QUANT_Q4_K};
    static const uint32_t steps[] = {1, 2, 33, 150};
    struct rig *rig = *state;
    if (!rig->is_cpu || rig->is_quick) skip();
    struct rig *others[] = {rig_open(rig->name, 7), rig_open(rig->name, 1)};
    foreach (type, types) {
        struct kern_expert experts[KERN_MAX_EXPERTS];
        struct mixture_spec spec =
            spec_of(*type, (struct mixture_shape){150, 288, 96, 7, 2}, *type);
        spec.routing = ROUTING_SKEWED;
        struct mixture_case *c = mixture_case_new(&spec);
        struct kern_experts op = mixture_case_place(c, rig, experts);
        RIG_DO(rig, experts, &op);
        float *wanted = outputs_of(rig, &op);
        bool passed = rig_clear(rig);
        foreach (step, steps) {
            struct rig *other = others[(step - steps) % 2];
            op = mixture_case_place(c, other, experts);
            run_in_steps(other, &op, *step);
            passed &= has_outputs(other, &op, "in other batches", wanted);
            passed &= rig_clear(other);
        }
        suite_count(passed, mixture_case_name(c));
        free(wanted);
        mixture_case_free(c);
    }
    foreach (other, others) rig_close(*other);
    suite_finish();
}

/* The suite's own test: even a GPU's tolerance shows that one row of any matrix is lost. */
static void the_reference_notices_one_wrong_row(void **state) {
    struct rig *rig = *state, lenient = *rig;
    if (!rig->is_cpu || rig->is_quick) skip();
    puts("  These faults are meant:");
    lenient.is_cpu = false;
    lenient.rounding = RIG_GPU_ROUNDING;
    struct kern_expert experts[KERN_MAX_EXPERTS];
    struct mixture_spec spec = {.shape = {9, 96, 96, 1, 1},
                                .types = {QUANT_Q4_0, QUANT_Q4_0, QUANT_Q4_0}};
    struct mixture_case *c = mixture_case_new(&spec);
    for (int m = 0; m < KERN_EXPERT_MATRICES; m++) {
        struct kern_experts op = mixture_case_place(c, rig, experts);
        memset((void *)experts->matrices[m], 0, quant_bytes(QUANT_Q4_0, 96));
        RIG_DO(rig, experts, &op);
        assert_false(mixture_case_check(c, &lenient, &op));
        assert_true(rig_clear(rig));
    }
    mixture_case_free(c);
}

/* Host memory that the device can reach, full of poison. */
static void *host_new(struct rig *rig, size_t size) {
    return memset(RIG_NEW(rig, host_alloc, size + HOST_GUARD_BYTES), RIG_POISON,
                  size + HOST_GUARD_BYTES);
}

/* Returns false if something was written past its end. */
static bool host_free(struct rig *rig, void *host, size_t size) {
    if (!host) return true;
    size_t at = 0;
    while (at < HOST_GUARD_BYTES && ((uint8_t *)host)[size + at] == RIG_POISON) at++;
    if (at < HOST_GUARD_BYTES) printf("  stray write %zu bytes past an array on the host\n", at);
    rig->backend->ops->host_free(rig->backend, host);
    return at == HOST_GUARD_BYTES;
}

static void count_case(struct rig *rig, bool passed, const struct mixture_shape *s,
                       const char *what) {
    char *name = xasprintf("%u tokens of %u, %u of %u experts, %s", s->n_tokens, s->n_embd,
                           s->n_choices, s->n_experts, what);
    suite_count(rig_clear(rig) && passed, name);
    free(name);
}

/* The second run has used scratch, and the host's copies. */
/* As the guess of a router that has none of its weights, it chooses what it does alone. */
static bool guesses_alike(struct rig *rig, struct kern_route op, const float *wanted) {
    size_t choices_bytes = sizeof *op.choices * op.n_tokens * op.n_choices;
    op.guess = (struct kern_guess){op.norm,      op.router, op.bias,
                                   op.rank_bias, NULL,      rig_put(rig, NULL, choices_bytes)};
    op.router = rig_put(rig, NULL, sizeof *op.router * op.n_experts * op.n_embd);
    op.norm = op.bias = NULL;
    RIG_DO(rig, route, &op);
    struct kern_choice *guessed = rig_get(rig, op.guess.choices, choices_bytes);
    bool is_alike = true;
    for (size_t i = 0; i < (size_t)op.n_tokens * op.n_choices; i++)
        is_alike &= guessed[i].expert == ((const struct kern_choice *)wanted)[i].expert;
    if (!is_alike) printf("  as a guess, it chooses other experts\n");
    free(guessed);
    return is_alike;
}

static void run_route(struct rig *rig, const struct mixture_shape *s, enum scores scores,
                      const struct kern_sigmoid_routing *sigmoid, uint64_t turn) {
    static const char *const names[] = {"plain", "huge",        "negative",
                                        "tied",  "bad tokens'", "bad experts'"};
    uint64_t bits = random_next(&turn);
    struct kern_route op = route_case_place(rig, s, scores, scores == SCORES_NEGATIVE || bits & 1);
    if (bits & 16) route_case_share(rig, &op);
    if (sigmoid) route_case_use_sigmoid(rig, &op, *sigmoid, scores);
    if (!sigmoid && bits & 32) route_case_scale(rig, &op);
    size_t choices_bytes = sizeof *op.choices * s->n_tokens * s->n_choices;
    size_t x_bytes = sizeof *op.x * s->n_tokens * s->n_embd;
    RIG_DO(rig, route, &op);
    float *first = rig_get(rig, op.choices, choices_bytes);
    bool passed = s->n_tokens > KERN_FETCH_MAX_TOKENS || guesses_alike(rig, op, first);

    op.choices = rig_put(rig, NULL, choices_bytes);
    if (bits & 6) op.host_choices = host_new(rig, choices_bytes);
    if (bits & 8) op.host_x = host_new(rig, x_bytes);
    passed &= route_passes(rig, &op);
    float *second = rig_get(rig, op.choices, choices_bytes);
    passed &= same_bits("choices again, as floats", second, first, choices_bytes / sizeof(float));
    passed &= host_free(rig, op.host_x, x_bytes);
    passed &= host_free(rig, op.host_choices, choices_bytes);

    char what[60];
    snprintf(what, sizeof what, "%s scores%s", names[scores], op.bias ? " with a bias" : "");
    count_case(rig, passed, s, what);
    free(second);
    free(first);
}

static void route_with_any_scores(void **state) {
    static const uint32_t batches[] = {1, 4, 5, 13};
    struct rig *rig = *state;
    uint32_t turn = 0;
    foreach (fan, fans)
        foreach (n_tokens, batches)
            for (enum scores scores = 0; scores < SCORES_END; scores++) {
                if (++turn % 7 && rig->is_quick) continue;
                struct mixture_shape shape = {*n_tokens, 32 * (1 + turn % 5), 32, fan->n_experts,
                                              fan->n_choices};
                run_route(rig, &shape, scores, NULL, turn);
            }
    suite_finish();
}

static void route_by_roots(void **state) {
    static const struct mixture_shape shapes[] = {
        {1, 64, 32, 256, 6}, {4, 32, 32, 5, 3}, {37, 96, 32, 384, 8}};
    struct rig *rig = *state;
    foreach (shape, shapes)
        for (int turn = 0; turn < 2 * SCORES_END; turn++) {
            struct kern_route op = route_case_place(rig, shape, turn / 2, false);
            route_case_use_sigmoid(rig, &op, (struct kern_sigmoid_routing){0, 0, true, 1.5f},
                                   turn / 2);
            route_case_use_roots(rig, &op, turn % 2);
            count_case(rig, route_passes(rig, &op), shape, turn % 2 ? "listed" : "roots");
        }
    suite_finish();
}

static void route_by_sigmoids(void **state) {
    static const struct {
        uint32_t n_experts, n_choices;
        struct kern_sigmoid_routing routing;
    } routers[] = {
        {1, 1, {0, 0, true, 1}},        {5, 3, {0, 0, false, 1}},     {128, 8, {0, 0, true, 1}},
        {160, 8, {0, 0, true, 2.5f}},   {384, 8, {0, 0, true, 2.8f}}, {8, 4, {4, 2, true, 1}},
        {60, 6, {3, 1, false, 16}},     {64, 16, {32, 9, true, 1}},   {256, 8, {8, 4, true, 2.5f}},
        {510, 10, {5, 5, false, 0.5f}}, {512, 16, {16, 3, true, 1}}};
    static const uint32_t batches[] = {1, 4, 5, 37};
    struct rig *rig = *state;
    uint32_t turn = 0;
    foreach (router, routers)
        foreach (n_tokens, batches)
            for (enum scores scores = 0; scores < SCORES_END; scores++) {
                if (++turn % 7 && rig->is_quick) continue;
                struct mixture_shape shape = {*n_tokens, 32 * (1 + turn % 5), 32, router->n_experts,
                                              router->n_choices};
                run_route(rig, &shape, scores, &router->routing, turn);
            }
    suite_finish();
}

/* A GPU scores so many tokens as a tiled product. */
static void route_long_prompts(void **state) {
    static const struct mixture_shape shapes[] = {
        {389, 96, 32, 512, 10}, {1027, 64, 32, 70, 4}, {770, 32, 32, 256, 8}};
    static const struct kern_sigmoid_routing groups = {8, 4, true, 2.5f};
    struct rig *rig = *state;
    uint32_t turn = 0;
    foreach (shape, shapes)
        for (enum scores scores = 0; scores < SCORES_END; scores++)
            if (++turn % 5 == 1 || !rig->is_cpu)
                run_route(rig, shape, scores, shape->n_experts == 256 ? &groups : NULL, turn);

    struct kern_route op = route_case_place(rig, shapes, SCORES_PLAIN, false);
    route_case_share(rig, &op);
    route_case_use_sigmoid(rig, &op, (struct kern_sigmoid_routing){0, 0, true, 1.5f}, SCORES_PLAIN);
    route_case_use_roots(rig, &op, false);
    op.norm = NULL;
    count_case(rig, route_passes(rig, &op), shapes, "roots without a norm");
    suite_finish();
}

static void route_of_real_sizes(void **state) {
    static const struct mixture_shape shapes[] = {
        {1, 2048, 768, 128, 8},  {1, 2880, 2880, 32, 4},  {5, 2880, 32, 5, 2},
        {1, 7168, 2048, 256, 8}, {9, 4096, 1536, 128, 8}, {131, 2880, 2880, 32, 4},
        {512, 256, 768, 128, 8}, {2049, 288, 32, 8, 2},   {1, 2048, 512, 512, 10},
        {40, 2048, 512, 256, 8}, {3, 2560, 640, 512, 10}, {1024, 2560, 32, 64, 4}};
    struct rig *rig = *state;
    if (rig->is_quick) skip();
    foreach (shape, shapes) run_route(rig, shape, SCORES_PLAIN, NULL, (uint64_t)(shape - shapes));
    suite_finish();
}

/* Puts each row of `rows` on its expert's side, and poison on the other. Returns the new y. */
static float *mix_from_both_sides(struct rig *rig, struct kern_mix op, const float *rows,
                                  const struct kern_choice *choices, bool *passed) {
    size_t n = op.n_embd, n_rows = (size_t)op.n_tokens * op.n_choices;
    size_t size = n_rows * n * sizeof *rows, y_bytes = op.n_tokens * n * sizeof *rows;
    float *for_host = host_new(rig, size), *for_device = host_new(rig, size);
    for (size_t row = 0; row < n_rows; row++) {
        bool is_on_host = op.is_on_host[choices[row].expert];
        memcpy((is_on_host ? for_host : for_device) + row * n, rows + row * n, n * sizeof *rows);
        if (is_on_host) op.host_outputs = for_host;
    }
    op.choices = rig_put(rig, choices, n_rows * sizeof *choices);
    op.outputs = rig_put(rig, for_device, size);
    op.y = rig_put(rig, op.overwrites ? NULL : rows + n_rows * n, y_bytes);
    *passed &= mix_passes(rig, &op);
    *passed &= host_free(rig, for_device, size);
    *passed &= host_free(rig, for_host, size);
    return rig_get(rig, op.y, y_bytes);
}

/* With no expert on the host, then half of them, then all. */
static void run_mix(struct rig *rig, const struct mixture_shape *s, uint64_t seed) {
    size_t y_count = (size_t)s->n_tokens * s->n_embd, count = y_count * (s->n_choices + 1);
    float *rows = xcalloc(count, sizeof *rows); /* the outputs, and then y */
    for (size_t i = 0; i < count; i++) rows[i] = random_normal(&seed);
    struct kern_choice *choices = random_choices(s, ROUTING_EVEN, &seed);
    struct kern_mix op = {.n_tokens = s->n_tokens, .n_embd = s->n_embd, .n_choices = s->n_choices};
    op.overwrites = seed % 3 == 0;
    if (seed & 1) { /* any numbers do */
        op.shared = rig_put(rig, rows, y_count * sizeof *rows);
        if (seed & 2) op.shared_weights = rig_put(rig, rows + y_count, s->n_tokens * sizeof *rows);
    }

    bool passed = true;
    float *wanted = mix_from_both_sides(rig, op, rows, choices, &passed);
    for (int is_all = 0; is_all < 2; is_all++) {
        for (uint32_t e = 0; e < s->n_experts; e++)
            op.is_on_host[e] = is_all || random_next(&seed) & 1;
        float *got = mix_from_both_sides(rig, op, rows, choices, &passed);
        passed &= same_bits("y with rows on the host", got, wanted, y_count);
        free(got);
    }
    count_case(rig, passed, s, "mixed");
    free(wanted);
    free(choices);
    free(rows);
}

static void mix_from_device_and_host(void **state) {
    static const struct mixture_shape sizes[] = {{.n_tokens = 1, .n_embd = 32},
                                                 {.n_tokens = 1, .n_embd = 2880},
                                                 {.n_tokens = 5, .n_embd = 1056},
                                                 {.n_tokens = 530, .n_embd = 96}};
    struct rig *rig = *state;
    uint32_t turn = 0;
    foreach (fan, fans)
        foreach (size, sizes) {
            if (++turn % 5 && rig->is_quick) continue;
            struct mixture_shape shape = {size->n_tokens, size->n_embd, 32, fan->n_experts,
                                          fan->n_choices};
            run_mix(rig, &shape, turn);
        }
    suite_finish();
}

/* Two layers, with y as the next x and one scratch for all operations, whose experts come in two
 * subsets. Returns the last y. */
static float *run_layers(struct rig *rig, const struct mixture_case *c, bool waits) {
    struct kern_expert all[KERN_MAX_EXPERTS], subsets[2][KERN_MAX_EXPERTS] = {0};
    struct kern_experts experts = mixture_case_place(c, rig, all);
    struct mixture_shape s = {experts.n_tokens, experts.n_embd, experts.n_ffn, experts.n_experts,
                              experts.n_choices};
    struct kern_route route = route_case_place(rig, &s, SCORES_PLAIN, true);
    struct kern_mix mix = {s.n_tokens,    s.n_embd,        s.n_choices,
                           route.choices, experts.outputs, .y = (float *)route.x};
    experts.x = route.x;
    experts.choices = route.choices;
    experts.scratch = route.scratch;
    for (uint32_t e = 0; e < s.n_experts; e++) subsets[e % 3 == 1][e] = all[e];

    for (int layer = 0; layer < 2; layer++) {
        RIG_DO(rig, route, &route);
        for (int subset = 0; subset < 2; subset++) {
            if (waits) rig_sync(rig);
            experts.host_experts = subsets[subset];
            RIG_DO(rig, experts, &experts);
        }
        if (waits) rig_sync(rig);
        RIG_DO(rig, mix, &mix);
        if (waits) rig_sync(rig);
    }
    return rig_get(rig, mix.y, sizeof *mix.y * s.n_tokens * s.n_embd);
}

/* A GPU starts a kernel while the one before it runs, unless something comes between them. */
static void layers_need_no_waits(void **state) {
    static const struct mixture_shape shapes[] = {{1, 64, 32, 256, 16},
                                                  {4, 96, 160, 32, 4},
                                                  {70, 64, 96, 8, 2},
                                                  {1, 2048, 768, 128, 8},
                                                  {200, 512, 256, 160, 8}};
    struct rig *rig = *state;
    foreach (shape, shapes) {
        if (shape->n_embd > 96 && (rig->is_cpu || rig->is_quick)) continue;
        struct mixture_spec spec = {*shape, .types = {QUANT_Q4_0, QUANT_Q4_0, QUANT_Q8_0}};
        struct mixture_case *c = mixture_case_new(&spec);
        float *wanted = run_layers(rig, c, true), *got = run_layers(rig, c, false);
        size_t count = (size_t)shape->n_tokens * shape->n_embd;
        bool passed = same_bits("y without waits", got, wanted, count);
        for (size_t i = 0; i < count; i++) passed &= isfinite(got[i]) != 0;
        count_case(rig, passed, shape, "two layers");
        free(got);
        free(wanted);
        mixture_case_free(c);
    }
    suite_finish();
}

int main(int argc, char **argv) {
    static const struct CMUnitTest tests[] = {
        cmocka_unit_test(route_with_any_scores),
        cmocka_unit_test(route_by_sigmoids),
        cmocka_unit_test(route_by_roots),
        cmocka_unit_test(route_long_prompts),
        cmocka_unit_test(route_of_real_sizes),
        cmocka_unit_test(mix_from_device_and_host),
        cmocka_unit_test(experts_of_each_type),
        cmocka_unit_test(a_shared_expert_changes_no_bit),
        cmocka_unit_test(experts_with_gelu),
        cmocka_unit_test(experts_with_caps),
        cmocka_unit_test(gate_with_hard_caps),
        cmocka_unit_test(experts_with_mixed_types_and_biases),
        cmocka_unit_test(experts_in_any_number_and_batch),
        cmocka_unit_test(experts_of_awkward_widths),
        cmocka_unit_test(experts_with_hard_inputs),
        cmocka_unit_test(experts_of_real_sizes),
        cmocka_unit_test(experts_below_the_limit_of_tokens),
        cmocka_unit_test(experts_in_subsets_give_the_same_bits),
        cmocka_unit_test(experts_with_short_rows),
        cmocka_unit_test(experts_may_lie_anywhere),
        cmocka_unit_test(layers_need_no_waits),
        cmocka_unit_test(cpu_experts_ignore_batching_and_threads),
        cmocka_unit_test(the_reference_notices_one_wrong_row),
    };
    return suite_main(argc, argv, tests, ARRAY_SIZE(tests));
}
