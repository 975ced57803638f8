/* The parts of gpuworker/experts that need no file. */
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#include <cmocka.h>

#include "gpuworker/pass/split.h"
#include "gpuworker/pass/synthetic_routing.h"
#include "gpuworker/plan/expert_layout.h"
#include "gpuworker/weights/cache_resize.h"
#include "gpuworker/weights/heap.h"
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
    return (struct model){.n_layers = N_LAYERS,
                          .n_expert_rows = N_LAYERS,
                          .n_experts = N_EXPERTS,
                          .n_choices = N_CHOICES,
                          .experts = rows};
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
    static struct expert_layout layout;
    layout_init(&layout, &model, NULL, 2 * MIB);
    assert_int_equal(layout.n_sizes, 2);
    for (int tier = 0; tier < WORK_N_MEMORIES; tier++)
        assert_in_range(layout_total_bytes(&layout, tier, UINT32_MAX), layout.weight_bytes,
                        layout.weight_bytes + layout.weight_bytes / 100);
}

static struct rates rates_of(double link_gb_s, double cpu_gb_s) {
    return (struct rates){.cpu = {{.gb_s = cpu_gb_s}}, .misses = {cpu_gb_s, link_gb_s, 0}};
}

static void the_split_ends_as_early_as_any(void **state) {
    (void)state;
    static const uint32_t once[] = {1, 1, 1, 1, 1, 1}, uneven[] = {13, 1, 1};
    struct rates even_rates = rates_of(50, 50), slow_rates = rates_of(50, 5);
    struct split even = {&even_rates, .fraction = -1}, slow = {&slow_rates, .fraction = -1};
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
    struct rates rates = rates_of(50, 50);
    struct split split = {&rates, .fraction = -1};
    split_note_job(&split, 0.003, 0, 1);
    assert_int_equal(split_misses(&split, once, 4, 0.003, 0), 2);
    for (int i = 0; i < 200; i++) split_note_job(&split, 0.003, 0, 0.003);
    int n_layers = 0;
    while (n_layers < 10000 && split_misses(&split, once, 4, 0.003, 0) == 4) n_layers++;
    assert_in_range(n_layers, 100, 1000);
}

/* One job in eight waits for a core, which the means alone would put up with. */
static void stalls_cost_a_tenth_of_the_links_time(void **state) {
    (void)state;
    static const uint32_t once[] = {1, 1, 1, 1};
    enum { N_LAYERS_RUN = 20000 };
    const double expert_gb = 0.003, slice_s = 0.003, link_s = N_LAYERS_RUN * 4 * expert_gb / 50;
    struct rates rates = rates_of(50, 50);
    struct split split = {&rates, .fraction = -1};
    int n_jobs = 0;
    double lost_s = 0;
    for (int i = 0; i < N_LAYERS_RUN; i++) {
        double work_gb = (4 - split_misses(&split, once, 4, expert_gb, 0)) * expert_gb;
        if (work_gb == 0) continue;
        double stall_s = ++n_jobs % 8 ? 0 : slice_s;
        split_note_job(&split, work_gb, 0, work_gb / 50 + stall_s);
        lost_s += stall_s;
    }
    assert_in_range(100 * lost_s / link_s, 5, 12);
}

static void the_split_tries_a_cpu_that_was_busy_when_it_was_probed(void **state) {
    (void)state;
    static const uint32_t once[] = {1, 1, 1, 1};
    struct rates rates = rates_of(50, 1);
    struct split split = {&rates, .fraction = -1};
    int n_layers = 0;
    while (n_layers < 10000 && split_misses(&split, once, 4, 0.003, 0) == 4) n_layers++;
    assert_in_range(n_layers, 100, 1000);
}

static void the_split_forgets_that_a_fast_cpu_was_slow_to_start(void **state) {
    (void)state;
    static const uint32_t once[] = {1, 1, 1, 1};
    struct rates rates = rates_of(50, 40);
    struct split split = {&rates, .fraction = -1};
    for (int i = 0; i < 200; i++) split_note_job(&split, 0.05, 0.001, 0.001);
    int n_layers = 0;
    while (n_layers < 10000 && split_misses(&split, once, 4, 0.003, 0) == 4) n_layers++;
    assert_in_range(n_layers, 100, 3000);
}

/* Caches that are given sizes, but never any memory. */
struct rig {
    struct model model;
    struct transfers transfers;
    struct residency table[N_LAYERS * N_EXPERTS];
    struct expert_cache *x;
};

static int rig_open(void **state) {
    struct rig *rig = *state = xcalloc(1, sizeof *rig);
    struct err err;
    struct backend *cpu = backend_cpu_open(1, &err);
    if (!cpu || transfers_init(&rig->transfers, cpu, NULL, &err) < 0) return -1;
    rig->model = thirty_b();
    rig->x = experts_new(&rig->model, rig->table, NULL, &rig->transfers);
    return 0;
}

static int rig_close(void **state) {
    struct rig *rig = *state;
    experts_free(rig->x);
    transfers_fini(&rig->transfers);
    rig->transfers.backend->ops->close(rig->transfers.backend);
    free(rig);
    return 0;
}

static void give_budgets(struct expert_cache *x, uint64_t vram_bytes, uint64_t ram_bytes) {
    struct err err;
    assert_int_equal(cache_resize_shrink(x, (uint64_t[]){vram_bytes, ram_bytes}, NULL, &err), 0);
    for (int tier = 0; tier < WORK_N_MEMORIES; tier++) {
        uint64_t total_bytes = 0;
        for (uint32_t size = 0; size < x->layout.n_sizes; size++)
            total_bytes +=
                layout_bytes(&x->layout, tier, size, x->pools[tier][size].n_wanted_slots);
        assert_true(total_bytes <= x->budget_bytes[tier]);
    }
}

static void tiers_that_can_hold_all_between_them_do_as_heats_and_vram_change(void **state) {
    struct expert_cache *x = ((struct rig *)*state)->x;
    uint64_t seed = 1, half_bytes = layout_total_bytes(&x->layout, WORK_TIER_RAM, UINT32_MAX) / 2;
    for (uint64_t round = 0; round < 40; round++) {
        uint64_t bias = random_below(&seed, 200);
        for (struct expert *expert = x->all; expert < x->all + x->n_all; expert++)
            expert->heat = (double)(random_below(&seed, 1000) + expert->layer % 2 * bias);
        give_budgets(x, half_bytes + round % 2 * 80 * MIB, half_bytes + 20 * MIB);
        for (uint32_t size = 0; size < x->layout.n_sizes; size++)
            assert_true(x->pools[WORK_TIER_VRAM][size].n_wanted_slots +
                            x->pools[WORK_TIER_RAM][size].n_wanted_slots >=
                        x->layout.sizes[size].n_experts);
    }
}

static void the_coldest_size_has_room_for_a_tokens_choices(void **state) {
    struct expert_cache *x = ((struct rig *)*state)->x;
    for (struct expert *expert = x->all; expert < x->all + x->n_all; expert++)
        expert->heat = 1 + expert->layer % 2;
    give_budgets(x, GIB, GIB);
    for (int tier = 0; tier < WORK_N_MEMORIES; tier++)
        assert_int_equal(experts_pool(x, tier, 0)->n_wanted_slots, N_CHOICES);
}

/* In which the tokens choose all experts of the first layers alike. */
static void run_pass(struct expert_cache *x, uint32_t n_layers) {
    uint32_t n_uses[N_EXPERTS];
    for (int i = 0; i < N_EXPERTS; i++) n_uses[i] = 2048 * N_CHOICES / N_EXPERTS;
    experts_begin_pass(x, 2048);
    for (uint32_t layer = 0; layer < n_layers; layer++) experts_count_uses(x, layer, n_uses);
    experts_end_pass(x, n_layers == N_LAYERS || x->is_whole);
}

static void assert_even_rates(const struct expert_cache *x) {
    for (uint32_t i = 0; i < x->n_all; i++)
        assert_true(fabs(experts_use_rate(x, &x->all[i]) * N_EXPERTS / N_CHOICES - 1) < 1e-3);
}

static void heats_stay_true_for_long(void **state) {
    struct expert_cache *x = ((struct rig *)*state)->x;
    for (int i = 0; i < 100; i++) run_pass(x, N_LAYERS); /* beyond a double's exponent */
    assert_even_rates(x);
}

static void a_cancelled_prompt_does_not_favour_the_first_layers(void **state) {
    struct expert_cache *x = ((struct rig *)*state)->x;
    run_pass(x, 3);
    assert_even_rates(x);
    run_pass(x, N_LAYERS);
    assert_even_rates(x);
}

static void heats_do_not_fade_while_no_uses_are_counted(void **state) {
    struct expert_cache *x = ((struct rig *)*state)->x;
    run_pass(x, N_LAYERS);
    x->is_whole = true;
    run_pass(x, 0);
    assert_even_rates(x);
}

enum { N_TOKENS = 4000 };

/* Marks the experts that get more than an even share, and returns their part of all choices. */
static double find_hot(enum work_routing routing, bool is_shifted, bool is_hot[N_EXPERTS]) {
    static struct kern_choice choices[N_TOKENS][N_CHOICES];
    struct model model = thirty_b();
    struct synthetic_routing *synthetic = synthetic_routing_new(&model, routing);
    synthetic_routing_choose(synthetic, 5, is_shifted, N_TOKENS, choices[0]);
    free(synthetic);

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

static void synthetic_routing_is_as_uneven_as_it_says(void **state) {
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

#define RIGGED(test) cmocka_unit_test_setup_teardown(test, rig_open, rig_close)

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_heap_knows_its_least_through_any_changes),
        cmocka_unit_test(slots_and_slabs_waste_under_one_percent),
        cmocka_unit_test(the_split_ends_as_early_as_any),
        cmocka_unit_test(the_split_follows_the_cpu_down_and_up_again),
        cmocka_unit_test(stalls_cost_a_tenth_of_the_links_time),
        cmocka_unit_test(the_split_tries_a_cpu_that_was_busy_when_it_was_probed),
        cmocka_unit_test(the_split_forgets_that_a_fast_cpu_was_slow_to_start),
        RIGGED(tiers_that_can_hold_all_between_them_do_as_heats_and_vram_change),
        RIGGED(the_coldest_size_has_room_for_a_tokens_choices),
        RIGGED(heats_stay_true_for_long),
        RIGGED(a_cancelled_prompt_does_not_favour_the_first_layers),
        RIGGED(heats_do_not_fade_while_no_uses_are_counted),
        cmocka_unit_test(synthetic_routing_is_as_uneven_as_it_says),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
