/* The beats that came before are written into the struct, so no test depends on its own speed. */
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

#include "shared/ipc/busy_poll.h"
#include "shared/util.h"
#include "tests/io/check.h"

enum { QUICK_NS = 5000000, SLOW_NS = 2 * BUSY_POLL_SLOWEST_NS };

static uv_loop_t loop;
static struct busy_poll busy_poll;

static int set_up(void **state) {
    if (enter_scratch(state) < 0 || uv_loop_init(&loop) < 0) return -1;
    busy_poll_init(&busy_poll, &loop);
    return busy_poll.timer < 0 ? -1 : 0;
}

static int tear_down(void **state) {
    busy_poll_close(&busy_poll);
    uv_run(&loop, UV_RUN_DEFAULT);
    return uv_loop_close(&loop) | leave_scratch(state);
}

static void beat_after(uint64_t earlier_period_ns, uint64_t period_ns) {
    busy_poll.period_ns = earlier_period_ns;
    busy_poll.beat_ns = now_ns() - period_ns;
    busy_poll_beat(&busy_poll);
}

static bool is_polling(void) {
    return uv_is_active((uv_handle_t *)&busy_poll.polling);
}

static void assert_stays_asleep(void) {
    assert_false(is_polling());
    assert_false(is_readable(busy_poll.timer, 2 * SLOW_NS / 1000000));
}

TEST(after_quick_beats_it_polls_around_the_next_and_then_sleeps) {
    beat_after(QUICK_NS, SLOW_NS); /* one late beat changes nothing */
    assert_true(is_polling());
    uv_ref((uv_handle_t *)&busy_poll.alarm); /* as a channel would keep the loop going */
    while (busy_poll.until_ns < busy_poll.beat_ns + QUICK_NS + BUSY_POLL_LATE_NS)
        uv_run(&loop, UV_RUN_ONCE);
    assert_true(is_polling());

    uv_unref((uv_handle_t *)&busy_poll.alarm);
    uv_run(&loop, UV_RUN_DEFAULT);
    bool are_cores_busy = busy_poll.backoff.until_ns;
    assert_true(now_ns() >= busy_poll.until_ns || are_cores_busy);
    assert_stays_asleep();
}

TEST(after_uneven_beats_it_polls_for_longer) {
    for (int i = 0; i < 32; i++) beat_after(QUICK_NS, SLOW_NS);
    assert_in_range(busy_poll.jitter_ns, BUSY_POLL_MOST_JITTER_NS / 2, BUSY_POLL_MOST_JITTER_NS);
    uint64_t lingering_ns = busy_poll.until_ns;
    uv_ref((uv_handle_t *)&busy_poll.alarm);
    while (busy_poll.until_ns == lingering_ns) uv_run(&loop, UV_RUN_ONCE);
    assert_true(busy_poll.until_ns >=
                busy_poll.beat_ns + QUICK_NS + BUSY_POLL_LATE_NS + 2 * busy_poll.jitter_ns);
}

TEST(it_never_polls_after_a_first_beat_or_slow_ones) {
    busy_poll_beat(&busy_poll);
    assert_stays_asleep();
    beat_after(SLOW_NS, SLOW_NS);
    assert_stays_asleep();
}

TEST(a_loop_with_only_a_busy_poll_ends) {
    assert_false(uv_loop_alive(&loop));
    beat_after(QUICK_NS, QUICK_NS);
    assert_int_equal(uv_run(&loop, UV_RUN_DEFAULT), 0);
}

TEST(it_sleeps_while_it_backs_off) {
    beat_after(QUICK_NS, QUICK_NS);
    busy_poll.until_ns = busy_poll.backoff.until_ns = UINT64_MAX;
    uv_poll_stop(&busy_poll.alarm);
    uv_run(&loop, UV_RUN_NOWAIT);
    assert_false(is_polling());
}

static void *spin(void *is_over) {
    while (!*(atomic_bool *)is_over) continue;
    return NULL;
}

TEST(a_thread_that_shares_its_core_stops_yielding) {
    cpu_set_t before, one = {0};
    assert_int_equal(sched_getaffinity(0, sizeof before, &before), 0);
    CPU_SET(sched_getcpu(), &one);
    assert_int_equal(sched_setaffinity(0, sizeof one, &one), 0);
    atomic_bool is_over = false;
    pthread_t spinner;
    assert_int_equal(pthread_create(&spinner, NULL, spin, &is_over), 0);

    struct yield_backoff backoff = {0};
    uint64_t deadline_ns = now_ns() + UINT64_C(30000000000);
    while (yield_if_cheap(&backoff) && now_ns() < deadline_ns) continue;
    is_over = true;
    pthread_join(spinner, NULL);
    sched_setaffinity(0, sizeof before, &before);
    assert_true(now_ns() < deadline_ns);
}

#define BUSY_POLL_TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void) {
    const struct CMUnitTest tests[] = {
        BUSY_POLL_TEST(after_quick_beats_it_polls_around_the_next_and_then_sleeps),
        BUSY_POLL_TEST(after_uneven_beats_it_polls_for_longer),
        BUSY_POLL_TEST(it_never_polls_after_a_first_beat_or_slow_ones),
        BUSY_POLL_TEST(a_loop_with_only_a_busy_poll_ends),
        BUSY_POLL_TEST(it_sleeps_while_it_backs_off),
        BUSY_POLL_TEST(a_thread_that_shares_its_core_stops_yielding),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
