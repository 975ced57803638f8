/* The stopwatch against a device that is far behind the host, as a GPU is: an event passes only
 * when it is waited for, at the time that the test has given it. */
#include "gpuworker/backend/stopwatch.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <unistd.h>

#include <cmocka.h>

#include "shared/trace/trace_ring.h"
#include "shared/util.h"

#define MS UINT64_C(1000000)

struct backend_event {
    uint64_t time_ns;
};

static struct {
    struct backend backend;
    struct trace_ring_reader *trace_ring;
    uint64_t at_start[TRACE_RING_N_COUNTERS];
    uint64_t origin_ns, next_ns, passed_ns;
    unsigned n_records;
} rig;

static struct err err;

static struct backend_event *timer_new(struct backend *b, struct err *unused) {
    (void)b, (void)unused;
    return xcalloc(1, sizeof(struct backend_event));
}

static void event_free(struct backend *b, struct backend_event *event) {
    (void)b;
    free(event);
}

static int record(struct backend *b, enum backend_stream stream, struct backend_event *event,
                  struct err *unused) {
    (void)b, (void)stream, (void)unused;
    event->time_ns = rig.next_ns;
    rig.n_records++;
    return 0;
}

static int query(struct backend *b, struct backend_event *event, struct err *unused) {
    (void)b, (void)unused;
    return event->time_ns <= rig.passed_ns;
}

static int pass(struct backend *b, struct backend_event *event, struct err *unused) {
    (void)b, (void)unused;
    rig.passed_ns = max_u64(rig.passed_ns, event->time_ns);
    return 0;
}

static int read_timer(struct backend *b, struct backend_event *timer, uint64_t *time_ns,
                      struct err *unused) {
    assert_true(query(b, timer, unused));
    *time_ns = timer->time_ns;
    return 0;
}

static const struct backend_ops ops = {.timer_new = timer_new,
                                       .event_free = event_free,
                                       .record = record,
                                       .query = query,
                                       .sync = pass,
                                       .read_timer = read_timer};

static int open_trace_ring(void **state) {
    (void)state;
    return trace_ring_open(&err);
}

static int set_up(void **state) {
    (void)state;
    rig.backend = (struct backend){&ops, .stopwatch = stopwatch_new(&rig.backend)};
    rig.trace_ring = trace_ring_reader_open(trace_ring_fd(), &err);
    for (int i = 0; i < TRACE_RING_N_COUNTERS; i++)
        rig.at_start[i] = trace_ring_read_counter(rig.trace_ring, i);
    rig.origin_ns = now_ns() + 3600000 * MS; /* after all that the host's clock will say */
    rig.passed_ns = rig.n_records = 0;
    return 0;
}

static int tear_down(void **state) {
    (void)state;
    stopwatch_free(rig.backend.stopwatch);
    trace_ring_reader_close(rig.trace_ring);
    return 0;
}

static void mark(enum backend_stream stream, enum trace_kind kind, uint64_t ms) {
    rig.next_ns = rig.origin_ns + ms * MS;
    struct activity activity = {kind, 0, 1000};
    assert_int_equal(stopwatch_mark(rig.backend.stopwatch, stream, activity, &err), 0);
}

static void copy(enum trace_kind kind, uint64_t start_ms, uint64_t end_ms) {
    mark(BACKEND_COPY, kind, start_ms);
    mark(BACKEND_COPY, TRACE_NOTHING, end_ms);
}

static void wait_for_weights(uint64_t start_ms, uint64_t end_ms) {
    mark(BACKEND_COMPUTE, TRACE_QKV, start_ms);
    mark(BACKEND_COMPUTE, TRACE_WAIT_LINK, start_ms);
    mark(BACKEND_COMPUTE, TRACE_DOWN, end_ms);
}

static void finish(void) {
    struct backend_event idle = {UINT64_MAX - 1};
    assert_int_equal(stopwatch_sync(rig.backend.stopwatch, &idle, &err), 0);
}

static uint64_t counted(enum trace_ring_counter counter) {
    return trace_ring_read_counter(rig.trace_ring, counter) - rig.at_start[counter];
}

static unsigned count_spans(void) {
    unsigned count = 0;
    uint64_t n_lost = 0;
    for (struct trace_span span; trace_ring_read_span(rig.trace_ring, &span, &n_lost);) count++;
    assert_int_equal(n_lost, 0);
    return count;
}

static void a_resident_pass_takes_no_event(void **state) {
    (void)state;
    uint64_t start_ns = now_ns();
    for (int i = 0; i < 100; i++) mark(BACKEND_COMPUTE, i % 2 ? TRACE_ATTENTION : TRACE_QKV, 0);
    finish();
    assert_int_equal(rig.n_records, 0);
    assert_int_equal(count_spans(), 0);
    assert_in_range(counted(TRACE_RING_COMPUTING_NS), 1, now_ns() - start_ns);
}

static void in_detail_every_kernel_has_a_span_however_many_are_queued(void **state) {
    (void)state;
    trace_ring_want_detail(true);
    for (uint64_t i = 0; i < 5000; i++) mark(BACKEND_COMPUTE, TRACE_QKV, i);
    finish();
    trace_ring_want_detail(false);
    assert_int_equal(count_spans(), 5000);
}

static void a_wait_for_a_copy_from_ram_is_the_links(void **state) {
    (void)state;
    copy(TRACE_COPY_FROM_RAM, 12, 30);
    wait_for_weights(10, 30);
    finish();
    assert_int_equal(counted(TRACE_RING_WAIT_LINK_NS), 20 * MS);
    assert_int_equal(counted(TRACE_RING_WAIT_STORAGE_NS), 0);
    assert_int_equal(counted(TRACE_RING_COPYING_NS), 18 * MS);
    assert_int_equal(counted(TRACE_RING_COPIED_BYTES), 1000);
}

static void a_wait_for_the_cpu_behind_kernels_is_timed_by_the_device(void **state) {
    (void)state;
    mark(BACKEND_COMPUTE, TRACE_EXPERTS, 0);
    mark(BACKEND_COMPUTE, TRACE_WAIT_CPU, 10);
    mark(BACKEND_COMPUTE, TRACE_MIX, 17);
    finish();
    assert_int_equal(counted(TRACE_RING_WAIT_CPU_NS), 7 * MS);
}

/* The link works for 12 of these 16 ms, but a faster one would gain only on the last 3. */
static void a_drive_that_is_a_little_slower_than_the_link_gets_the_blame(void **state) {
    (void)state;
    for (uint64_t ms = 11; ms < 26; ms += 4) copy(TRACE_COPY_FROM_STORAGE, ms, ms + 3);
    copy(TRACE_COPY_FROM_STORAGE, 40, 43); /* of a later unit */
    wait_for_weights(10, 26);
    finish();
    assert_int_equal(counted(TRACE_RING_WAIT_STORAGE_NS), 13 * MS);
    assert_int_equal(counted(TRACE_RING_WAIT_LINK_NS), 3 * MS);
}

static void a_drive_that_keeps_the_link_full_gets_none(void **state) {
    (void)state;
    for (uint64_t ms = 6; ms < 26; ms += 4) copy(TRACE_COPY_FROM_STORAGE, ms, ms + 4);
    wait_for_weights(10, 26);
    finish();
    assert_int_equal(counted(TRACE_RING_WAIT_STORAGE_NS), 0);
    assert_int_equal(counted(TRACE_RING_WAIT_LINK_NS), 16 * MS);
}

static void a_stall_is_counted_while_it_lasts_and_only_once(void **state) {
    (void)state;
    rig.origin_ns = now_ns();
    mark(BACKEND_COMPUTE, TRACE_WAIT_LINK, 0);
    uint64_t latest_start_ns = now_ns();
    usleep(2000);
    assert_int_equal(stopwatch_count_stall(rig.backend.stopwatch, &err), 0);
    assert_true(counted(TRACE_RING_WAIT_STORAGE_NS) >= 2 * MS);

    copy(TRACE_COPY_FROM_STORAGE, 60000, 60001);
    mark(BACKEND_COMPUTE, TRACE_DOWN, 60001);
    finish();
    assert_in_range(counted(TRACE_RING_WAIT_STORAGE_NS),
                    rig.origin_ns + 60000 * MS - latest_start_ns, 60000 * MS);
}

#define WITH_RIG(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

int main(void) {
    const struct CMUnitTest tests[] = {
        WITH_RIG(a_resident_pass_takes_no_event),
        WITH_RIG(in_detail_every_kernel_has_a_span_however_many_are_queued),
        WITH_RIG(a_wait_for_a_copy_from_ram_is_the_links),
        WITH_RIG(a_wait_for_the_cpu_behind_kernels_is_timed_by_the_device),
        WITH_RIG(a_drive_that_is_a_little_slower_than_the_link_gets_the_blame),
        WITH_RIG(a_drive_that_keeps_the_link_full_gets_none),
        WITH_RIG(a_stall_is_counted_while_it_lasts_and_only_once),
    };
    return cmocka_run_group_tests(tests, open_trace_ring, NULL);
}
