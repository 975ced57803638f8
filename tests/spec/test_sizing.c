/* Trees, and how they are sized on machines whose costs are known. */
#include "frontend/engine/speculation/sizing.h"

#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "frontend/engine/speculation/drafter.h"
#include "frontend/engine/speculation/trial.h"
#include "shared/util.h"
#include "tests/worker/random.h"
#include "tests/worker/rates.h"

static int by_falling(const void *a, const void *b) {
    return (*(const float *)a < *(const float *)b) - (*(const float *)a > *(const float *)b);
}

/* Few tokens and few chances, so that there are shared paths and ties. */
static void grow_at_random(struct tree *tree, uint32_t max_best, uint64_t *seed) {
    tree_reset(tree, 0, max_best);
    for (int i = 0; i < 300; i++) {
        int32_t parent = (int32_t)random_below(seed, tree->n_nodes);
        int32_t token = (int32_t)random_below(seed, 3);
        float chance = tree->nodes[parent].chance * (float)(1 + random_below(seed, 4)) / 4;
        if (tree_child(tree, parent, token) == TREE_NONE) tree_add(tree, parent, token, chance, 0);
    }
}

static void the_best_nodes_are_the_likeliest_and_follow_their_parents(void **state) {
    (void)state;
    struct tree tree = {0};
    for (uint64_t seed = 0, round = 1; round <= 100; round++) {
        grow_at_random(&tree, (uint32_t)round, &seed);
        float chances[301];
        for (uint32_t i = 0; i < tree.n_nodes; i++) chances[i] = tree.nodes[i].chance;
        qsort(chances, tree.n_nodes, sizeof *chances, by_falling);
        bool is_seen[301] = {0};
        assert_int_equal(tree.n_best, round);
        for (uint32_t rank = 0; rank < tree.n_best; rank++) {
            const struct tree_node *node = &tree.nodes[tree.best[rank]];
            assert_true(node->chance == chances[rank]);
            assert_true(rank == 0 || is_seen[node->parent]);
            is_seen[tree.best[rank]] = true;
        }
    }
    tree_fini(&tree);
}

static void a_merged_tree_has_each_likely_path_once(void **state) {
    (void)state;
    struct tree sources[2] = {0}, merged = {0};
    for (uint64_t seed = 0, size = 1; size <= 100; size++) {
        for (int i = 0; i < 2; i++) grow_at_random(&sources[i], (uint32_t)size, &seed);
        tree_reset(&merged, 0, (uint32_t)size);
        tree_merge(&merged, (const struct tree *[]){&sources[0], &sources[1]}, 2);
        assert_int_equal(merged.n_nodes, size);
        for (int32_t i = 1; i < (int32_t)size; i++) {
            assert_int_equal(merged.best[i], i);
            assert_int_equal(tree_child(&merged, merged.nodes[i].parent, merged.nodes[i].token), i);
        }
        for (const struct tree *source = sources; source < sources + 2; source++) {
            int32_t twins[301] = {0};
            for (uint32_t i = 1; i < source->n_nodes; i++) {
                const struct tree_node *node = &source->nodes[i];
                twins[i] = tree_child(&merged, twins[node->parent], node->token);
                float chance = twins[i] < 0 ? tree_cutoff(&merged) : merged.nodes[twins[i]].chance;
                assert_true(chance >= node->chance);
            }
        }
    }
    for (int i = 0; i < 2; i++) tree_fini(&sources[i]);
    tree_fini(&merged);
}

static void odds_follow_what_comes_true(void **state) {
    (void)state;
    struct odds odds = {0};
    assert_float_equal(odds_correct(&odds, 0.9F), 0.9, 1e-6);
    for (int i = 0; i < 400; i++) {
        odds_record(&odds, 0.9F, i % 4 == 0);
        odds_record(&odds, 0.2F, i % 2 == 0);
    }
    assert_float_equal(odds_correct(&odds, 0.9F), 0.25, 0.03);
    assert_float_equal(odds_correct(&odds, 0.2F), 0.5, 0.03);
}

/* A machine, and a drafter whose k-th guess at a token is right with the chance p (1 - p)^k. */
struct world {
    const char *backend;
    double (*pass_s)(uint32_t n_nodes);
    double draft_s, draft_node_s;
    float p;
    uint32_t n_sharing;
};

static const struct world alone = {.n_sharing = 1};

static double streamed(uint32_t n_nodes) {
    return fmax(0.39, 0.0004 * n_nodes);
}

static double with_cpu_share(uint32_t n_nodes) {
    return n_nodes <= 8 ? 0.165 + 0.002 * n_nodes : streamed(n_nodes);
}

static double on_cpu(uint32_t n_nodes) {
    return 0.1 + 0.03 * n_nodes;
}

static double missing_experts(uint32_t n_nodes) {
    return 0.004 + 0.006 * 16 * (1 - pow(15.0 / 16, n_nodes)) + 0.0001 * n_nodes;
}

static struct work_reply reply_of(const struct world *world, uint32_t n_nodes, double pass_s) {
    return (struct work_reply){.stepped = {.pass_ns = (uint64_t)(pass_s * 1e9),
                                           .n_pass_nodes = n_nodes * world->n_sharing,
                                           .n_pass_steps = world->n_sharing}};
}

static void branch(const struct world *world, struct tree *tree, int32_t leaf) {
    float chance = tree->nodes[leaf].chance * world->p;
    for (int32_t k = 0; k < 16; k++, chance *= 1 - world->p) tree_add(tree, leaf, k, chance, 0);
}

static double draft(const struct world *world, struct sizing *sizing, struct tree *tree) {
    tree_reset(tree, 0, (uint32_t)min_u64(sizing_max_nodes(sizing), 512));
    int32_t leaves[64] = {0};
    double draft_s = 0;
    for (uint32_t width = 1, n_steps = 0; width > 0 && n_steps < 32; n_steps++) {
        double pass_s = world->draft_s + world->draft_node_s * width * world->n_sharing;
        struct work_reply reply = reply_of(world, width, pass_s);
        draft_s += sizing_record_draft(sizing, &reply);
        for (uint32_t i = 0; i < width; i++) branch(world, tree, leaves[i]);
        width = 0;
        for (uint32_t rank = 0; rank < tree->n_best && width < ARRAY_SIZE(leaves); rank++)
            if (tree->nodes[tree->best[rank]].first_child < 0) leaves[width++] = tree->best[rank];
        width = sizing_width(sizing, tree, draft_s, leaves, width);
    }
    return draft_s;
}

/* The rate of 200 cycles from a cold start, with passes up to 10% late. */
static double adapted_rate(const struct world *world) {
    struct work_model model = {.load.dense_gb = 42, .rates = h100, .draft_bytes = GIB};
    if (world->pass_s == missing_experts) /* they are expected to take nine tenths of a pass */
        model.load = (struct pass_load){.dense_gb = 2, .chosen = 1.0 / 16, .experts_gb = 9 * 16};
    snprintf(model.backend, sizeof model.backend, "%s", world->backend);
    struct sizing sizing;
    sizing_init(&sizing, &model);
    sizing.n_sharing = world->n_sharing;
    if (world->pass_s == missing_experts) /* its prompt has shown that large passes are cheap */
        costs_record(&sizing.target, 512, 1, missing_experts(512));
    struct tree tree = {0};
    double n_tokens = 0, time_s = 0;
    for (uint64_t seed = 0, cycle = 0; cycle < 200; cycle++) {
        double draft_s = 0;
        if (sizing_knows_plain(&sizing))
            draft_s = draft(world, &sizing, &tree);
        else
            tree_reset(&tree, 0, 1);
        uint32_t n_nodes = sizing_n_nodes(&sizing, &tree, draft_s);
        double pass_s = world->pass_s(n_nodes * world->n_sharing);
        struct work_reply reply =
            reply_of(world, n_nodes, pass_s * (1 + random_below(&seed, 100) / 1000.0));
        sizing_record_target(&sizing, &reply);
        time_s += draft_s + pass_s / world->n_sharing;
        for (uint32_t i = 0; i < n_nodes; i++) n_tokens += tree.nodes[tree.best[i]].chance;
    }
    tree_fini(&tree);
    return n_tokens / time_s;
}

/* That of one who knows the costs, and drafts no node in vain, with one step for each level. */
static double ideal_rate(const struct world *world, uint32_t max_depth) {
    struct tree tree = {0};
    tree_reset(&tree, 0, 512);
    double n_tokens = 0, best = 0;
    for (uint32_t n_nodes = 1, depth = 0, n_inner = 0; n_nodes <= tree.n_best; n_nodes++) {
        int32_t number = tree.best[n_nodes - 1];
        if (tree.nodes[number].depth < max_depth) branch(world, &tree, number);
        const struct tree_node *node = &tree.nodes[number];
        n_tokens += node->chance;
        n_inner += number > 0 && node->token == 0;
        depth = (uint32_t)max_u64(depth, node->depth);
        double shared_s = depth * world->draft_s + world->pass_s(n_nodes * world->n_sharing);
        best = fmax(best, n_tokens / (shared_s / world->n_sharing + n_inner * world->draft_node_s));
    }
    tree_fini(&tree);
    return best;
}

static void sizes_come_near_the_ideal_on_each_kind_of_machine(void **state) {
    (void)state;
    const struct world worlds[] = {
        {"cuda", streamed, 0.002, 2e-5, 0.7F, 1},
        {"cuda", streamed, 0.025, 2e-4, 0.4F, 1},
        {"cuda", streamed, 0.002, 2e-5, 0.7F, 32},
        {"cuda", with_cpu_share, 0.002, 2e-5, 0.9F, 1},
        {"cuda", with_cpu_share, 0.002, 2e-5, 0.7F, 1},
        {"cuda", with_cpu_share, 0.002, 2e-5, 0.3F, 1},
        {"cuda", with_cpu_share, 0.002, 2e-5, 0.01F, 1},
        {"cuda", with_cpu_share, 0.002, 2e-5, 0.7F, 4},
        {"cpu", on_cpu, 0.008, 0.002, 0.7F, 1},
        {"cpu", on_cpu, 0.001, 0, 0.1F, 1},
        {"cpu", streamed, 0.008, 0.002, 0.7F, 1},
        {"cuda", missing_experts, 0.001, 1e-5, 0.8F, 1},
        {"cuda", missing_experts, 0.001, 1e-5, 0.6F, 1},
        {"cuda", missing_experts, 0.001, 1e-5, 0.8F, 16},
    };
    for (size_t i = 0; i < ARRAY_SIZE(worlds); i++) {
        double adapted = adapted_rate(&worlds[i]), ideal = 0;
        for (uint32_t depth = 1; depth <= 32; depth++)
            ideal = fmax(ideal, ideal_rate(&worlds[i], depth));
        print_message("%.2f of %.2f tok/s\n", adapted, ideal);
        assert_true(adapted >= 0.85 * ideal);
    }
}

/* A mixture like Qwen3-30B-A3B, in which a token's misses take `on_misses` of a plain pass. */
struct mixture {
    double in_ram, stored; /* of its experts */
    double on_misses;
};

static double mixture_pass_s(const struct mixture *mixture, uint32_t n_nodes, double luck) {
    double touched = 16 * (1 - pow(15.0 / 16, n_nodes));
    return 1 - mixture->on_misses + mixture->on_misses * (touched + luck * sqrt(touched));
}

/* The rate of a short answer over that of plain passes. Each cycle has a chain of guesses that cost
 * nothing to make, and each is right with the chance p. A token misses up to half more or less. */
static double mixture_gain(const struct mixture *mixture, float p, bool is_told, uint64_t seed) {
    struct work_model model = {.backend = "cuda", .load.dense_gb = 1, .rates = h100};
    if (is_told) model.load = thirty_b_load(mixture->in_ram, mixture->stored);
    struct sizing sizing;
    sizing_init(&sizing, &model);
    struct tree tree = {0};
    tree_reset(&tree, 0, 512);
    for (int32_t i = 0; i < 32; i++) tree_add(&tree, i, 0, tree.nodes[i].chance * p, 0);
    double n_tokens = 0, time_s = 0;
    while (n_tokens < 128) {
        uint32_t n_nodes = sizing_knows_plain(&sizing) ? sizing_n_nodes(&sizing, &tree, 0) : 1;
        double pass_s = mixture_pass_s(mixture, n_nodes, random_below(&seed, 101) / 100.0 - 0.5);
        struct work_reply reply = reply_of(&alone, n_nodes, pass_s);
        sizing_record_target(&sizing, &reply);
        time_s += mixture_pass_s(mixture, n_nodes, 0);
        for (uint32_t i = 0; i < n_nodes; i++) n_tokens += tree.nodes[i].chance;
    }
    tree_fini(&tree);
    return n_tokens / time_s;
}

static void guesses_do_not_slow_a_mixture_down_and_good_ones_pay(void **state) {
    (void)state;
    enum { N_RUNS = 20 };
    const struct mixture mixtures[] = {{0, 0, 0.25}, {0.6, 0, 0.6}, {0.3, 0.5, 0.98}};
    const float chances[] = {0.1F, 0.3F, 0.5F, 0.7F, 0.85F, 0.95F};
    double worst_untold = 1;
    for (const struct mixture *m = mixtures; m < mixtures + ARRAY_SIZE(mixtures); m++) {
        for (const float *p = chances; p < chances + ARRAY_SIZE(chances); p++) {
            double ideal = 1, told = 0, untold = 0;
            for (uint32_t n = 1; n <= 33; n++)
                ideal = fmax(ideal, (1 - pow(*p, n)) / (1 - *p) / mixture_pass_s(m, n, 0));
            for (uint64_t seed = 0; seed < N_RUNS; seed++) {
                told += mixture_gain(m, *p, true, seed) / N_RUNS;
                untold += mixture_gain(m, *p, false, seed) / N_RUNS;
            }
            print_message("p = %.2f: %.3f of %.3f, and %.3f if taken for dense\n", *p, told, ideal,
                          untold);

            assert_true(told >= 0.999 && told >= 0.8 * ideal);
            worst_untold = fmin(worst_untold, untold);
        }
    }
    assert_true(worst_untold < 0.95);
}

/* The tree that lookup gets verified on a CPU, when only a plain pass has been timed. */
static uint32_t n_first_nodes(struct tokens text) {
    struct sizing sizing;
    sizing_init(&sizing, &(struct work_model){.backend = "cpu", .load.dense_gb = 1, .rates = h100});
    struct work_reply reply = reply_of(&alone, 1, 0.001);
    sizing_record_target(&sizing, &reply);
    struct odds odds = {0};
    struct draft_context context = {.tokens = &text};
    struct drafter *drafter = drafter_new_lookup(&context, &odds);
    drafter_begin(drafter, (struct draft_shape){sizing_max_nodes(&sizing), 32, &sizing});
    drafter->ops->grow(drafter);
    uint32_t n_nodes = sizing_n_nodes(&sizing, &drafter->tree, 0);
    drafter_free(drafter);
    return n_nodes;
}

static void a_repeated_word_is_not_worth_a_guess_but_a_phrase_is(void **state) {
    (void)state;
    int32_t word[] = {1, 2, 3, 4, 5, 6, 3}, phrase[] = {1, 2, 3, 4, 1, 2, 3};
    assert_int_equal(n_first_nodes((struct tokens){.ids = word, .count = 7}), 1);
    assert_int_equal(n_first_nodes((struct tokens){.ids = phrase, .count = 7}), 2);
}

/* The share of an hour's time that a draft is in use, if its cycles are alike. */
static double share_in_use(uint32_t n_tokens, double cycle_s, double loading_s) {
    struct trial trial = {0};
    double time_s = 0, in_use_s = 0;
    while (time_s < 3600) {
        double taken_s = cycle_s + (trial.n_passes == 0 ? loading_s : 0);
        struct trial_cycle cycle = {1, n_tokens, 0.17, cycle_s, taken_s};
        time_s += taken_s;
        in_use_s += taken_s;
        if (trial_record(&trial, &cycle, (uint64_t)(time_s * 1e9)))
            time_s = (double)trial.resume_ns / 1e9;
    }
    return in_use_s / time_s;
}

static void a_useless_draft_is_unloaded_and_tried_again_seldom(void **state) {
    (void)state;
    assert_true(share_in_use(3, 0.42, 5) == 1);
    assert_in_range(1000 * share_in_use(1, 0.42, 0.5), 10, 20);
    assert_in_range(1000 * share_in_use(1, 0.172, 0.5), 10, 40);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_best_nodes_are_the_likeliest_and_follow_their_parents),
        cmocka_unit_test(a_merged_tree_has_each_likely_path_once),
        cmocka_unit_test(odds_follow_what_comes_true),
        cmocka_unit_test(sizes_come_near_the_ideal_on_each_kind_of_machine),
        cmocka_unit_test(guesses_do_not_slow_a_mixture_down_and_good_ones_pay),
        cmocka_unit_test(a_repeated_word_is_not_worth_a_guess_but_a_phrase_is),
        cmocka_unit_test(a_useless_draft_is_unloaded_and_tried_again_seldom),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
