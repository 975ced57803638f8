/* What happens when the driver refuses to pin, as it does early under WSL2, and how a device's
 * latencies are told apart. */
#include "gpuworker/weights/transfer.h"

#include <errno.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cmocka.h>

#include "gpuworker/weights/ceilings.h"
#include "shared/util.h"

static uint64_t driver_room_bytes = 3 * MIB;

static int pin(struct backend *b, const void *host, size_t size, struct err *err) {
    (void)b, (void)host;
    if (size > driver_room_bytes) return err_set(err, ENOMEM, "the driver says no");
    driver_room_bytes -= size;
    return 0;
}

static void pins_what_it_may_and_says_so_once(void **state) {
    (void)state;
    struct backend backend = {.ops = &(struct backend_ops){.pin = pin}};
    struct transfers transfers = {.backend = &backend, .pin_limit_bytes = UINT64_MAX};
    struct host_region regions[] = {{.io.size_bytes = 2 * MIB},
                                    {.io.size_bytes = 2 * MIB},
                                    {.io.size_bytes = 2 * MIB},
                                    {.io.size_bytes = MIB}};
    int log = memfd_create("log", 0), real_stderr = dup(STDERR_FILENO);
    dup2(log, STDERR_FILENO);
    for (size_t i = 0; i < ARRAY_SIZE(regions); i++) transfers_pin(&transfers, &regions[i]);
    dup2(real_stderr, STDERR_FILENO);

    assert_true(regions[0].is_pinned && !regions[1].is_pinned && !regions[2].is_pinned &&
                regions[3].is_pinned);
    assert_int_equal(transfers.pinned_bytes, 3 * MIB);
    char said[512] = {0};
    assert_true(pread(log, said, sizeof said - 1, 0) > 0);
    assert_non_null(strstr(said, "the driver says no"));
    assert_string_equal(strchr(said, '\n'), "\n");
}

static int take_us(uint64_t count) {
    for (uint64_t end_ns = now_ns() + 1000 * count; now_ns() < end_ns;) continue;
    return 0;
}

static int slow_move(struct backend *b, void *to, const void *from, size_t size, struct err *err) {
    (void)b, (void)to, (void)from, (void)size, (void)err;
    return take_us(5);
}

static int record(struct backend *b, enum backend_stream stream, struct backend_event *event,
                  struct err *err) {
    (void)b, (void)stream, (void)event, (void)err;
    return 0;
}

static int slow_sync(struct backend *b, struct backend_event *event, struct err *err) {
    (void)b, (void)event, (void)err;
    return take_us(200);
}

static void a_launch_is_timed_without_the_wait_for_it(void **state) {
    (void)state;
    struct backend backend = {
        .ops = &(struct backend_ops){.move = slow_move, .record = record, .sync = slow_sync}};
    struct transfers transfers = {.backend = &backend};
    uint8_t memory[2 * KERN_ALIGN];
    struct rates rates;
    struct err err;
    assert_int_equal(
        ceiling_launches(&transfers, &(struct vram_block){.data = memory}, &rates, &err), 0);
    assert_in_range(1e6 * rates.launch_s, 4, 7);
    assert_in_range(1e6 * rates.round_trip_s, 204, 260);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(pins_what_it_may_and_says_so_once),
        cmocka_unit_test(a_launch_is_timed_without_the_wait_for_it),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
