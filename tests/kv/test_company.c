#include "gpuworker/serve/company.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

#include "tests/worker/random.h"

enum { N_JOBS = 40 };

static struct job jobs[N_JOBS];
static struct sequence seqs[N_JOBS];
static struct job_list stepping;
static struct company company;

static void arrive(uint32_t index, uint32_t n_nodes, bool is_tree, bool is_background) {
    seqs[index] = (struct sequence){
        .n_pending = n_nodes, .n_chain = is_tree ? 0 : n_nodes, .is_background = is_background};
    jobs[index] = (struct job){.seq = &seqs[index], .request.step.n_nodes = n_nodes};
    job_push(&stepping, &jobs[index]);
}

static void run_pass(struct company_rules rules) {
    uint32_t n_nodes = 0;
    company_form(&company, &stepping, rules);
    for (const struct batch_part *part = company.parts; part < company.parts + company.count;
         part++) {
        assert_in_range(part->n_nodes, 1, sequence_n_unevaluated(part->seq));
        part->seq->n_evaluated += part->n_nodes;
        assert_int_equal(part->step != NULL, sequence_n_unevaluated(part->seq) == 0);
        n_nodes += part->n_nodes;
    }
    assert_int_equal(company.n_nodes, n_nodes);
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
    run_pass((struct company_rules){2048, 2048, false});
    assert_int_equal(company.n_nodes, 2048);
}

static void trees_stay_whole_beside_a_chunk_of_the_prompts(void **state) {
    (void)state;
    arrive(0, 30000, false, false);
    arrive(1, 100, false, false);
    arrive(2, 600, true, false);
    arrive(3, 1, false, false);
    arrive(4, 1, false, true);
    run_pass((struct company_rules){2048, 256, false});
    const uint32_t wanted[] = {256 + 2 - 100, 100, 600, 1, 0};
    for (int i = 0; i < 5; i++) assert_int_equal(seqs[i].n_evaluated, wanted[i]);
    run_pass((struct company_rules){2048, 256, true});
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
        run_pass((struct company_rules){512, 64, false});
        assert_int_equal(company.count, N_JOBS);
        for (uint32_t i = 1; i < N_JOBS; i++)
            if (!sequence_n_unevaluated(&seqs[i]))
                arrive(i, 1 + random_below(&seed, 200), random_below(&seed, 2), false);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(a_prompt_alone_fills_the_pass, set_up),
        cmocka_unit_test_setup(trees_stay_whole_beside_a_chunk_of_the_prompts, set_up),
        cmocka_unit_test_setup(a_long_prompt_ends_in_a_crowd, set_up),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
