#include "shared/trace/trace_ring.h"

#include <errno.h>
#include <pthread.h>
#include <setjmp.h>
#include <stdarg.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cmocka.h>

#include "shared/util.h"

enum { N_RACED = 40 * TRACE_RING_SPANS };

static struct err err;

static int open_trace_ring(void **state) {
    (void)state;
    return trace_ring_open(&err);
}

static int open_reader(void **state) {
    *state = trace_ring_reader_open(trace_ring_fd(), &err);
    return *state ? 0 : -1;
}

static int close_reader(void **state) {
    trace_ring_reader_close(*state);
    return 0;
}

static void add_numbered(uint64_t number) {
    trace_ring_add((struct trace_span){number, 2 * number, 3 * number, TRACE_ON_LINK, TRACE_READ,
                                       (uint32_t)number});
}

static void a_slow_reader_gets_the_latest_and_a_count_of_the_rest(void **state) {
    for (uint64_t i = 0; i < TRACE_RING_SPANS + 100; i++) add_numbered(i);
    struct trace_span span;
    uint64_t n_lost = 0, next = 101;
    while (trace_ring_read_span(*state, &span, &n_lost)) assert_int_equal(span.start_ns, next++);
    assert_int_equal(n_lost, 101);
    assert_int_equal(next, TRACE_RING_SPANS + 100);
}

static void *write_many(void *unused) {
    for (uint64_t i = 0; i < N_RACED; i++) add_numbered(i);
    return unused;
}

static void a_racing_reader_gets_only_whole_spans(void **state) {
    pthread_t writer;
    assert_int_equal(pthread_create(&writer, NULL, write_many, NULL), 0);
    for (uint64_t n_read = 0, n_lost = 0; n_read + n_lost < N_RACED;) {
        struct trace_span span;
        if (!trace_ring_read_span(*state, &span, &n_lost)) continue;
        uint64_t number = n_read++ + n_lost;
        assert_true(span.start_ns == number && span.end_ns == 2 * number &&
                    span.amount == 3 * number && span.layer == number);
    }
    pthread_join(writer, NULL);
}

static void nonsense_is_counted_as_lost(void **state) {
    trace_ring_add((struct trace_span){.track = TRACE_N_TRACKS});
    trace_ring_add((struct trace_span){.kind = TRACE_N_KINDS});
    trace_ring_add((struct trace_span){.start_ns = 2, .end_ns = 1});
    struct trace_span span;
    uint64_t n_lost = 0;
    assert_false(trace_ring_read_span(*state, &span, &n_lost));
    assert_int_equal(n_lost, 3);
}

static void overlapping_work_counts_once_and_while_it_lasts(void **state) {
    uint64_t start_ns = now_ns(), first = trace_ring_begin(), second = trace_ring_begin();
    trace_ring_end(TRACE_READ, first, 5);
    usleep(2000);
    assert_true(trace_ring_read_counter(*state, TRACE_RING_BUSY_NS) >= 2000000);
    trace_ring_end(TRACE_READ, second, 7);
    uint64_t most_ns = now_ns() - start_ns;
    usleep(2000);
    assert_in_range(trace_ring_read_counter(*state, TRACE_RING_BUSY_NS), 2000000, most_ns);
    assert_int_equal(trace_ring_read_counter(*state, TRACE_RING_READ_BYTES), 12);
}

static void a_process_is_listed_once_until_its_last_channel_closes(void **state) {
    int32_t pids[TRACE_RING_PEERS];
    trace_ring_peer_joined(7);
    trace_ring_peer_joined(8);
    trace_ring_peer_joined(7);
    assert_int_equal(trace_ring_read_peers(*state, pids), 2);
    trace_ring_peer_left(7);
    trace_ring_peer_left(8);
    assert_int_equal(trace_ring_read_peers(*state, pids), 1);
    assert_int_equal(pids[0], 7);
}

static void memory_that_could_be_cut_is_refused(void **state) {
    (void)state;
    int fd = memfd_create("unsealed", 0);
    assert_int_equal(ftruncate(fd, 16 * MIB), 0);
    assert_null(trace_ring_reader_open(fd, &err));
    assert_int_equal(err.code, EPROTO);
    close(fd);
}

#define WITH_READER(test) cmocka_unit_test_setup_teardown(test, open_reader, close_reader)

int main(void) {
    const struct CMUnitTest tests[] = {
        WITH_READER(a_slow_reader_gets_the_latest_and_a_count_of_the_rest),
        WITH_READER(a_racing_reader_gets_only_whole_spans),
        WITH_READER(nonsense_is_counted_as_lost),
        WITH_READER(overlapping_work_counts_once_and_while_it_lasts),
        WITH_READER(a_process_is_listed_once_until_its_last_channel_closes),
        cmocka_unit_test(memory_that_could_be_cut_is_refused),
    };
    return cmocka_run_group_tests(tests, open_trace_ring, NULL);
}
