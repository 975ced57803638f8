/* Clients that draft and verify, against a simulated clock. */
#include "gpuworker/serve/pace.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

#include "shared/util.h"
#include "tests/worker/random.h"

#define MS UINT64_C(1000000)
#define TARGET_NS (400 * MS)
#define DRAFT_NS (3 * MS)
#define RUN_NS (100 * TARGET_NS)

struct client {
    uint32_t depth;      /* its draft steps before each of the target's */
    bool is_prompt;      /* its step stays from pass to pass */
    uint64_t arrival_ns; /* of its next step */

    uint32_t level, n_cycles;
    bool is_waiting;
};

static enum work_role role_of(const struct client *c) {
    return c->level < c->depth ? WORK_DRAFT : WORK_TARGET;
}

static void count(const struct client *clients, size_t n_clients, struct step_count *waiting) {
    waiting[WORK_TARGET] = waiting[WORK_DRAFT] = (struct step_count){0};
    for (const struct client *c = clients; c < clients + n_clients; c++)
        waiting[role_of(c)].n_foreground += c->is_waiting;
}

static void simulate(struct client *clients, size_t n_clients) {
    struct pace pace = {0};
    struct step_count waiting[WORK_N_ROLES];
    uint64_t seed = 1;
    for (uint64_t now = 0; now < RUN_NS; now += MS / 20) {
        for (struct client *c = clients; c < clients + n_clients; c++) {
            if (c->is_waiting || now < c->arrival_ns) continue;
            c->is_waiting = true;
            pace_note_step(&pace, role_of(c), false, c->arrival_ns);
            pace_note_life(&pace, role_of(c), now);
        }
        count(clients, n_clients, waiting);
        enum work_role role =
            pace_due_ns(&pace, WORK_TARGET, waiting) <= now ? WORK_TARGET : WORK_DRAFT;
        if (now < pace_due_ns(&pace, role, waiting)) continue;

        struct step_count steps = waiting[role];
        uint64_t start_ns = now;
        now += role == WORK_TARGET ? TARGET_NS : DRAFT_NS;
        for (struct client *c = clients; c < clients + n_clients; c++) {
            if (!c->is_waiting || role_of(c) != role) continue;
            c->n_cycles += role == WORK_TARGET;
            c->level = role == WORK_TARGET ? 0 : c->level + 1;
            c->is_waiting = c->is_prompt;
            c->arrival_ns = now + MS / 10 + random_below(&seed, MS / 2);
        }
        count(clients, n_clients, waiting);
        pace_note_pass(&pace, role, (struct pace_pass){steps, start_ns, now, 1},
                       waiting[WORK_TARGET]);
    }
}

/* All but a few cycles take one pass of the target, `depth` of the draft, and their round trips. */
static void assert_in_step(struct client *clients, size_t n_clients, uint32_t depth) {
    simulate(clients, n_clients);
    uint64_t cycle_ns = TARGET_NS + MS + depth * (DRAFT_NS + MS);
    for (size_t i = 0; i < n_clients; i++)
        assert_in_range(clients[i].n_cycles, RUN_NS / cycle_ns - 4, RUN_NS / TARGET_NS);
}

static void clients_that_start_apart_come_to_share_each_pass(void **state) {
    (void)state;
    struct client clients[] = {{0}, {.arrival_ns = 100 * MS}, {.arrival_ns = 900 * MS}};
    struct client pair[] = {clients[0], clients[1]};
    assert_in_step(pair, ARRAY_SIZE(pair), 0);
    assert_in_step(clients, ARRAY_SIZE(clients), 0);
}

static void the_target_waits_for_those_who_draft(void **state) {
    (void)state;
    struct client clients[] = {
        {.depth = 0}, {.depth = 4}, {.depth = 16}, {.depth = 16, .arrival_ns = 700 * MS}};
    assert_in_step(clients, ARRAY_SIZE(clients), 16);
}

static void no_level_of_a_draft_waits_behind_a_long_prompt(void **state) {
    (void)state;
    struct client clients[] = {{.is_prompt = true}, {.depth = 16, .arrival_ns = 500 * MS}};
    assert_in_step(clients, ARRAY_SIZE(clients), 16);
}

static void endless_drafting_takes_at_most_half_of_the_time(void **state) {
    (void)state;
    struct client clients[] = {{.depth = 0}, {.depth = UINT32_MAX}};
    simulate(clients, ARRAY_SIZE(clients));
    assert_in_range(clients[0].n_cycles, RUN_NS / TARGET_NS / 2 - 1, RUN_NS / TARGET_NS);
    assert_true(clients[1].level > 1000);
}

/* One of two is back, and the other keeps showing signs of life. */
static uint64_t longest_wait_ns(double saving) {
    struct pace pace = {0};
    const struct step_count waiting[WORK_N_ROLES] = {{.n_foreground = 1}};
    pace_note_pass(&pace, WORK_TARGET, (struct pace_pass){{2, 0}, 0, TARGET_NS, saving},
                   (struct step_count){0});
    uint64_t now = TARGET_NS;
    for (; now < pace_due_ns(&pace, WORK_TARGET, waiting); now += MS)
        pace_note_life(&pace, WORK_TARGET, now);
    return now - TARGET_NS;
}

static void a_pass_waits_no_longer_than_company_saves(void **state) {
    (void)state;
    assert_int_equal(longest_wait_ns(1), TARGET_NS);
    assert_int_equal(longest_wait_ns(0.125), TARGET_NS / 8);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(clients_that_start_apart_come_to_share_each_pass),
        cmocka_unit_test(the_target_waits_for_those_who_draft),
        cmocka_unit_test(no_level_of_a_draft_waits_behind_a_long_prompt),
        cmocka_unit_test(endless_drafting_takes_at_most_half_of_the_time),
        cmocka_unit_test(a_pass_waits_no_longer_than_company_saves),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
