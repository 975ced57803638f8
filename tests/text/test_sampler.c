/* test_sampling.py compares the distributions with llama.cpp's. */
#include "frontend/engine/sampler.h"

#include <math.h>
#include <stdlib.h>

#include "frontend/engine/logits.h"
#include "shared/util.h"
#include "tests/text/check.h"
#include "tests/text/header.h"

enum { N_VOCAB = 300 };

static const struct sampler_params plain = {
    .temperature = 1, .top_p = 1, .repeat_penalty = 1, .penalty_window = SAMPLER_PENALTY_WINDOW};

static struct sampler *must_new(const struct sampler_params *params, uint32_t n_vocab) {
    struct err err;
    struct sampler *sampler = sampler_new(params, n_vocab, &err);
    if (!sampler) fail_msg("%s", err.text);
    return sampler;
}

static int32_t pick(struct sampler *sampler, const float *row) {
    int32_t token = TOKEN_NONE;
    struct err err;
    if (sampler_pick_row(sampler, row, &token, &err) < 0) fail_msg("%s", err.text);
    return token;
}

static int compare_candidates(const void *left, const void *right) {
    const struct work_candidate *a = left, *b = right;
    return a->logit == b->logit ? a->token - b->token : (a->logit < b->logit) * 2 - 1;
}

/* Coarse, for many ties, and led by the low tokens, so that the penalties hit the best ones. */
static void random_row(uint64_t *seed, float *row, struct work_candidate *sorted) {
    for (int32_t i = 0; i < N_VOCAB; i++) {
        row[i] = (float)random_below(seed, 8) / 4 + (i < 70 ? 1.0F : -1.0F);
        sorted[i] = (struct work_candidate){i, row[i]};
    }
    qsort(sorted, N_VOCAB, sizeof *sorted, compare_candidates);
}

static float one_of(uint64_t *seed, float a, float b, float c) {
    return (float[]){a, b, c}[random_below(seed, 3)];
}

static void check_both_routes(const struct sampler_params *params, uint64_t *seed) {
    struct sampler *whole = must_new(params, N_VOCAB), *top = must_new(params, N_VOCAB);
    uint32_t n_best = sampler_n_candidates(top);
    assert_in_range(n_best, 1, 40 + SAMPLER_PENALTY_WINDOW + 8);
    for (int step = 0; step < 100; step++) {
        float row[N_VOCAB];
        struct work_candidate sorted[N_VOCAB];
        random_row(seed, row, sorted);
        int32_t token;
        struct err err;
        assert_int_equal(sampler_pick_top(top, sorted, n_best + step % 2, &token, &err), 0);
        assert_int_equal(token, pick(whole, row));
        sampler_accept(whole, step % 70);
        sampler_accept(top, step % 70);
    }
    sampler_free(top);
    sampler_free(whole);
}

static void candidates_give_the_token_that_the_row_gives(void **state) {
    (void)state;
    uint64_t seed = 1;
    for (uint64_t round = 0; round < 300; round++) {
        struct sampler_bias biases[4];
        for (size_t i = 0; i < ARRAY_SIZE(biases); i++)
            biases[i] = (struct sampler_bias){(int32_t)random_below(&seed, 20),
                                              one_of(&seed, -0.25F, -3, -INFINITY)};
        struct tokens banned = {(int32_t[]){0, 1, 2, 3}, random_below(&seed, 5), 4};
        struct sampler_params params = {.seed = round,
                                        .biases = biases,
                                        .banned = &banned,
                                        .penalty_window = SAMPLER_PENALTY_WINDOW};
        params.n_biases = random_below(&seed, 5);
        params.temperature = one_of(&seed, 0, 0.7F, 5);
        params.top_k = 1 + random_below(&seed, 40);
        params.top_p = one_of(&seed, 0.5F, 0.95F, 1);
        params.min_p = one_of(&seed, 0, 0, 0.5F);
        params.repeat_penalty = one_of(&seed, 1, 1, 3);
        params.frequency_penalty = one_of(&seed, 0, 0, 0.25F);
        params.presence_penalty = one_of(&seed, 0, 0, 9);
        check_both_routes(&params, &seed);
    }
}

static uint32_t n_candidates(struct sampler_params params) {
    struct sampler *sampler = must_new(&params, 32000);
    uint32_t count = sampler_n_candidates(sampler);
    sampler_free(sampler);
    return count;
}

static void the_whole_row_is_needed_when_any_token_could_win(void **state) {
    (void)state;
    struct sampler_params cases[6];
    for (size_t i = 0; i < ARRAY_SIZE(cases); i++) cases[i] = sampler_defaults();
    cases[0].top_k = 0;
    cases[1].top_k = WORK_MAX_TOP + 1;
    cases[2].repeat_penalty = 0.9F;
    cases[3].frequency_penalty = -0.1F;
    cases[4].presence_penalty = -0.1F;
    cases[5].biases = &(struct sampler_bias){7, 0.1F};
    cases[5].n_biases = 1;
    for (size_t i = 0; i < ARRAY_SIZE(cases); i++) assert_int_equal(n_candidates(cases[i]), 0);

    assert_int_equal(n_candidates(sampler_defaults()), 40);
    cases[0].temperature = 0;
    assert_int_equal(n_candidates(cases[0]), 1);
}

/* From 256 equal logits a draw picks its own top byte. SplitMix64 from seed 0 is known to begin
 * e220a839..., 6e789e6a..., 06c45d18..., f88bb8a8... */
static void each_token_takes_one_draw_of_a_fixed_generator(void **state) {
    (void)state;
    float flat[256] = {0}, certain[256] = {[9] = 1000};
    struct sampler *sampler = must_new(&plain, 256);
    assert_int_equal(pick(sampler, flat), 0xE2);
    assert_int_equal(pick(sampler, flat), 0x6E);
    assert_int_equal(pick(sampler, certain), 9);
    assert_int_equal(pick(sampler, flat), 0xF8);
    sampler_free(sampler);
}

static void greedy_takes_the_lower_token_in_a_tie_and_obeys_bans(void **state) {
    (void)state;
    struct sampler_params params = plain;
    params.temperature = 0;
    params.banned = &(struct tokens){(int32_t[]){0, 99}, 2, 2};
    struct sampler *sampler = must_new(&params, 4);
    assert_int_equal(pick(sampler, (float[]){9, 1, 2, 2}), 2);
    sampler_free(sampler);
}

static void penalties_forget_after_64_tokens(void **state) {
    (void)state;
    struct sampler_params params = plain;
    params.temperature = 0;
    params.presence_penalty = 2;
    struct sampler *sampler = must_new(&params, 3);
    const float row[] = {1, 0, -9};
    sampler_accept(sampler, 0);
    for (int i = 0; i < 64; i++) {
        assert_int_equal(pick(sampler, row), 1);
        sampler_accept(sampler, 2);
    }
    assert_int_equal(pick(sampler, row), 0);
    sampler_free(sampler);
}

static void extreme_values_still_give_the_best_token(void **state) {
    (void)state;
    struct sampler_params cases[] = {plain, plain, plain, plain};
    cases[0].temperature = 1e-40F;
    cases[1].top_p = 0;
    cases[2].min_p = 1;
    cases[3].repeat_penalty = 2e-38F;
    for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
        struct sampler *sampler = must_new(&cases[i], 4);
        sampler_accept(sampler, 2);
        for (int draw = 0; draw < 20; draw++)
            assert_int_equal(pick(sampler, (float[]){-INFINITY, 70000, 70000.5F, -3e38F}), 2);
        sampler_free(sampler);
    }
}

static void broken_logits_are_an_error(void **state) {
    (void)state;
    struct sampler_params params = plain;
    params.temperature = 0;
    struct sampler *sampler = must_new(&params, 2);
    int32_t token;
    struct err err;
    assert_int_equal(sampler_pick_row(sampler, (float[]){5, NAN}, &token, &err), -1);
    assert_says(&err, "token 1 a logit of NaN");
    assert_int_equal(sampler_pick_row(sampler, (float[]){INFINITY, 0}, &token, &err), -1);
    assert_says(&err, "infinity");
    assert_int_equal(sampler_pick_row(sampler, (float[]){-INFINITY, -INFINITY}, &token, &err), -1);
    assert_says(&err, "no token is possible");
    assert_int_equal(sampler_pick_top(sampler, &(struct work_candidate){0, NAN}, 1, &token, &err),
                     -1);
    assert_says(&err, "NaN");
    assert_int_equal(sampler_pick_top(sampler, &(struct work_candidate){2, 0}, 1, &token, &err),
                     -1);
    assert_says(&err, "token 2");
    assert_int_equal(logprobs_from_row((float[]){5, NAN}, 2, 1, &(struct logprob){0}, &err), -1);
    assert_says(&err, "NaN");
    sampler_free(sampler);
}

static void values_out_of_range_are_named(void **state) {
    (void)state;
    const char *const names[] = {"temperature", "top-p", "min-p", "repeat", "presence", "token 5"};
    struct sampler_params cases[] = {plain, plain, plain, plain, plain, plain};
    cases[0].temperature = -1;
    cases[1].top_p = 1.5F;
    cases[2].min_p = NAN;
    cases[3].repeat_penalty = 0;
    cases[4].presence_penalty = INFINITY;
    cases[5].biases = &(struct sampler_bias){5, 1};
    cases[5].n_biases = 1;
    for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
        struct err err;
        assert_null(sampler_new(&cases[i], 5, &err));
        assert_says(&err, names[i]);
    }
}

static void logprobs_are_those_of_the_whole_row(void **state) {
    (void)state;
    const float row[] = {1000, 1001, -INFINITY, 1000};
    struct logprob best[2];
    struct err err;
    assert_int_equal(logprobs_from_row(row, 4, 2, best, &err), 0);
    assert_int_equal(best[0].token, 1);
    assert_int_equal(best[1].token, 0);
    /* Doubles near 1000 are 1e-13 apart. */
    assert_true(fabs(best[0].logprob - log(M_E / (M_E + 2))) < 1e-12);
    assert_true(fabs(best[1].logprob - log(1 / (M_E + 2))) < 1e-12);

    struct work_top *top = xcalloc(1, sizeof *top + sizeof *top->best);
    top->log_sum_exp = logits_log_sum_exp(row, 4);
    top->best[0] = (struct work_candidate){1, row[1]};
    assert_int_equal(logprobs_from_top(top, 1, &best[1], &err), 0);
    assert_true(best[1].token == 1 && best[1].logprob == best[0].logprob);
    free(top);
}

static void a_model_may_bring_its_own_defaults(void **state) {
    (void)state;
    struct header header = {0};
    header_add_f32(&header, "general.sampling.temp", 0.25F);
    header_add_i32(&header, "general.sampling.top_k", -1);
    header_add_f32(&header, "general.sampling.min_p", 0.5F);
    header_add_f32(&header, "general.sampling.penalty_repeat", 1.5F);
    struct gguf *gguf = header_finish(&header);
    struct sampler_params params = sampler_defaults();
    struct err err;
    assert_int_equal(sampler_params_from_gguf(&params, gguf, &err), 0);
    assert_true(params.temperature == 0.25F && params.top_k == 0 && params.top_p == 0.9F);
    assert_true(params.min_p == 0.5F && params.repeat_penalty == 1.5F);
    gguf_free(gguf);
}

static void many_candidates_are_sorted_as_few_are(void **state) {
    (void)state;
    enum { COUNT = 5000 };
    static const float logits[] = {-INFINITY, -1e30F, -2.5F, -1e-40F, -0.0F, 0, 1e-40F, 3, 1e30F};
    static struct work_candidate ours[COUNT], expected[COUNT];
    uint64_t seed = 1;
    for (int32_t i = 0; i < COUNT; i++) {
        float logit = i % 2 ? logits[random_below(&seed, ARRAY_SIZE(logits))]
                            : (float)random_below(&seed, 1 << 24) / 7e5F - 12;
        ours[i] = expected[i] = (struct work_candidate){i * 7919 % WORK_MAX_VOCAB, logit};
    }
    qsort(expected, COUNT, sizeof *expected, compare_candidates);
    logits_keep_best(ours, COUNT, COUNT);
    assert_memory_equal(ours, expected, sizeof ours);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(candidates_give_the_token_that_the_row_gives),
        cmocka_unit_test(the_whole_row_is_needed_when_any_token_could_win),
        cmocka_unit_test(each_token_takes_one_draw_of_a_fixed_generator),
        cmocka_unit_test(greedy_takes_the_lower_token_in_a_tie_and_obeys_bans),
        cmocka_unit_test(penalties_forget_after_64_tokens),
        cmocka_unit_test(extreme_values_still_give_the_best_token),
        cmocka_unit_test(broken_logits_are_an_error),
        cmocka_unit_test(values_out_of_range_are_named),
        cmocka_unit_test(logprobs_are_those_of_the_whole_row),
        cmocka_unit_test(many_candidates_are_sorted_as_few_are),
        cmocka_unit_test(a_model_may_bring_its_own_defaults),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
