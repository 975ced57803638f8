#include "shared/ipc/cost.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "tests/worker/random.h"
#include "tests/worker/rates.h"

/* Llama 70B in Q4_K_M, with 24 GiB of VRAM. */
static const struct pass_load seventy_b = {
    .dense_gb = 42, .streamed_gb = 19, .shareable_gb = 15.5, .cpu_share = -1, .n_layers = 80};

/* The CPU is as fast for any number of tokens. */
static struct rates rates_of(double device_gb_s, double link_gb_s, struct cpu_rates cpu) {
    return (struct rates){.device_gb_s = device_gb_s,
                          .link_gb_s = link_gb_s,
                          .storage_gb_s = 2,
                          .cpu = {cpu, cpu, cpu}};
}

static void link_and_cpu_add_up_where_the_device_takes_no_time(void **state) {
    (void)state;
    struct rates rates = rates_of(1e12, 55, (struct cpu_rates){69, 45});
    assert_float_equal(cost_cpu_gb(&seventy_b, &rates, 1), 19.0 * 69 / (69 + 45), 1e-4);
    assert_float_equal(cost_pass_s(&seventy_b, &rates, 1), 19.0 / (69 + 45), 1e-6);
}

static void the_cpu_stays_out_where_it_would_not_help(void **state) {
    (void)state;
    struct rates rates = rates_of(900, 25, (struct cpu_rates){40, 20});
    struct pass_load from_storage = {42, 19, 10, .stored_gb = 6, .cpu_share = -1};
    struct pass_load nearly_resident = {42, 1, .shareable_gb = 0.8, .cpu_share = -1};
    assert_true(cost_cpu_gb(&from_storage, &rates, 1) == 0);
    assert_true(cost_cpu_gb(&nearly_resident, &rates, 1) == 0);
    rates.cpu[0].gb_s = 5; /* all that it reads is taken from the link */
    assert_true(cost_cpu_gb(&seventy_b, &rates, 1) == 0);
}

static void a_slow_job_gains_only_what_the_ring_holds(void **state) {
    (void)state;
    struct rates rates = rates_of(1e12, 50, (struct cpu_rates){15, 45});
    struct pass_load load = seventy_b;
    load.job_gb = 0.25;
    load.staging_gb = 0.5; /* a job of 17 ms then spares the link 12 */
    assert_true(cost_cpu_gb(&load, &rates, 1) == 0);
    load.staging_gb = 1;
    assert_float_equal(cost_cpu_gb(&load, &rates, 1), 19.0 * 15 / (15 + 45), 1e-4);
}

static void no_other_share_is_better(void **state) {
    (void)state;
    uint64_t seed = 1;
    for (int round = 0; round < 1000; round++) {
        double device_gb_s = 300 + random_below(&seed, 3000);
        double link_gb_s = 3 + random_below(&seed, 55);
        struct cpu_rates cpu = {.gb_s = 1 + random_below(&seed, 200)};
        cpu.link_gb_s = link_gb_s * (30 + random_below(&seed, 71)) / 100;
        struct rates rates = rates_of(device_gb_s, link_gb_s, cpu);
        rates.storage_gb_s = 1 + random_below(&seed, 7);
        struct pass_load load = seventy_b;
        load.stored_gb = round % 4 ? 0 : random_below(&seed, 30) / 10.0;

        double cpu_gb = cost_cpu_gb(&load, &rates, 1), pass_s = cost_pass_s(&load, &rates, 1);
        assert_true(cpu_gb >= 0 && cpu_gb <= load.shareable_gb);
        for (int percent = 0; percent <= 100; percent++) {
            load.cpu_share = percent / 100.0;
            assert_true(pass_s <= cost_pass_s(&load, &rates, 1) * (cpu_gb > 0 ? 1 + 1e-9 : 1.05));
        }
    }
}

static void the_cpu_takes_less_of_more_tokens_and_none_of_many(void **state) {
    (void)state;
    struct rates rates = h100;
    rates.device_gb_s = 1e12;
    double halfway_gb_s = 2 / (1.0 / 40 + 1.0 / 12);
    assert_float_equal(cost_pass_s(&seventy_b, &rates, 8), 19.0 / (40 + 45), 1e-6);
    assert_float_equal(cost_pass_s(&seventy_b, &rates, 20), 19.0 / (halfway_gb_s + 48), 1e-6);
    assert_float_equal(cost_pass_s(&seventy_b, &rates, 33), 19.0 / 55, 1e-6);
}

static double slowdown(struct pass_load load, struct rates rates, uint32_t n_tokens) {
    return cost_pass_s(&load, &rates, n_tokens) / cost_pass_s(&load, &h100, n_tokens);
}

static void a_pass_follows_the_rate_that_limits_it_and_no_other(void **state) {
    (void)state;
    struct rates card = h100, link = h100, drive = h100;
    card.device_gb_s /= 2, card.experts_gb_s /= 2, card.launch_s *= 2;
    link.link_gb_s /= 2, link.misses.link_gb_s /= 2;
    drive.storage_gb_s /= 2;
    const struct {
        struct pass_load load;
        double by_card, by_link, by_drive, tolerance;
    } cases[] = {
        {{.dense_gb = 42, .n_layers = 80}, 2, 1, 1, 1e-6},
        {{42, .streamed_gb = 19, .n_layers = 80}, 1, 2, 1, 1e-6},
        {{42, 19, .stored_gb = 10, .n_layers = 80}, 1, 1, 2, 1e-6},
        {thirty_b_load(0, 0), 2, 1, 1, 1e-6},
        /* A mixture's dense part and its waits come on top of its misses. */
        {thirty_b_load(1, 0), 1, 2, 1, 0.15},
        {thirty_b_load(0, 1), 1, 1, 2, 0.1},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        for (uint32_t n_tokens = 1; n_tokens <= 64; n_tokens *= 8) {
            double tolerance = cases[i].tolerance;
            assert_float_equal(slowdown(cases[i].load, card, n_tokens), cases[i].by_card,
                               tolerance);
            assert_float_equal(slowdown(cases[i].load, link, n_tokens), cases[i].by_link,
                               tolerance);
            assert_float_equal(slowdown(cases[i].load, drive, n_tokens), cases[i].by_drive,
                               tolerance);
        }
    }
}

static void only_a_large_pass_that_can_miss_waits_for_the_host(void **state) {
    (void)state;
    struct rates far = h100;
    far.round_trip_s += 1e-3;
    struct pass_load missing = thirty_b_load(0.5, 0);
    assert_true(slowdown(thirty_b_load(0, 0), far, 1) == 1);
    assert_true(slowdown(missing, far, 16) == 1);
    assert_float_equal(cost_pass_s(&missing, &far, 17) - cost_pass_s(&missing, &h100, 17), 48e-3,
                       1e-6);
}

/* Runs passes on a CPU that really gives `gb_s`, and returns how often its share changed. */
static int follow(struct rates *rates, double gb_s, double jitter, int n_passes) {
    double lateness = 0, last_gb = cost_cpu_gb(&seventy_b, rates, 1);
    int n_changes = 0;
    for (int i = 0; i < n_passes; i++) {
        double gb = cost_cpu_gb(&seventy_b, rates, 1);
        struct cpu_work work = {gb, gb / gb_s * (i % 2 ? 1 + jitter : 1 - jitter)};
        cost_follow_cpu(rates, &seventy_b, 1, work, &lateness);
        n_changes += gb != last_gb;
        last_gb = gb;
    }
    return n_changes;
}

static void the_share_follows_a_busy_spell_but_not_noise(void **state) {
    (void)state;
    struct rates rates = rates_of(900, 25, (struct cpu_rates){40, 24});
    assert_int_equal(follow(&rates, 40, 0.3, 100), 0);
    follow(&rates, 10, 0, 10);
    assert_float_equal(rates.cpu[0].gb_s, 10, 2);
    follow(&rates, 0.5, 0, 20);
    assert_true(cost_cpu_gb(&seventy_b, &rates, 1) == 0);
    follow(&rates, 40, 0, 100);
    assert_float_equal(rates.cpu[0].gb_s, 40, 8);
}

static void a_cpu_computes_its_experts_after_it_has_waited_for_the_drive(void **state) {
    (void)state;
    struct rates cpu = {.device_gb_s = 20, .experts_gb_s = 20, .storage_gb_s = 3};
    struct pass_load in_ram = thirty_b_load(0, 0), stored = in_ram;
    stored.experts_stored_gb = 2.4;
    assert_float_equal(cost_pass_s(&stored, &cpu, 1) - cost_pass_s(&in_ram, &cpu, 1), 2.4 / 16 / 3,
                       1e-6);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(link_and_cpu_add_up_where_the_device_takes_no_time),
        cmocka_unit_test(the_cpu_stays_out_where_it_would_not_help),
        cmocka_unit_test(a_slow_job_gains_only_what_the_ring_holds),
        cmocka_unit_test(the_share_follows_a_busy_spell_but_not_noise),
        cmocka_unit_test(no_other_share_is_better),
        cmocka_unit_test(the_cpu_takes_less_of_more_tokens_and_none_of_many),
        cmocka_unit_test(a_pass_follows_the_rate_that_limits_it_and_no_other),
        cmocka_unit_test(only_a_large_pass_that_can_miss_waits_for_the_host),
        cmocka_unit_test(a_cpu_computes_its_experts_after_it_has_waited_for_the_drive),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
