#include "gpuworker/plan/balance.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "tests/worker/random.h"

/* Llama 70B in Q4_K_M, with 24 GiB of VRAM. */
static const struct balance_load seventy_b = {.total = 42, .streamed = 19, .shareable = 15.5};

static void link_and_cpu_add_up_where_the_device_takes_no_time(void **state) {
    (void)state;
    struct balance_rates rates = {
        .device = 1e12, .storage = 2, .link = 55, .cpu = 69, .link_beside_cpu = 45};
    double cpu_gb = balance_cpu_gb(&seventy_b, &rates, -1);
    assert_float_equal(cpu_gb, 19.0 * 69 / (69 + 45), 1e-4);
    assert_float_equal(balance_pass_s(&seventy_b, &rates, cpu_gb), 19.0 / (69 + 45), 1e-6);
}

static void the_cpu_stays_out_where_it_would_not_help(void **state) {
    (void)state;
    struct balance_rates rates = {
        .device = 900, .storage = 2, .link = 25, .cpu = 40, .link_beside_cpu = 20};
    struct balance_load from_storage = {42, 19, 10, .stored = 6};
    struct balance_load nearly_resident = {42, 1, .shareable = 0.8};
    assert_true(balance_cpu_gb(&from_storage, &rates, -1) == 0);
    assert_true(balance_cpu_gb(&nearly_resident, &rates, -1) == 0);
    rates.cpu = 5; /* all that it reads is taken from the link */
    assert_true(balance_cpu_gb(&seventy_b, &rates, -1) == 0);
}

static void a_slow_job_gains_only_what_the_ring_holds(void **state) {
    (void)state;
    struct balance_rates rates = {
        .device = 1e12, .storage = 2, .link = 50, .cpu = 15, .link_beside_cpu = 45};
    struct balance_load load = seventy_b;
    load.job = 0.25;
    load.staging = 0.5; /* a job of 17 ms then spares the link 12 */
    assert_true(balance_cpu_gb(&load, &rates, -1) == 0);
    load.staging = 1;
    assert_float_equal(balance_cpu_gb(&load, &rates, -1), 19.0 * 15 / (15 + 45), 1e-4);
}

static void no_other_share_is_better(void **state) {
    (void)state;
    uint64_t seed = 1;
    for (int round = 0; round < 1000; round++) {
        struct balance_rates rates = {.device = 300 + random_below(&seed, 3000),
                                      .storage = 1 + random_below(&seed, 7),
                                      .link = 3 + random_below(&seed, 55),
                                      .cpu = 1 + random_below(&seed, 200)};
        rates.link_beside_cpu = rates.link * (30 + random_below(&seed, 71)) / 100;
        struct balance_load load = seventy_b;
        load.stored = round % 4 ? 0 : random_below(&seed, 30) / 10.0;

        double cpu_gb = balance_cpu_gb(&load, &rates, -1),
               pass_s = balance_pass_s(&load, &rates, cpu_gb);
        assert_true(cpu_gb >= 0 && cpu_gb <= load.shareable);
        for (int percent = 0; percent <= 100; percent++) {
            double other_s = balance_pass_s(&load, &rates, load.shareable * percent / 100);
            assert_true(pass_s <= other_s * (cpu_gb > 0 ? 1 + 1e-9 : 1.05));
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(link_and_cpu_add_up_where_the_device_takes_no_time),
        cmocka_unit_test(the_cpu_stays_out_where_it_would_not_help),
        cmocka_unit_test(a_slow_job_gains_only_what_the_ring_holds),
        cmocka_unit_test(no_other_share_is_better),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
