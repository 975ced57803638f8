/* Peers of the real ioserver that lie, stall or die, and an ioserver that does. */
#include <errno.h>
#include <signal.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "shared/ipc/ring.h"
#include "shared/ipc/socket.h"
#include "shared/util.h"
#include "tests/io/rig.h"

enum { MODEL_BYTES = 8 << 20 };

static void start(const char *method) {
    make_model("model", MODEL_BYTES, 1);
    rig_start(ARGUMENTS("--io", method, "model"));
}

static void assert_others_are_served(void) {
    uint32_t count;
    assert_source(0, io_sources(rig.io, &count)->method, 1);
}

static struct channel *connect_raw(void) {
    struct channel *channel = channel_connect(rig.address, &io_protocol, &error);
    assert_ok(channel);
    return channel;
}

static void send_request(struct channel *channel, struct io_request request) {
    assert_ok(channel_send(channel, &request, sizeof request, -1, &error) == 0);
}

static void await_message(struct channel *channel, void *message, size_t size) {
    int count, fd;
    while ((count = channel_receive(channel, message, size, &fd, &error)) == 0)
        assert_true(is_readable(channel_poll_fd(channel), PATIENCE_MS));
    assert_ok(count == 1);
    if (fd >= 0) close(fd);
}

static struct io_reply await_reply(struct channel *channel) {
    struct io_reply reply;
    await_message(channel, &reply, sizeof reply);
    return reply;
}

static uint32_t new_raw_region(struct channel *channel, uint64_t size_bytes) {
    send_request(channel, (struct io_request){IO_REGION_NEW, .new_region.size_bytes = size_bytes});
    struct io_reply reply = await_reply(channel);
    assert_false(reply.has_failed);
    return reply.region;
}

TEST(a_request_that_makes_no_sense_fails_alone) {
    static const struct {
        struct io_request request;
        const char *words;
    } cases[] = {
        {{.kind = 99}, "no request of kind 99"},
        {{IO_SOURCE, .source = 1}, "no source 1"},
        {{IO_REGION_FREE, .region = 1}, "no region 1"},
        {{IO_REGION_FREE, .region = UINT32_MAX}, "no region"},
        {{IO_READ, .read = {.source = UINT32_MAX, .size_bytes = 4096}}, "no source"},
        {{IO_READ, .read = {.region = 1, .size_bytes = 4096}}, "no region 1"},
        {{IO_READ, .read = {.size_bytes = 0}}, "out of range"},
        {{IO_READ, .read = {.size_bytes = IO_MAX_READ_BYTES + 4096}}, "out of range"},
        {{IO_READ, .read = {.size_bytes = 512}}, "not aligned"},
        {{IO_READ, .read = {.size_bytes = 4096, .offset = 1}}, "not aligned"},
        {{IO_READ, .read = {.size_bytes = 4096, .at = 1}}, "not aligned"},
        {{IO_READ, .read = {.size_bytes = 4096, .offset = MODEL_BYTES}}, "past its end"},
        {{IO_READ, .read = {.size_bytes = 8192, .offset = UINT64_MAX - 4095}}, "past its end"},
        {{IO_READ, .read = {.size_bytes = 8192, .at = 4096}}, "do not fit"},
        {{IO_READ, .read = {.size_bytes = 8192, .at = UINT64_MAX - 4095}}, "do not fit"},
        {{IO_RING_START, .ring.region = 1}, "no region 1"},
        {{IO_RING_START, .ring.region = 0}, "needs a writable region"},
        {{.kind = IO_RING_STOP}, "no ring"},
        {{IO_GATHER, .gather = {.source = 1}}, "no source 1"},
        {{IO_GATHER, .gather = {.region = 1}}, "no region 1"},
        {{IO_GATHER, .gather.rows = {.row_bytes = 0}}, "out of range"},
        {{IO_GATHER, .gather.rows = {.row_bytes = IO_GATHER_WINDOW_BYTES}}, "out of range"},
        {{IO_GATHER, .gather.rows = {.row_bytes = 90, .n_rows = 1}}, "need a writable region"},
    };
    start("mmap");
    struct io_region others[2]; /* so that region 1 exists, but is another peer's */
    assert_ok(new_region(&others[0], 4096, false) == 0 && new_region(&others[1], 4096, false) == 0);
    struct channel *channel = connect_raw();
    assert_int_equal(new_raw_region(channel, 8192), 0);
    for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
        send_request(channel, cases[i].request);
        struct io_reply reply = await_reply(channel);
        assert_true(reply.has_failed);
        assert_contains(reply.err.text, cases[i].words);
    }
    channel_close(channel);
    assert_others_are_served();
}

enum { N_READS = 200, READ_BYTES = 256 << 10 };

static void send_reads(struct channel *channel, uint32_t region, uint64_t count) {
    for (uint64_t i = 0; i < count; i++)
        send_request(channel, (struct io_request){IO_READ, .read = {.region = region,
                                                                    .at = i * READ_BYTES,
                                                                    .size_bytes = READ_BYTES}});
}

TEST(a_region_is_freed_only_after_its_reads) {
    start("direct");
    struct channel *channel = connect_raw();
    uint32_t region = new_raw_region(channel, (uint64_t)N_READS * READ_BYTES);
    send_reads(channel, region, N_READS);
    send_request(channel, (struct io_request){IO_REGION_FREE, .region = region});
    send_request(channel, (struct io_request){IO_REGION_FREE, .region = region});
    send_reads(channel, region, 1);
    int n_read = 0, n_refused = 0;
    for (int i = 0; i < N_READS + 3; i++) {
        struct io_reply reply = await_reply(channel);
        if (reply.has_failed)
            n_refused++;
        else if (reply.kind == IO_READ)
            n_read++;
        else
            assert_int_equal(n_read, N_READS);
    }
    assert_int_equal(n_refused, 2);
    channel_close(channel);
}

enum { N_BUSY_REGIONS = 4 };

/* Leaves reads and reservations under way. */
static struct channel *connect_busy_peer(void) {
    struct channel *channel = connect_raw();
    uint32_t region = new_raw_region(channel, (uint64_t)N_READS * READ_BYTES);
    for (int i = 0; i < N_BUSY_REGIONS; i++)
        send_request(channel,
                     (struct io_request){IO_REGION_NEW, .new_region.size_bytes = 64 * MIB});
    send_reads(channel, region, N_READS);
    return channel;
}

static bool holds_only(int n_descriptors) {
    return count_descriptors(rig.server) == n_descriptors &&
           rig_count_mappings("/dev/shm/ntx-") + rig_count_mappings("ntx-region") == 0 &&
           rig_count_mappings("ntx-channel") == 1;
}

TEST(a_peer_that_dies_at_work_leaves_nothing_behind) {
    for (const char *const *method = ARGUMENTS("direct", "buffered"); *method; method++) {
        start(*method);
        int n_descriptors = count_descriptors(rig.server);
        for (int i = 0; i < 5; i++) {
            pid_t peer = fork_child();
            if (peer == 0 && connect_busy_peer()) raise(SIGKILL);
            assert_int_equal(await_exit(peer), 128 + SIGKILL);
        }
        assert_others_are_served();
        for (int ms = 0; ms < PATIENCE_MS && !holds_only(n_descriptors); ms += 20) usleep(20000);
        assert_true(holds_only(n_descriptors));
        rig_stop();
    }
}

TEST(stopping_under_load_is_clean) {
    start("direct");
    struct channel *channel = connect_busy_peer();
    rig_stop();
    channel_close(channel);
}

static void assert_dropped(struct channel *channel, const char *words) {
    assert_true(is_readable(channel_socket(channel), PATIENCE_MS));
    assert_contains(rig_log(), words);
    channel_close(channel);
    assert_others_are_served();
}

TEST(a_peer_that_stops_reading_is_dropped) {
    start("buffered");
    struct channel *channel = connect_raw();
    for (int i = 0; i < CHANNEL_SLOTS; i++)
        send_request(channel, (struct io_request){.kind = IO_SOURCE});
    while (channel_send(channel, &(uint32_t){IO_SOURCE}, 4, -1, &error) < 0) usleep(1000);
    assert_dropped(channel, "stopped reading");
}

TEST(a_peer_that_sends_a_descriptor_is_dropped) {
    start("buffered");
    struct channel *channel = connect_raw();
    assert_ok(channel_send(channel, &(uint32_t){IO_DESCRIBE}, 4, STDERR_FILENO, &error) == 0);
    assert_dropped(channel, "unwanted descriptor");
}

/* Changes a word of the two rings, which lie before the arena, while reads are under way. */
static void check_nonsense(size_t at, const char *words) {
    struct channel *channel = connect_busy_peer();
    assert_int_equal(kill(rig.server, SIGSTOP), 0);
    assert_int_equal(waitpid(rig.server, NULL, WUNTRACED), rig.server);
    send_request(channel, (struct io_request){.kind = IO_SOURCE});
    uint8_t *rings =
        (uint8_t *)channel_arena(channel) - round_up(2 * sizeof(struct ring_memory), 4096);
    *(volatile uint32_t *)(rings + at) = 0x5eadbeef;
    assert_int_equal(kill(rig.server, SIGCONT), 0);
    while (!strstr(rig_log(), words)) usleep(1000);
    channel_close(channel);
    assert_others_are_served();
}

TEST(a_peer_that_writes_nonsense_into_its_rings_is_dropped) {
    enum { N_SENT_BEFORE = 1 + N_BUSY_REGIONS + N_READS };
    start("buffered");
    check_nonsense(offsetof(struct ring_memory, tail), "messages in a ring of 256");
    check_nonsense(offsetof(struct ring_memory, slots[N_SENT_BEFORE].size), "in a slot of 1280");
    check_nonsense(sizeof(struct ring_memory) + offsetof(struct ring_memory, head),
                   "stopped reading");
}

TEST(polling_keeps_its_time_limit_and_a_dead_ioserver_is_an_error) {
    start("buffered");
    struct io_region region;
    assert_ok(new_region(&region, MODEL_BYTES, false) == 0);
    kill(rig.server, SIGSTOP);
    assert_int_equal(waitpid(rig.server, NULL, WUNTRACED), rig.server);
    struct io_read read = {.size_bytes = MODEL_BYTES, .region = &region};
    assert_ok(io_submit(rig.io, &read, &error) == 0);
    assert_ok(io_poll(rig.io, 0, &error) == 0);
    uint64_t start_ns = now_ns();
    assert_ok(io_poll(rig.io, 20000, &error) == 0);
    assert_true(now_ns() - start_ns >= 20000000);
    assert_false(read.is_done);

    kill(rig.server, SIGKILL);
    assert_error(io_wait(rig.io, &read, &error) < 0, EPIPE, "ntx-ioserver (process");
    io_region_free(rig.io, &region);
    assert_error(new_region(&region, IO_ALIGN, false) < 0, EPIPE, "has gone");
    assert_int_equal(rig_await_exit(), 128 + SIGKILL);
}

TEST(an_idle_client_notices_a_dead_ioserver_too) {
    start("buffered");
    kill(rig.server, SIGKILL);
    rig_await_exit();
    assert_error(io_poll(rig.io, 0, &error) < 0, EPIPE, "has gone");
}

static void assert_lie_is_caught(struct io_reply lie, const char *words) {
    int listener = socket_listen("socket", &error);
    pid_t liar = fork_child();
    if (liar == 0) {
        assert_true(is_readable(listener, PATIENCE_MS));
        struct channel *channel = channel_offer(accept(listener, NULL, NULL), &io_protocol, &error);
        struct io_request request;
        await_message(channel, &request, sizeof request);
        _exit(channel_send(channel, &lie, sizeof lie, -1, &error));
    }
    close(listener);
    assert_error(!io_connect("socket", &error), EPROTO, words);
    assert_int_equal(await_exit(liar), 0);
}

TEST(a_client_checks_what_it_is_told) {
    assert_lie_is_caught((struct io_reply){.kind = IO_READ, .id = 0}, "was not made");
    assert_lie_is_caught((struct io_reply){.kind = 0, .id = 1}, "was not made");
    assert_lie_is_caught((struct io_reply){.kind = IO_DESCRIBE, .id = UINT32_MAX}, "was not made");
    assert_lie_is_caught((struct io_reply){IO_DESCRIBE, .server.n_sources = 257}, "257 sources");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RIG_TEST(a_request_that_makes_no_sense_fails_alone),
        RIG_TEST(a_region_is_freed_only_after_its_reads),
        RIG_TEST(a_peer_that_dies_at_work_leaves_nothing_behind),
        RIG_TEST(stopping_under_load_is_clean),
        RIG_TEST(a_peer_that_stops_reading_is_dropped),
        RIG_TEST(a_peer_that_sends_a_descriptor_is_dropped),
        RIG_TEST(a_peer_that_writes_nonsense_into_its_rings_is_dropped),
        RIG_TEST(polling_keeps_its_time_limit_and_a_dead_ioserver_is_an_error),
        RIG_TEST(an_idle_client_notices_a_dead_ioserver_too),
        RIG_TEST(a_client_checks_what_it_is_told),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
