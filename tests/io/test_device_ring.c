/* The real ioserver serving the ring of io_ring.h, with this process in the device's place. */
#include <errno.h>
#include <signal.h>
#include <time.h>
#include <unistd.h>

#include "ioserver/device_ring.h"
#include "shared/util.h"
#include "tests/io/rig.h"

enum { MODEL_BYTES = 12 << 20, SEED = 1 };

struct device {
    struct io_client *io;
    struct io_ring *ring;
    struct io_region region;
};

static void start_server(const char *method) {
    make_model("model", MODEL_BYTES, SEED);
    rig_start(ARGUMENTS("--io", method, "model"));
}

static struct device open_device(void) {
    struct device d = {io_connect(rig.address, &error), .region.size_bytes = MODEL_BYTES};
    assert_ok(d.io && (d.ring = io_ring_of(d.io, &error)));
    assert_ok(io_regions_new(d.io, &(struct io_region *){&d.region}, 1, false, &error) == 0);
    return d;
}

static void close_device(struct device *d) {
    io_region_free(d->io, &d->region);
    io_close(d->io);
}

/* For that part of the model, to the same place in the region. */
static struct io_ring_request request_for(const struct device *d, uint64_t offset,
                                          uint32_t first_bytes, uint32_t rank) {
    uint64_t second = offset + first_bytes, third = second + IO_ALIGN;
    return (struct io_ring_request){d->region.id,
                                    rank,
                                    {{offset, offset, 0, first_bytes},
                                     {second, second, 0, IO_ALIGN},
                                     {third, third, 0, IO_ALIGN}}};
}

static uint32_t post(const struct device *d, struct io_ring_request request) {
    uint32_t number = d->ring->n_posted + 1;
    d->ring->requests[number % IO_RING_PLACES] = request;
    __atomic_store_n(&d->ring->n_posted, number, __ATOMIC_RELEASE);
    return number;
}

static bool has_ended(const struct device *d, uint32_t number) {
    return __atomic_load_n(&d->ring->ended[number % IO_RING_PLACES], __ATOMIC_ACQUIRE) == number;
}

static bool has_failed(const struct device *d) {
    return __atomic_load_n(&d->ring->has_failed, __ATOMIC_ACQUIRE);
}

static void await_end(const struct device *d, uint32_t number) {
    while (!has_ended(d, number) && !has_failed(d)) usleep(50);
}

TEST(reads_of_any_size_arrive_pass_after_pass) {
    for (const char *const *method = ARGUMENTS("direct", "buffered"); *method; method++) {
        start_server(*method);
        struct device d = open_device();
        d.ring->n_posted = UINT32_MAX - 2; /* the numbers wrap */
        for (uint32_t pass = 0, size = 2 * IO_MAX_READ_BYTES + IO_ALIGN; pass < 2; pass++) {
            assert_ok(io_ring_start(d.io, &error) == 0);
            uint64_t offset = (uint64_t)pass * (size + 2 * IO_ALIGN);
            await_end(&d, post(&d, request_for(&d, offset, pass ? MIB : size, pass)));
            assert_model_bytes(d.region.data + offset, offset, (pass ? MIB : size) + 8192, SEED);
            for (uint32_t i = 0; pass && i < IO_RING_PLACES; i++)
                post(&d, request_for(&d, 0, IO_ALIGN, 0));
            for (uint32_t i = 0; pass && i < IO_RING_PLACES; i++)
                await_end(&d, d.ring->n_posted - i);
            assert_ok(io_ring_stop(d.io, &error) == 0);
        }
        assert_int_equal(io_read_bytes(d.io),
                         2 * IO_MAX_READ_BYTES + MIB + (5 + 3 * IO_RING_PLACES) * IO_ALIGN);
        close_device(&d);
        rig_stop();
    }
}

/* A drive that ends its reads one at a time, when it is told to. */
static struct {
    struct {
        struct ring_read *read;
        uint32_t region, size_bytes;
    } pieces[64];
    uint32_t n_begun, n_ended;
} drive;

static int begin_piece(struct ring_owner *owner, const struct io_request *request,
                       struct ring_read *read, struct err *err) {
    (void)owner, (void)err;
    drive.pieces[drive.n_begun++] =
        (__typeof__(*drive.pieces)){read, request->read.region, request->read.size_bytes};
    return 0;
}

static void on_stopped(struct ring_owner *owner, const struct err *failure) {
    (void)owner;
    assert_null(failure);
}

static void end_pieces(uv_loop_t *loop, uint32_t count) {
    for (; count > 0; count--, drive.n_ended++)
        device_ring_on_read(drive.pieces[drive.n_ended].read,
                            drive.pieces[drive.n_ended].size_bytes, NULL);
    uv_run(loop, UV_RUN_NOWAIT);
}

/* Its region tells its pieces from the others'. */
static uint32_t post_expert(const struct device *d, uint32_t rank) {
    struct io_ring_extent matrix = {.size_bytes = 448 << 10};
    return post(d, (struct io_ring_request){d->ring->n_posted + 1, rank, {matrix, matrix, matrix}});
}

TEST(guesses_go_by_rank_after_what_is_needed_and_can_be_dropped) {
    static struct io_ring memory;
    struct device d = {.ring = &memory};
    struct ring_owner owner = {begin_piece, NULL, on_stopped};
    uv_loop_t loop;
    uv_loop_init(&loop);
    struct device_ring *ring = device_ring_start(&loop, &memory, 0, &owner);

    uint32_t dropped = post_expert(&d, 1), unlikely = post_expert(&d, 9);
    uint32_t likely = post_expert(&d, 2), needed = post_expert(&d, 0);
    memory.dropped[dropped] = dropped;
    end_pieces(&loop, 0);
    assert_true(has_ended(&d, dropped));
    assert_int_equal(drive.n_begun, 3);
    end_pieces(&loop, 2);
    assert_int_equal(drive.n_begun, 3);
    end_pieces(&loop, 1);
    assert_int_equal(drive.n_begun, 4);
    memory.needed[unlikely] = unlikely;
    end_pieces(&loop, 0);
    end_pieces(&loop, 4);
    end_pieces(&loop, 1);
    end_pieces(&loop, 1);

    const uint32_t order[] = {needed,   needed,   needed, likely, unlikely,
                              unlikely, unlikely, likely, likely};
    assert_int_equal(drive.n_begun, ARRAY_SIZE(order));
    for (size_t i = 0; i < ARRAY_SIZE(order); i++)
        assert_int_equal(drive.pieces[i].region, order[i]);
    device_ring_stop(ring, false);
    uv_run(&loop, UV_RUN_DEFAULT);
    assert_int_equal(uv_loop_close(&loop), 0);
}

static uint64_t server_time_ns(void) {
    clockid_t clock;
    struct timespec time;
    assert_ok(clock_getcpuclockid(rig.server, &clock) == 0 && clock_gettime(clock, &time) == 0);
    return timespec_ns(time);
}

TEST(the_ring_is_polled_only_during_a_pass) {
    start_server("buffered");
    struct device d = open_device();
    assert_ok(io_ring_start(d.io, &error) == 0);
    usleep(150000); /* a peer that has been stopped still gets its reads */
    await_end(&d, post(&d, request_for(&d, 0, IO_ALIGN, 0)));
    assert_ok(io_ring_stop(d.io, &error) == 0);

    uint32_t late = post(&d, request_for(&d, 0, IO_ALIGN, 0));
    uint64_t before_ns = server_time_ns();
    usleep(200000);
    assert_in_range(server_time_ns() - before_ns, 0, 1000000);
    assert_false(has_ended(&d, late));
    close_device(&d);
}

TEST(nonsense_costs_only_its_channel) {
    static const struct {
        uint32_t region, n_posted;
        struct io_ring_extent last;
        const char *words;
    } cases[] = {
        {.region = 7, .words = "no region 7"},
        {.last = {.source = 9, .size_bytes = 4096}, .words = "no source 9"},
        {.last = {.size_bytes = 0}, .words = "out of range"},
        {.last = {.offset = 1, .size_bytes = 4096}, .words = "not aligned"},
        {.last = {.offset = UINT64_MAX - 4095, .size_bytes = 8192}, .words = "past its end"},
        {.last = {.at = MODEL_BYTES - IO_MAX_READ_BYTES, .size_bytes = 5 << 20},
         .words = "do not fit"},
        {.n_posted = 0x5eadbeef, .words = "more than 1024 requests"},
    };
    start_server("direct");
    for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
        struct device d = open_device();
        struct io_ring_request request = request_for(&d, 0, MIB, 0);
        request.extents[IO_RING_EXTENTS - 1] = cases[i].last;
        if (cases[i].region) request.region = cases[i].region;
        assert_ok(io_ring_start(d.io, &error) == 0);
        if (cases[i].n_posted)
            d.ring->n_posted = cases[i].n_posted;
        else
            post(&d, request);
        assert_true(is_readable(io_socket(d.io), PATIENCE_MS));
        assert_true(has_failed(&d));
        assert_contains(rig_log(), cases[i].words);
        assert_true(io_ring_stop(d.io, &error) < 0);
        close_device(&d);
    }
    assert_source(0, io_sources(rig.io, &(uint32_t){0})->method, SEED);
    while (rig_count_mappings("/dev/shm/ntx-") + rig_count_mappings("ntx-region")) usleep(1000);
}

TEST(a_failed_read_ends_the_wait_and_is_named) {
    start_server("buffered");
    struct device d = open_device();
    assert_int_equal(truncate("model", MIB), 0);
    assert_ok(io_ring_start(d.io, &error) == 0);
    await_end(&d, post(&d, request_for(&d, 2 * MIB, MIB, 0)));
    assert_true(has_failed(&d));
    assert_true(io_ring_stop(d.io, &error) < 0);
    assert_contains(error.text, "model");
    close_device(&d);
}

TEST(a_dead_ioserver_fails_the_ring) {
    start_server("buffered");
    struct device d = open_device();
    assert_ok(io_ring_start(d.io, &error) == 0);
    kill(rig.server, SIGKILL);
    rig_await_exit();
    while (io_poll(d.io, -1, &error) == 0) continue;
    assert_true(has_failed(&d));
    assert_error(io_ring_stop(d.io, &error) < 0, EPIPE, "has gone");
    close_device(&d);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RIG_TEST(reads_of_any_size_arrive_pass_after_pass),
        RIG_TEST(guesses_go_by_rank_after_what_is_needed_and_can_be_dropped),
        RIG_TEST(the_ring_is_polled_only_during_a_pass),
        RIG_TEST(nonsense_costs_only_its_channel),
        RIG_TEST(a_failed_read_ends_the_wait_and_is_named),
        RIG_TEST(a_dead_ioserver_fails_the_ring),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
