#include "gpuworker/serve/batching.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

#include "shared/util.h"
#include "tests/worker/random.h"
#include "tests/worker/rates.h"

enum { N_JOBS = 40 };

static struct job jobs[N_JOBS];
static struct sequence seqs[N_JOBS];
static struct job_list stepping;
static struct step_batch batch;

static void arrive(uint32_t index, uint32_t n_nodes, bool is_tree, bool is_background) {
    seqs[index] = (struct sequence){.n_pending = n_nodes,
                                    .n_chain = is_tree ? 0 : n_nodes,
                                    .rank.is_background = is_background};
    jobs[index] = (struct job){.seq = &seqs[index], .request.step.n_nodes = n_nodes};
    job_push(&stepping, &jobs[index]);
}

static void run_pass(struct batching_rules rules) {
    uint32_t n_nodes = 0;
    batching_form(&batch, &stepping, rules);
    for (const struct batch_part *part = batch.parts; part < batch.parts + batch.count; part++) {
        assert_in_range(part->n_nodes, 1, sequence_n_unevaluated(part->seq));
        part->seq->n_evaluated += part->n_nodes;
        assert_int_equal(part->step != NULL, sequence_n_unevaluated(part->seq) == 0);
        n_nodes += part->n_nodes;
    }
    assert_int_equal(batch.n_nodes, n_nodes);
    assert_in_range(n_nodes, 1, rules.n_nodes);

    struct job_list all = job_take_all(&stepping);
    for (struct job *job; (job = job_pop(&all));)
        if (sequence_n_unevaluated(job->seq)) job_push(&stepping, job);
}

static int set_up(void **state) {
    (void)state;
    job_take_all(&stepping);
    return 0;
}

static void a_prompt_alone_fills_the_pass(void **state) {
    (void)state;
    arrive(0, 5000, false, false);
    run_pass((struct batching_rules){2048, 2048, false});
    assert_int_equal(batch.n_nodes, 2048);
}

static void trees_stay_whole_beside_a_chunk_of_the_prompts(void **state) {
    (void)state;
    arrive(0, 30000, false, false);
    arrive(1, 100, false, false);
    arrive(2, 600, true, false);
    arrive(3, 1, false, false);
    arrive(4, 1, false, true);
    run_pass((struct batching_rules){2048, 256, false});
    const uint32_t wanted[] = {256 + 2 - 100, 100, 600, 1, 0};
    for (int i = 0; i < 5; i++) assert_int_equal(seqs[i].n_evaluated, wanted[i]);
    run_pass((struct batching_rules){2048, 256, true});
    assert_int_equal(seqs[4].n_evaluated, 1);
}

/* The others come straight back, and would fill every pass. */
static void a_long_prompt_ends_in_a_crowd(void **state) {
    (void)state;
    uint64_t seed = 1;
    arrive(0, 4000, false, false);
    for (uint32_t i = 1; i < N_JOBS; i++) arrive(i, 100, false, false);
    for (int n_passes = 1; sequence_n_unevaluated(&seqs[0]); n_passes++) {
        assert_in_range(n_passes, 1, 4000 / 32);
        run_pass((struct batching_rules){512, 64, false});
        assert_int_equal(batch.count, N_JOBS);
        for (uint32_t i = 1; i < N_JOBS; i++)
            if (!sequence_n_unevaluated(&seqs[i]))
                arrive(i, 1 + random_below(&seed, 200), random_below(&seed, 2), false);
    }
}

/* With that share of its experts in RAM. */
static struct pass_load mixture(double missing) {
    return (struct pass_load){.dense_gb = 2,
                              .chosen = 8.0 / 128,
                              .experts_gb = 16,
                              .experts_streamed_gb = 16 * missing,
                              .n_experts = 128};
}

static double growth(struct pass_load load, uint32_t n_tokens) {
    return cost_pass_s(&load, &h100, n_tokens) / cost_pass_s(&load, &h100, 1);
}

static void the_growth_of_a_pass_is_that_of_the_experts_that_random_tokens_touch(void **state) {
    (void)state;
    enum { N_LAYERS = 500, N_EXPERTS = 128, N_CHOICES = 8 };
    uint64_t seed = 1;
    for (uint32_t n_tokens = 1; n_tokens < 100; n_tokens *= 3) {
        double n_touched = 0;
        for (int layer = 0; layer < N_LAYERS; layer++) {
            uint32_t last_user[N_EXPERTS] = {0};
            for (uint32_t n_chosen = 0; n_chosen < n_tokens * N_CHOICES;) {
                uint32_t token = 1 + n_chosen / N_CHOICES;
                uint32_t *user = &last_user[random_below(&seed, N_EXPERTS)];
                n_touched += *user == 0;
                n_chosen += *user != token;
                *user = token;
            }
        }
        /* When resident, a token's experts take as long as the dense part. The count's standard
         * error is under 0.3%. */
        double counted = (1 + n_touched / N_LAYERS / N_CHOICES) / 2;
        assert_float_equal(growth(mixture(0), n_tokens), counted, 0.01 * counted);
    }
}

/* A layer of Qwen3-30B-A3B in Q4_K_M on an H100. */
static void the_growth_is_within_an_eighth_of_what_was_measured(void **state) {
    (void)state;
    const struct {
        float missing;
        uint32_t n_tokens;
        double one_us, all_us;
    } cases[] = {
        {0, 4, 40, 93},
        {0, 16, 40, 176},
        {0, 64, 40, 285},
        {0.08F, 4, 73, 176},
    };
    for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
        struct pass_load load = thirty_b_load(cases[i].missing, 0);
        double measured = cases[i].all_us / cases[i].one_us;
        assert_float_equal(growth(load, cases[i].n_tokens), measured, measured / 8);
    }
}

/* The CPU has no part in such a pass, so the link carries every miss, and that hides the hits. */
static void a_large_pass_with_misses_takes_little_more_than_the_link(void **state) {
    (void)state;
    const double touched = 125.9 / 128; /* by 64 tokens */
    for (int percent = 8; percent <= 64; percent *= 2) {
        struct pass_load load = thirty_b_load(percent / 100.0, 0);
        load.cpu_share = -1;
        double link_s = touched * load.experts_streamed_gb / h100.link_gb_s;
        assert_in_range(1000 * cost_pass_s(&load, &h100, 64) / link_s, 1000, 1125);
    }
}

static void prompts_are_cut_only_where_a_chunk_is_cheaper_than_a_whole_pass(void **state) {
    (void)state;
    const struct {
        struct pass_load load;
        uint32_t n_pass_nodes, n_wanted;
    } cases[] = {
        {{.dense_gb = 16}, 2048, 256}, {{16, .streamed_gb = 2}, 2048, 512}, {mixture(0), 2048, 256},
        {mixture(0), 512, 128},        {mixture(0.125F), 2048, 2048},
    };
    for (size_t i = 0; i < ARRAY_SIZE(cases); i++)
        assert_int_equal(batching_chunk(&cases[i].load, cases[i].n_pass_nodes), cases[i].n_wanted);
}

static void the_backgrounds_experts_slow_the_foreground_by_about_an_eighth(void **state) {
    (void)state;
    struct pass_load dense = {.dense_gb = 16}, load = mixture(0.6);
    assert_int_equal(batching_background_turn(&dense, &h100, 1, 56), 16);
    for (uint32_t n_background = 1; n_background <= 2048; n_background *= 2) {
        uint32_t turn = batching_background_turn(&load, &h100, 1, n_background);
        assert_in_range(turn, 16, 128);
        assert_true(growth(load, 1 + n_background) - 1 < 0.13 * turn);
    }
}

static void company_saves_a_pass_but_in_a_mixture_only_what_is_shared(void **state) {
    (void)state;
    struct pass_load dense = {.dense_gb = 16}, resident = mixture(0), missing = mixture(0.6);
    batch.count = batch.n_nodes = 1;
    assert_true(batching_saving(&dense, &h100, &batch) == 1);
    assert_float_equal(batching_saving(&resident, &h100, &batch), 0.5 + 0.5 / 16, 1e-6);
    assert_in_range(100 * batching_saving(&missing, &h100, &batch), 100 / 16, 15);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(a_prompt_alone_fills_the_pass, set_up),
        cmocka_unit_test_setup(trees_stay_whole_beside_a_chunk_of_the_prompts, set_up),
        cmocka_unit_test_setup(a_long_prompt_ends_in_a_crowd, set_up),
        cmocka_unit_test(the_growth_of_a_pass_is_that_of_the_experts_that_random_tokens_touch),
        cmocka_unit_test(the_growth_is_within_an_eighth_of_what_was_measured),
        cmocka_unit_test(a_large_pass_with_misses_takes_little_more_than_the_link),
        cmocka_unit_test(prompts_are_cut_only_where_a_chunk_is_cheaper_than_a_whole_pass),
        cmocka_unit_test(the_backgrounds_experts_slow_the_foreground_by_about_an_eighth),
        cmocka_unit_test(company_saves_a_pass_but_in_a_mixture_only_what_is_shared),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
