/* The parts of gpuworker/experts that need no device. */
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#include <cmocka.h>

#include "gpuworker/experts/drill.h"
#include "gpuworker/experts/heap.h"
#include "gpuworker/experts/layout.h"
#include "gpuworker/experts/split.h"
#include "shared/util.h"
#include "tests/worker/random.h"

enum { N_LAYERS = 48, N_EXPERTS = 128, N_CHOICES = 8 };

/* The experts of Qwen3-30B-A3B in Q4_K_M. */
static struct model thirty_b(void) {
    static struct expert_row rows[N_LAYERS];
    for (int layer = 0; layer < N_LAYERS; layer++)
        for (int i = 0; i < KERN_EXPERT_MATRICES; i++)
            rows[layer].tensors[i].extent.size_bytes = quant_bytes(
                i == KERN_DOWN && layer % 2 ? QUANT_Q6_K : QUANT_Q4_K, (size_t)2048 * 768);
    return (struct model){
        .n_layers = N_LAYERS, .n_experts = N_EXPERTS, .n_choices = N_CHOICES, .experts = rows};
}

static void the_heap_knows_its_least_through_any_changes(void **state) {
    (void)state;
    struct heap heap = {0};
    struct heap_item items[50];
    bool is_in[ARRAY_SIZE(items)] = {0};
    uint64_t seed = 1;
    for (int round = 0; round < 20000; round++) {
        size_t i = random_below(&seed, ARRAY_SIZE(items));
        double key = round % 7 ? (double)random_below(&seed, 100) : INFINITY, least = INFINITY;
        if (is_in[i] && round % 3 == 0) {
            heap_remove(&heap, &items[i]);
            is_in[i] = false;
        } else {
            (is_in[i] ? heap_update : heap_add)(&heap, &items[i], key);
            is_in[i] = true;
        }
        for (i = 0; i < ARRAY_SIZE(items); i++)
            if (is_in[i]) least = fmin(least, items[i].key);
        assert_true(heap.n_items == 0 || heap.items[0]->key == least);
    }
    heap_fini(&heap);
}

static void slots_and_slabs_waste_under_one_percent(void **state) {
    (void)state;
    struct model model = thirty_b();
    static struct layout layout;
    layout_init(&layout, &model, NULL, 2 * MIB);
    assert_int_equal(layout.n_sizes, 2);
    for (int tier = 0; tier < LAYOUT_N_MEMORIES; tier++)
        assert_in_range(layout_total_bytes(&layout, tier, UINT32_MAX), layout.weight_bytes,
                        layout.weight_bytes + layout.weight_bytes / 100);
}

static void the_split_ends_as_early_as_any(void **state) {
    (void)state;
    static const uint32_t once[] = {1, 1, 1, 1, 1, 1}, uneven[] = {13, 1, 1};
    struct split even = split_start(-1, 50, 50), slow = split_start(-1, 50, 5);
    assert_int_equal(split_misses(&even, once, 6, 0.003, 0), 3);
    assert_int_equal(split_misses(&even, once, 6, 0.003, 2 * 0.003 / 50), 2);
    assert_int_equal(split_misses(&even, once, 6, 0.003, 1), 0);
    assert_int_equal(split_misses(&even, uneven, 3, 0.003, 1), 0);
    assert_int_equal(split_misses(&even, uneven, 3, 0.003, 3 * 0.003 / 50), 1);
    assert_int_equal(split_misses(&slow, once, 6, 0.003, 0), 6);
}

static void the_split_follows_the_cpu_down_and_up_again(void **state) {
    (void)state;
    static const uint32_t once[] = {1, 1, 1, 1};
    struct split split = split_start(-1, 50, 50);
    split_note_job(&split, 0.003, 0, 1);
    assert_int_equal(split_misses(&split, once, 4, 0.003, 0), 2);
    for (int i = 0; i < 200; i++) split_note_job(&split, 0.003, 0, 0.003);
    int n_layers = 0;
    while (n_layers < 10000 && split_misses(&split, once, 4, 0.003, 0) == 4) n_layers++;
    assert_in_range(n_layers, 100, 1000);
}

enum { N_TOKENS = 4000 };

/* Marks the experts that get more than an even share, and returns their part of all choices. */
static double find_hot(enum work_routing routing, bool is_shifted, bool is_hot[N_EXPERTS]) {
    static struct kern_choice choices[N_TOKENS][N_CHOICES];
    struct model model = thirty_b();
    struct drill *drill = drill_new(&model, routing);
    drill_choose(drill, 5, is_shifted, N_TOKENS, choices[0]);
    free(drill);

    uint32_t counts[N_EXPERTS] = {0}, n_hot_choices = 0;
    for (int token = 0; token < N_TOKENS; token++)
        for (int i = 0; i < N_CHOICES; i++) {
            counts[choices[token][i].expert]++;
            for (int j = 0; j < i; j++)
                assert_int_not_equal(choices[token][i].expert, choices[token][j].expert);
        }
    for (int i = 0; i < N_EXPERTS; i++) {
        is_hot[i] = counts[i] > 1.3 * N_TOKENS * N_CHOICES / N_EXPERTS;
        n_hot_choices += is_hot[i] * counts[i];
    }
    return (double)n_hot_choices / (N_TOKENS * N_CHOICES);
}

static void drills_are_as_uneven_as_they_say(void **state) {
    (void)state;
    bool before[N_EXPERTS], after[N_EXPERTS];
    assert_true(find_hot(WORK_ROUTING_UNIFORM, false, before) == 0);
    assert_true(fabs(find_hot(WORK_ROUTING_SKEWED, false, before) - 0.9) < 0.01);
    assert_true(fabs(find_hot(WORK_ROUTING_SKEWED, true, after) - 0.9) < 0.01);
    int n_hot = 0;
    for (int i = 0; i < N_EXPERTS; i++) {
        assert_false(before[i] && after[i]);
        n_hot += before[i];
    }
    assert_int_equal(n_hot, N_EXPERTS / 5);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_heap_knows_its_least_through_any_changes),
        cmocka_unit_test(slots_and_slabs_waste_under_one_percent),
        cmocka_unit_test(the_split_ends_as_early_as_any),
        cmocka_unit_test(the_split_follows_the_cpu_down_and_up_again),
        cmocka_unit_test(drills_are_as_uneven_as_they_say),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
