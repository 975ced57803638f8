/* The probe of storage, on a drive with a clock of its own. The linker wraps the client's calls. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "gpuworker/weights/ceilings.h"

enum { STEADY_GB_S = 3, BURST_GB_S = 8 };

static struct drive {
    struct io_source source;
    uint64_t burst_bytes, read_bytes, time_ns;
} drive;

/* NOLINTBEGIN: the linker's names */
__typeof__(now_ns) __wrap_now_ns;
__typeof__(io_sources) __wrap_io_sources;
__typeof__(io_regions_new) __wrap_io_regions_new;
__typeof__(io_region_free) __wrap_io_region_free;
__typeof__(io_submit) __wrap_io_submit;
__typeof__(io_wait) __wrap_io_wait;

uint64_t __wrap_now_ns(void) {
    return drive.time_ns;
}

const struct io_source *__wrap_io_sources(const struct io_client *io, uint32_t *count) {
    (void)io;
    *count = 1;
    return &drive.source;
}

int __wrap_io_regions_new(struct io_client *io, struct io_region *const *regions, size_t count,
                          bool writable, struct err *err) {
    (void)io, (void)writable, (void)err;
    for (size_t i = 0; i < count; i++) regions[i]->data = xcalloc(1, regions[i]->size_bytes);
    return 0;
}

void __wrap_io_region_free(struct io_client *io, struct io_region *region) {
    (void)io;
    free(region->data);
}

int __wrap_io_submit(struct io_client *io, struct io_read *read, struct err *err) {
    (void)io, (void)err;
    read->region->data[read->at] = 1;
    return 0;
}

int __wrap_io_wait(struct io_client *io, const struct io_read *read, struct err *err) {
    (void)io, (void)err;
    drive.read_bytes += read->size_bytes;
    drive.time_ns +=
        read->size_bytes / (drive.read_bytes <= drive.burst_bytes ? BURST_GB_S : STEADY_GB_S);
    return 0;
}
/* NOLINTEND */

static double probe(uint64_t source_bytes, uint64_t burst_bytes) {
    drive = (struct drive){.source.size_bytes = source_bytes, .burst_bytes = burst_bytes};
    double gb_s;
    assert_int_equal(ceiling_probe_storage(NULL, &(struct model){0}, &gb_s, &(struct err){0}), 0);
    return gb_s;
}

static void a_burst_at_the_start_is_not_taken_for_the_rate(void **state) {
    (void)state;
    assert_float_equal(probe(64 * GIB, 800 * MIB), STEADY_GB_S, 0.01); /* the time ends it */
    assert_float_equal(probe(12 * GIB, 300 * MIB), STEADY_GB_S, 0.01); /* the bytes do */
}

static void a_small_source_is_timed_from_a_small_part(void **state) {
    (void)state;
    assert_float_equal(probe(64 * MIB, 0), STEADY_GB_S, 0.01);
    assert_int_equal(drive.read_bytes, CEILING_PROBE_BYTES);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_burst_at_the_start_is_not_taken_for_the_rate),
        cmocka_unit_test(a_small_source_is_timed_from_a_small_part),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
