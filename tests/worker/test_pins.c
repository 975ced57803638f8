/* Pinned memory that is limited in total, by the driver as under WSL2, or by --pin-limit. */
#include "gpuworker/backend/memory.h"

#include <errno.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cmocka.h>

#include "shared/util.h"

enum { N_RANGES = 4, N_BUFFERS = 2 };

/* Each byte stands for a range, and holds how many MiB of it are pinned. */
static uint8_t ranges[N_RANGES], buffers[N_BUFFERS];
static uint64_t driver_limit_bytes;

static uint64_t pinned_bytes(void) {
    uint64_t total = 0;
    for (int i = 0; i < N_RANGES; i++) total += ranges[i] * MIB;
    for (int i = 0; i < N_BUFFERS; i++) total += buffers[i] * MIB;
    return total;
}

static int pin(struct backend *b, const void *host, size_t size, bool is_written, struct err *err) {
    (void)is_written;
    if (pinned_bytes() + size > driver_limit_bytes) return err_set(err, ENOMEM, "driver says no");
    *(uint8_t *)host = (uint8_t)(size / MIB);
    assert_true(pinned_bytes() <= b->pins.limit_bytes);
    return 0;
}

static void unpin(struct backend *b, const void *host) {
    (void)b;
    assert_true(*(const uint8_t *)host > 0);
    *(uint8_t *)host = 0;
}

static void *host_alloc(struct backend *b, size_t size, struct err *err) {
    uint8_t *host = &buffers[buffers[0] > 0];
    return pin(b, host, size, true, err) < 0 ? NULL : host;
}

static void host_free(struct backend *b, void *host) {
    unpin(b, host);
}

static void check_5_mib(uint64_t limit_bytes, const char *cause) {
    static const struct backend_ops ops = {
        .pin = pin, .unpin = unpin, .host_alloc = host_alloc, .host_free = host_free};
    struct backend b = {.ops = &ops, .pins.limit_bytes = limit_bytes};
    struct err err;
    int log = memfd_create("log", 0), real_stderr = dup(STDERR_FILENO);
    dup2(log, STDERR_FILENO);
    for (int i = 0; i < N_RANGES; i++) memory_pin(&b, &ranges[i], i < 3 ? 2 * MIB : MIB, false);
    assert_memory_equal(ranges, ((uint8_t[]){2, 2, 0, 1}), N_RANGES);
    void *buffer = memory_host_alloc(&b, 2 * MIB, &err);
    dup2(real_stderr, STDERR_FILENO);
    assert_non_null(buffer);
    assert_memory_equal(ranges, ((uint8_t[]){2, 0, 0, 0}), N_RANGES);

    char said[512] = {0};
    assert_true(pread(log, said, sizeof said - 1, 0) > 0);
    assert_non_null(strstr(said, cause));
    assert_string_equal(strchr(said, '\n'), "\n");

    assert_null(memory_host_alloc(&b, 4 * MIB, &err));
    assert_non_null(strstr(err.text, "6.0 MiB"));
    assert_non_null(strstr(err.text, cause));

    memory_host_free(&b, buffer);
    memory_pin(&b, &ranges[2], 5 * MIB, false);
    assert_int_equal(ranges[2], 5);
    for (int i = 0; i < N_RANGES; i++) memory_unpin(&b, &ranges[i]);
    assert_int_equal(pinned_bytes(), 0);
    close(log);
    close(real_stderr);
}

static void buffers_come_first_when_the_driver_refuses(void **state) {
    (void)state;
    driver_limit_bytes = 5 * MIB;
    check_5_mib(UINT64_MAX, "driver says no");
}

static void buffers_come_first_under_the_limit(void **state) {
    (void)state;
    driver_limit_bytes = UINT64_MAX;
    check_5_mib(5 * MIB, "--pin-limit");
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(buffers_come_first_when_the_driver_refuses),
                                       cmocka_unit_test(buffers_come_first_under_the_limit)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
