/* How long kernels/fetch.h's operation waits for a drive, on a clock of the test's, and what
 * follows if it gives up. */
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "gpuworker/pass/path_choice.h"
#include "kernels/cpu/one_lane.h"
#include "shared/ipc/io_ring.h"

enum { N_MISSES = 4, TICK_NS = 1000000 };

static struct io_ring drive;
static uint64_t epoch_ns, time_ns, read_ns; /* the second counts from the first */

uint64_t now_ns(void) {
    return epoch_ns + time_ns;
}

static uint32_t peek(const uint32_t *word) {
    return *word;
}

static void post(uint32_t *word, uint32_t value) {
    *word = value;
}

/* The drive takes the reads in turn. */
static void idle(void) {
    time_ns += TICK_NS;
    drive.ended[time_ns / read_ns] = time_ns / read_ns;
}

#include "kernels/fetch_plan.h"

/* For a layer whose choices are all on storage. */
static bool gives_up(uint64_t each_read_ns) {
    drive = (struct io_ring){0};
    epoch_ns += time_ns;
    time_ns = 0;
    read_ns = each_read_ns;

    uint8_t slots[N_MISSES];
    struct kern_choice choices[N_MISSES];
    struct kern_spare spares[N_MISSES];
    struct kern_entry entries[N_MISSES] = {0};
    struct kern_need needs[N_MISSES];
    struct kern_fetch_plan plan = {0};
    for (uint32_t i = 0; i < N_MISSES; i++) {
        choices[i] = (struct kern_choice){.expert = i};
        spares[i] = (struct kern_spare){&slots[i], .expert = KERN_NO_EXPERT};
    }
    uint32_t has_given_up = false;
    struct kern_fetch op = {.n_tokens = 1,
                            .n_experts = N_MISSES,
                            .n_choices = N_MISSES,
                            .choices = choices,
                            .layer = {.n_spares = {[KERN_RAM] = N_MISSES}},
                            .entries = entries,
                            .spares = spares,
                            .cache = &(struct kern_cache){0},
                            .plan = &plan,
                            .terms = &(struct kern_terms){0},
                            .report = &(struct kern_report){0},
                            .needs = needs,
                            .ring = &drive,
                            .has_given_up = &has_given_up};
    struct fetch_room room;
    fetch_prepare(&op, &room);
    fetch_decide(&(struct fetching){.op = &op, .room = &room});
    assert_int_equal(drive.n_posted, N_MISSES);
    for (uint32_t i = 0; i < plan.n_moves; i++)
        fetch_await(&op, plan.moves[i], &op.report->read_wait_ns);
    return has_given_up;
}

static void reads_that_end_in_time_are_awaited(void **state) {
    (void)state;
    assert_false(gives_up(KERN_PATIENCE_NS / 5));
    assert_int_equal(time_ns, KERN_PATIENCE_NS / 5 * N_MISSES);
}

static void a_slow_drive_keeps_a_kernel_no_longer_than_a_stopped_one(void **state) {
    (void)state;
    assert_true(gives_up(KERN_PATIENCE_NS * 0.9));
    assert_in_range(time_ns, KERN_PATIENCE_NS, KERN_PATIENCE_NS + 2 * TICK_NS);
}

static int count_rest(struct path_choice *path) {
    path_note_give_up(path);
    int n_passes = 0;
    while (path_rests_device(path)) n_passes++;
    return n_passes;
}

static void a_device_that_keeps_giving_up_is_seldom_tried(void **state) {
    (void)state;
    struct path_choice path = {0};
    assert_false(path_rests_device(&path));
    static const int rests[] = {1, 16, 256, 4096, 4096};
    for (size_t i = 0; i < ARRAY_SIZE(rests); i++) assert_int_equal(count_rest(&path), rests[i]);
    for (int i = 0; i < 2000; i++) assert_false(path_rests_device(&path));
    assert_int_equal(count_rest(&path), 1);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(reads_that_end_in_time_are_awaited),
        cmocka_unit_test(a_slow_drive_keeps_a_kernel_no_longer_than_a_stopped_one),
        cmocka_unit_test(a_device_that_keeps_giving_up_is_seldom_tried),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
