#include "gpuworker/plan/prompt_cost.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "gpuworker/pass/batch.h"
#include "tests/worker/rates.h"

enum { USUAL = 2048, N_LOADS = 8 };

/* Qwen3-30B-A3B: a usual pass's workspace takes a hundredth of the experts' room. */
static uint32_t for_mixture(double in_ram, double stored, struct prompt_left prompt) {
    struct pass_load loads[N_LOADS];
    uint32_t n_loads = 0;
    for (; n_loads < N_LOADS && in_ram + stored + 0.01 * n_loads < 1; n_loads++)
        loads[n_loads] = stored > 0 ? thirty_b_load(in_ram, stored + 0.01 * n_loads)
                                    : thirty_b_load(in_ram + 0.01 * n_loads, 0);
    struct prompt_machine machine = {&h100, true, 48 * 32 * 512.0, USUAL, loads, n_loads};
    return prompt_cost_pass_tokens(&machine, prompt);
}

/* Llama 70B with 24 GiB of VRAM. */
static uint32_t for_dense(double stored_gb, struct prompt_left prompt) {
    struct pass_load loads[N_LOADS];
    for (int i = 0; i < N_LOADS; i++)
        loads[i] = (struct pass_load){42, 19 + 0.5 * i, .stored_gb = stored_gb, .n_layers = 80};
    struct prompt_machine machine = {&h100, true, 80 * 64 * 512.0, USUAL, loads, N_LOADS};
    return prompt_cost_pass_tokens(&machine, prompt);
}

static void a_mixture_in_ram_takes_a_prompt_in_one_pass(void **state) {
    (void)state;
    assert_int_equal(for_mixture(0.7, 0, (struct prompt_left){.n_tokens = 8192}), 8192);
    assert_int_equal(for_mixture(0.7, 0, (struct prompt_left){.n_tokens = 4200}), 6144);
}

static void passes_are_no_larger_than_their_number_calls_for(void **state) {
    (void)state;
    assert_int_equal(for_mixture(0.3, 0.4, (struct prompt_left){.n_tokens = 20000}), 10240);
}

static void transfers_that_arithmetic_hides_do_not_count(void **state) {
    (void)state;
    assert_int_equal(for_dense(0, (struct prompt_left){.n_tokens = 8192}), USUAL);
    assert_int_equal(for_mixture(0.05, 0, (struct prompt_left){.n_tokens = 8192}), USUAL);
    assert_int_equal(for_mixture(0.7, 0, (struct prompt_left){8192, .position = 100000}), USUAL);
}

static void a_drive_makes_the_largest_pass_pay(void **state) {
    (void)state;
    assert_int_equal(for_dense(19, (struct prompt_left){.n_tokens = 16384}), 16384);
    assert_int_equal(for_mixture(0.3, 0.4, (struct prompt_left){16384, .position = 16384}), 16384);
}

static void those_who_wait_do_so_hardly_longer(void **state) {
    (void)state;
    struct prompt_left alone = {16384, .position = 16384}, beside = alone;
    beside.must_yield = true;
    assert_true(for_mixture(0.7, 0, beside) < for_mixture(0.7, 0, alone));
    assert_int_equal(for_mixture(0.3, 0.4, beside), 16384);
}

static void products_are_cut_alike_in_passes_of_any_size(void **state) {
    (void)state;
    for (uint32_t n_tokens = USUAL + 1; n_tokens < 20 * USUAL; n_tokens += 37)
        for (uint32_t n_most = USUAL; n_most <= N_LOADS * USUAL; n_most += USUAL)
            for (uint32_t n_left = n_tokens, n_in_pass = 0; n_left > 0;) {
                if (n_in_pass == 0) n_in_pass = batch_cut(n_left, n_most, USUAL);
                uint32_t n_slice = batch_cut(n_in_pass, USUAL, USUAL);
                assert_int_equal(n_slice, batch_cut(n_left, USUAL, USUAL));
                assert_in_range(n_slice, USUAL / 2, USUAL);
                n_in_pass -= n_slice;
                n_left -= n_slice;
            }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_mixture_in_ram_takes_a_prompt_in_one_pass),
        cmocka_unit_test(passes_are_no_larger_than_their_number_calls_for),
        cmocka_unit_test(transfers_that_arithmetic_hides_do_not_count),
        cmocka_unit_test(a_drive_makes_the_largest_pass_pay),
        cmocka_unit_test(those_who_wait_do_so_hardly_longer),
        cmocka_unit_test(products_are_cut_alike_in_passes_of_any_size),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
