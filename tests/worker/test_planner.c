#include "gpuworker/plan/planner.h"

#include <errno.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "shared/util.h"
#include "tests/worker/random.h"

enum { N_LAYERS = 80, N_UNITS = 4 * N_LAYERS + 1, TABLE = N_UNITS };

static struct plan_unit units[N_UNITS + 2]; /* with the table, and room for a draft */

/* The sizes of Llama 70B in Q4_K. */
static struct plan_input seventy_b(uint64_t vram_bytes, uint64_t ram_bytes) {
    static const uint64_t layer_mib[] = {46, 36, 252, 126};
    for (uint32_t i = 0; i < N_UNITS; i++) {
        bool is_output = i == N_UNITS - 1;
        uint64_t size = (is_output ? 822 : layer_mib[i % 4]) * MIB;
        units[i] = (struct plan_unit){size,
                                      size,
                                      size + 4096,
                                      i / 4,
                                      is_output ? PLAN_RESIDENT : PLAN_MOVABLE,
                                      .partner = (i % 4 == 2) - (i % 4 == 3)};
    }
    units[TABLE] = (struct plan_unit){564 * MIB, .ram_bytes = 564 * MIB, .kind = PLAN_TABLE};
    return (struct plan_input){.n_units = N_UNITS + 1,
                               .units = units,
                               .fixed_vram_bytes = 2 * GIB,
                               .vram_budget_bytes = vram_bytes,
                               .ram_budget_bytes = ram_bytes};
}

static const struct rates rates = {.device_gb_s = 900,
                                   .experts_gb_s = 900,
                                   .link_gb_s = 25,
                                   .storage_gb_s = 2,
                                   .misses.link_gb_s = 25};

static double pass_s(const struct plan *plan) {
    return cost_pass_s(&plan->load, &rates, 1);
}

static struct plan *must_plan(const struct plan_input *in) {
    struct err err;
    struct plan *plan = plan_new(in, &err);
    if (!plan) fail_msg("%s", err.text);
    return plan;
}

static void check_budgets(const struct plan_input *in, const struct plan *plan) {
    uint64_t taken[WORK_N_TIERS] = {plan->staging_bytes, 0, 0}, smallest_unplaced = UINT64_MAX;
    for (uint32_t i = 0; i < N_UNITS; i++) {
        enum work_tier tier = plan->places[i].tier;
        taken[tier] += tier == WORK_TIER_RAM ? units[i].ram_bytes : units[i].vram_bytes;
        if (tier == WORK_TIER_VRAM) continue;
        assert_true(plan->staging_bytes >= 2 * units[i].vram_bytes);
        smallest_unplaced = min_u64(smallest_unplaced, units[i].vram_bytes);
    }
    assert_int_equal(plan->places[N_UNITS - 1].tier, WORK_TIER_VRAM);
    assert_int_equal(plan->device_bytes, taken[WORK_TIER_VRAM]);

    uint64_t ram_bytes = 0;
    for (uint32_t i = 0; i < in->n_units; i++)
        ram_bytes += plan->places[i].is_in_ram * units[i].ram_bytes;
    if (taken[WORK_TIER_STORAGE] || in->is_one_memory) ram_bytes += plan->ring_bytes;
    if (in->is_one_memory) {
        assert_int_equal(taken[WORK_TIER_RAM], 0);
        ram_bytes += taken[WORK_TIER_VRAM];
    } else {
        assert_int_equal(plan->vram_total_bytes, in->fixed_vram_bytes + taken[WORK_TIER_VRAM]);
        assert_true(plan->vram_total_bytes <= in->vram_budget_bytes);
        assert_true(in->vram_budget_bytes - plan->vram_total_bytes < smallest_unplaced);
    }
    assert_int_equal(plan->ram_total_bytes, ram_bytes);
    if (in->ram_budget_bytes)
        assert_true(ram_bytes <= in->ram_budget_bytes);
    else
        assert_int_equal(taken[WORK_TIER_RAM], 0);
}

static void keeps_to_any_budgets_and_wastes_no_vram(void **state) {
    (void)state;
    uint64_t seed = 1;
    for (int round = 0; round < 2000; round++) {
        uint64_t vram_bytes = (3500 + random_below(&seed, 45000)) * MIB;
        uint64_t ram_bytes = round % 10 ? (1400 + random_below(&seed, 45000)) * MIB : 0;
        struct plan_input in = seventy_b(vram_bytes, ram_bytes);
        in.is_one_memory = round % 3 == 0;
        in.growth_bytes = round % 2 * random_below(&seed, 30000) * MIB;
        in.cpu_share = round % 3 == 1 ? -1 : 0;
        struct plan *plan = must_plan(&in);
        check_budgets(&in, plan);
        free(plan);
    }
}

static void names_the_least_budget_that_works(void **state) {
    (void)state;
    for (int is_one_memory = 0; is_one_memory < 2; is_one_memory++) {
        struct plan_input in = seventy_b(GIB, GIB);
        in.is_one_memory = is_one_memory;
        uint64_t *budget = is_one_memory ? &in.ram_budget_bytes : &in.vram_budget_bytes;
        struct err err;
        assert_null(plan_new(&in, &err));
        assert_int_equal(err.code, ENOMEM);
        assert_non_null(strstr(err.text, is_one_memory ? "--ram" : "--vram"));

        assert_int_equal(parse_size(strrchr(err.text, ' ') + 1, budget, &err), 0);
        free(must_plan(&in));
        *budget -= MIB;
        assert_null(plan_new(&in, &err));
    }
}

static uint32_t longest_run_without(const struct plan *plan, enum work_tier tier) {
    uint32_t longest = 0, run = 0;
    for (uint32_t i = 0; i < 2 * N_UNITS; i++) { /* twice, since passes follow one another */
        run = plan->places[i % N_UNITS].tier == tier ? 0 : run + 1;
        longest = (uint32_t)max_u64(longest, run);
    }
    return longest / 4;
}

static void spreads_each_tier_through_the_layers(void **state) {
    (void)state;
    struct plan_input in = seventy_b(24 * GIB, 10 * GIB);
    struct plan *plan = must_plan(&in);
    for (enum work_tier tier = WORK_TIER_VRAM; tier < WORK_N_TIERS; tier++) {
        double even_gap = (double)(460 * MIB * N_LAYERS) / (double)plan->weight_bytes[tier];
        assert_true(longest_run_without(plan, tier) <= 2 * even_gap);
    }
    free(plan);
}

static void moves_little_for_a_small_change_of_budget(void **state) {
    (void)state;
    struct plan_input in = seventy_b(24 * GIB, 64 * GIB);
    struct plan *before = must_plan(&in);
    in.vram_budget_bytes -= GIB;
    struct plan *after = must_plan(&in);
    uint64_t moved_bytes = 0;
    for (uint32_t i = 0; i < N_UNITS; i++)
        if (before->places[i].tier != after->places[i].tier) moved_bytes += units[i].weight_bytes;
    assert_in_range(moved_bytes, GIB - 36 * MIB, GIB + 2 * 252 * MIB);
    free(before);
    free(after);
}

static void gives_vram_to_the_units_of_most_worth(void **state) {
    (void)state;
    struct plan_input in = seventy_b(8 * GIB, 0);
    for (uint32_t i = 40; i < 72; i++) units[i].worth = 1;
    struct plan *plan = must_plan(&in);
    for (uint32_t i = 40; i < 72; i++) assert_int_equal(plan->places[i].tier, WORK_TIER_VRAM);
    free(plan);
}

static void gives_unused_units_no_memory(void **state) {
    (void)state;
    struct plan_input in = seventy_b(24 * GIB, 64 * GIB);
    struct plan *whole = must_plan(&in);
    for (uint32_t i = 4 * 30; i < 4 * 50; i++) units[i].kind = PLAN_UNUSED;
    struct plan *plan = must_plan(&in);
    for (uint32_t i = 4 * 30; i < 4 * 50; i++)
        assert_true(plan->places[i].tier == WORK_TIER_STORAGE && !plan->places[i].is_in_ram);
    assert_int_equal(plan->weight_bytes[WORK_TIER_STORAGE], 0);
    uint64_t saved_bytes = whole->weight_bytes[WORK_TIER_RAM] - plan->weight_bytes[WORK_TIER_RAM];
    assert_in_range(saved_bytes, 20 * 460 * MIB - 36 * MIB, 20 * 460 * MIB + 36 * MIB);
    free(whole);
    free(plan);
}

static void counts_a_draft_and_leaves_a_ring_for_its_return(void **state) {
    (void)state;
    struct plan_input in = seventy_b(23 * GIB, 64 * GIB);
    struct plan *smaller = must_plan(&in);
    units[in.n_units++] =
        (struct plan_unit){GIB, GIB, GIB, .kind = PLAN_RESIDENT, .is_draft = true};
    in.vram_budget_bytes += GIB;
    struct plan *plan = must_plan(&in);
    assert_true(plan_has_same_vram(smaller, plan));
    assert_memory_equal(plan->weight_bytes, smaller->weight_bytes, sizeof plan->weight_bytes);
    assert_int_equal(plan->vram_total_bytes, smaller->vram_total_bytes + GIB);
    assert_int_equal(plan->ram_total_bytes, smaller->ram_total_bytes + plan->ring_bytes);
    free(smaller);
    free(plan);
}

static void keeps_copies_of_just_what_growth_would_displace(void **state) {
    (void)state;
    struct plan_input in = seventy_b(22 * GIB, 64 * GIB);
    struct plan *grown = must_plan(&in);
    in.vram_budget_bytes += in.growth_bytes = 2 * GIB;
    struct plan *plan = must_plan(&in);
    for (uint32_t i = 0; i < N_UNITS; i++)
        assert_int_equal(plan->places[i].is_in_ram, plan->places[i].tier == WORK_TIER_RAM ||
                                                        grown->places[i].tier == WORK_TIER_RAM);

    /* What VRAM lacks comes first. */
    in.ram_budget_bytes = plan->weight_bytes[WORK_TIER_RAM] + GIB;
    struct plan *tight = must_plan(&in);
    assert_memory_equal(tight->weight_bytes, plan->weight_bytes, sizeof plan->weight_bytes);
    assert_true(tight->ram_total_bytes <= in.ram_budget_bytes);
    free(grown);
    free(plan);
    free(tight);
}

static void expects_the_pace_of_the_slowest_path(void **state) {
    (void)state;
    static const struct {
        uint64_t vram_gib, ram_gib;
        enum work_tier tier;
        double gb_s;
    } cases[] = {
        {48, 64, WORK_TIER_VRAM, 900}, {24, 64, WORK_TIER_RAM, 25}, {24, 8, WORK_TIER_STORAGE, 2}};
    for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
        struct plan_input in = seventy_b(cases[i].vram_gib * GIB, cases[i].ram_gib * GIB);
        struct plan *plan = must_plan(&in);
        assert_float_equal(pass_s(plan), plan->weight_bytes[cases[i].tier] / 1e9 / cases[i].gb_s,
                           1e-6);
        assert_int_equal(plan->places[TABLE].tier == WORK_TIER_RAM,
                         cases[i].tier != WORK_TIER_STORAGE);
        free(plan);
    }
}

#define EXPERT_BYTES (16 * GIB)
#define LEAST_CACHE_BYTES (6 * MIB)
#define DENSE_BYTES (N_UNITS * (2 * MIB))

static struct plan_input mixture(uint64_t vram_bytes, uint64_t ram_bytes) {
    struct plan_input in = seventy_b(vram_bytes, ram_bytes);
    for (uint32_t i = 0; i < N_UNITS; i++)
        units[i] = (struct plan_unit){2 * MIB, 2 * MIB, 2 * MIB, i / 4, .kind = PLAN_RESIDENT};
    in.mixture = (struct plan_mixture){EXPERT_BYTES, 128, 1.0 / 16,
                                       .vram = {LEAST_CACHE_BYTES, EXPERT_BYTES},
                                       .ram = {LEAST_CACHE_BYTES, EXPERT_BYTES}};
    return in;
}

static void check_caches(const struct plan_input *in, const struct plan *plan) {
    struct plan_experts experts = plan->experts;
    const uint64_t *cache_bytes = experts.cache_bytes, *bytes = experts.weight_bytes;
    uint64_t ram_bytes = cache_bytes[WORK_TIER_RAM];
    for (uint32_t i = 0; i < in->n_units; i++)
        ram_bytes += plan->places[i].is_in_ram * units[i].ram_bytes;
    assert_in_range(cache_bytes[WORK_TIER_RAM], LEAST_CACHE_BYTES, EXPERT_BYTES);
    assert_int_equal(plan->device_bytes, DENSE_BYTES + cache_bytes[WORK_TIER_VRAM]);
    if (in->is_one_memory) {
        assert_int_equal(cache_bytes[WORK_TIER_VRAM], 0);
        ram_bytes += DENSE_BYTES + plan->ring_bytes;
    } else {
        assert_int_equal(
            cache_bytes[WORK_TIER_VRAM],
            min_u64(EXPERT_BYTES, in->vram_budget_bytes - in->fixed_vram_bytes - DENSE_BYTES));
        assert_int_equal(plan->vram_total_bytes, in->fixed_vram_bytes + plan->device_bytes);
    }
    assert_int_equal(plan->ram_total_bytes, ram_bytes);
    if (in->ram_budget_bytes)
        assert_true(ram_bytes <= in->ram_budget_bytes);
    else
        assert_int_equal(cache_bytes[WORK_TIER_RAM], 256 * MIB);

    enum work_tier near = in->is_one_memory ? WORK_TIER_RAM : WORK_TIER_VRAM;
    uint64_t lacking_bytes =
        sub_or_zero(EXPERT_BYTES, cache_bytes[WORK_TIER_VRAM] + cache_bytes[WORK_TIER_RAM]);
    assert_int_equal(plan_is_streamed(plan), cache_bytes[near] < EXPERT_BYTES);
    assert_int_equal(bytes[WORK_TIER_VRAM], cache_bytes[WORK_TIER_VRAM]);
    assert_int_equal(bytes[WORK_TIER_RAM], EXPERT_BYTES - bytes[WORK_TIER_VRAM] - lacking_bytes);
    assert_int_equal(bytes[WORK_TIER_STORAGE], lacking_bytes);
    assert_true(pass_s(plan) > lacking_bytes / 16e9 / rates.storage_gb_s && pass_s(plan) < 1);
}

static void gives_experts_what_any_budgets_leave(void **state) {
    (void)state;
    uint64_t seed = 1;
    for (int round = 0; round < 1000; round++) {
        uint64_t vram_bytes = (2700 + random_below(&seed, 20000)) * MIB;
        uint64_t ram_bytes = round % 10 ? (650 + random_below(&seed, 20000)) * MIB : 0;
        struct plan_input in = mixture(vram_bytes, ram_bytes);
        in.is_one_memory = round % 3 == 0;
        in.growth_bytes = round % 2 * random_below(&seed, 30000) * MIB;
        struct plan *plan = must_plan(&in);
        check_caches(&in, plan);
        free(plan);
    }
}

static void names_the_least_budgets_for_a_mixture(void **state) {
    (void)state;
    for (int round = 0; round < 3; round++) {
        struct plan_input in = mixture(8 * GIB, 8 * GIB);
        in.is_one_memory = round == 2;
        uint64_t *budget = round ? &in.ram_budget_bytes : &in.vram_budget_bytes;
        struct err err;
        *budget = 1;
        assert_null(plan_new(&in, &err));
        assert_int_equal(parse_size(strrchr(err.text, ' ') + 1, budget, &err), 0);
        struct plan *plan = must_plan(&in);
        check_caches(&in, plan);
        free(plan);
        *budget -= MIB;
        assert_null(plan_new(&in, &err));
    }
}

static void keeps_experts_in_ram_too_only_if_some_may_leave_vram(void **state) {
    (void)state;
    struct plan_input in = mixture(3 * GIB + DENSE_BYTES + EXPERT_BYTES, 64 * GIB);
    for (uint64_t excess_bytes = 0; excess_bytes < 2; excess_bytes++) {
        in.growth_bytes = GIB + excess_bytes;
        struct plan *plan = must_plan(&in);
        assert_false(plan_is_streamed(plan));
        assert_int_equal(plan->experts.cache_bytes[WORK_TIER_RAM],
                         excess_bytes ? EXPERT_BYTES : 256 * MIB);
        free(plan);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(keeps_to_any_budgets_and_wastes_no_vram),
        cmocka_unit_test(names_the_least_budget_that_works),
        cmocka_unit_test(spreads_each_tier_through_the_layers),
        cmocka_unit_test(moves_little_for_a_small_change_of_budget),
        cmocka_unit_test(gives_vram_to_the_units_of_most_worth),
        cmocka_unit_test(gives_unused_units_no_memory),
        cmocka_unit_test(counts_a_draft_and_leaves_a_ring_for_its_return),
        cmocka_unit_test(keeps_copies_of_just_what_growth_would_displace),
        cmocka_unit_test(expects_the_pace_of_the_slowest_path),
        cmocka_unit_test(gives_experts_what_any_budgets_leave),
        cmocka_unit_test(names_the_least_budgets_for_a_mixture),
        cmocka_unit_test(keeps_experts_in_ram_too_only_if_some_may_leave_vram),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
