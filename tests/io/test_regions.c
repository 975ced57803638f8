/* Reserving and freeing shared memory, through the worker's client and the real ioserver. */
#include <errno.h>
#include <glob.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <unistd.h>

#include "shared/util.h"
#include "tests/io/rig.h"

enum { MODEL_BYTES = 20 << 20, MAX_BATCH = 1500 };

#define POSIX_SHM "/dev/shm/ntx-"
#define MEMFD "memfd:ntx-region"

static struct io_region regions[MAX_BATCH];

static void start(bool (*prepare)(void)) {
    make_model("model", MODEL_BYTES, 1);
    rig.prepare = prepare;
    rig_start(ARGUMENTS("model"));
}

static int new_batch(size_t count, size_t size_bytes) {
    struct io_region *list[MAX_BATCH];
    for (size_t i = 0; i < count; i++) {
        regions[i].size_bytes = size_bytes;
        list[i] = &regions[i];
    }
    return io_regions_new(rig.io, list, count, false, &error);
}

static void use_and_free_batch(size_t count) {
    for (struct io_region *region = regions; region < regions + count; region++) {
        assert_ok(read_now(region, 0, IO_ALIGN, region->size_bytes) == 0);
        assert_model_bytes(region->data, IO_ALIGN, region->size_bytes, 1);
        io_region_free(rig.io, region);
        assert_null(region->data);
    }
    assert_int_equal(rig_count_mappings(POSIX_SHM) + rig_count_mappings(MEMFD), 0);
}

static bool can_write(const struct io_region *region) {
    return mprotect(region->data, region->size_bytes, PROT_READ | PROT_WRITE) == 0;
}

TEST(a_region_is_nameless_posix_shm_and_read_only) {
    start(NULL);
    assert_ok(new_batch(1, 16 * MIB + IO_ALIGN) == 0);
    assert_int_equal(rig_count_mappings(POSIX_SHM), 1);
    assert_false(can_write(&regions[0]));

    char pattern[64];
    snprintf(pattern, sizeof pattern, POSIX_SHM "%d-*", rig.server);
    glob_t names;
    assert_int_equal(glob(pattern, 0, NULL, &names), GLOB_NOMATCH);
    use_and_free_batch(1);
    io_region_free(rig.io, &regions[0]);
}

TEST(a_writable_region_is_a_memfd) {
    start(NULL);
    assert_ok(new_region(&regions[0], IO_ALIGN, true) == 0);
    regions[0].data[0] = 1;
    assert_int_equal(rig_count_mappings(MEMFD), 1);
    use_and_free_batch(1);
    assert_string_equal(rig_log(), "");
}

static bool forbid_huge_pages(void) {
    return prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0) == 0;
}

TEST(every_page_exists_before_the_first_read_with_or_without_huge_pages) {
    enum { N_PAGES = 4500 };
    for (int i = 0; i < 2; i++) {
        start(i ? forbid_huge_pages : NULL);
        assert_ok(new_batch(1, (size_t)N_PAGES * IO_ALIGN) == 0);
        unsigned char is_there[N_PAGES];
        assert_int_equal(mincore(regions[0].data, regions[0].size_bytes, is_there), 0);
        for (size_t page = 0; page < regions[0].size_bytes / getpagesize(); page++)
            assert_true(is_there[page] & 1);
        use_and_free_batch(1);
        rig_stop();
    }
}

static bool allow_few_descriptors(void) {
    return setrlimit(RLIMIT_NOFILE, &(struct rlimit){128, 128}) == 0;
}

TEST(regions_hold_no_descriptors) {
    start(allow_few_descriptors);
    int n_ours = count_descriptors(getpid());
    assert_ok(new_batch(MAX_BATCH, IO_ALIGN) == 0);
    assert_int_equal(count_descriptors(getpid()), n_ours);
    use_and_free_batch(MAX_BATCH);
}

TEST(a_bad_size_fails_its_whole_batch_and_nothing_else) {
    start(NULL);
    assert_error(new_batch(1, 0) < 0, EINVAL, "region of 0 bytes");
    assert_error(new_batch(1, IO_MAX_REGION_BYTES + IO_ALIGN) < 0, EINVAL, "up to 16.0 GiB");
    struct io_region good = {.size_bytes = IO_ALIGN}, bad = {.size_bytes = IO_ALIGN + 1};
    assert_error(io_regions_new(rig.io, (struct io_region *[]){&good, &bad}, 2, false, &error) < 0,
                 EINVAL, "multiple of 4096");
    assert_null(good.data);
    assert_int_equal(rig_count_mappings(POSIX_SHM), 0);
    assert_source(0, "buffered", 1);
}

static bool shrink_dev_shm(void) {
    return enter_private_mounts() && mount("none", "/dev/shm", "tmpfs", 0, "size=64m") == 0;
}

TEST(a_small_dev_shm_spills_into_sealed_memfds_and_says_so_once) {
    enum { COUNT = 8 };
    start(shrink_dev_shm);
    assert_ok(new_batch(COUNT, 16 * MIB) == 0);
    assert_in_range(rig_count_mappings(POSIX_SHM), 1, 3);
    assert_in_range(rig_count_mappings(MEMFD), 5, 7);
    for (int i = 0; i < COUNT; i++) assert_false(can_write(&regions[i]));
    assert_contains(rig_log(), "/dev/shm is too small (64.0 MiB); using memfd");
    assert_int_equal(rig_log_lines(), 1);
    use_and_free_batch(COUNT);
}

static bool lock_dev_shm(void) {
    return enter_private_mounts() && mount("none", "/dev/shm", "tmpfs", MS_RDONLY, NULL) == 0;
}

TEST(an_unusable_dev_shm_is_no_obstacle) {
    start(lock_dev_shm);
    assert_source(0, "buffered", 1);
    assert_contains(rig_log(), "cannot use /dev/shm: Read-only file system; using memfd");
}

static bool pretend_memory_is_short(void) {
    write_text("meminfo", "MemTotal: 999999 kB\nMemAvailable: 102400 kB\n");
    return enter_private_mounts() && mount("meminfo", "/proc/meminfo", NULL, MS_BIND, NULL) == 0;
}

TEST(more_than_the_memory_available_is_refused) {
    start(pretend_memory_is_short);
    assert_int_equal(io_memory_available(rig.io), 100 * MIB);
    assert_error(new_batch(1, 100 * MIB) < 0, ENOMEM, "the machine has only 68.0 MiB left");
    assert_error(new_batch(20, 10 * MIB) < 0, ENOMEM, "200 MiB of memory: only 100 MiB");
    assert_ok(new_batch(2, 10 * MIB) == 0);
    use_and_free_batch(2);
}

static bool limit_file_size(void) {
    return setrlimit(RLIMIT_FSIZE, &(struct rlimit){MIB, MIB}) == 0;
}

TEST(a_limit_on_file_size_is_an_error_not_a_signal) {
    start(limit_file_size);
    assert_error(new_batch(1, 2 * MIB) < 0, EFBIG, "cannot make 2.0 MiB of shared memory");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RIG_TEST(a_region_is_nameless_posix_shm_and_read_only),
        RIG_TEST(a_writable_region_is_a_memfd),
        RIG_TEST(every_page_exists_before_the_first_read_with_or_without_huge_pages),
        RIG_TEST(regions_hold_no_descriptors),
        RIG_TEST(a_bad_size_fails_its_whole_batch_and_nothing_else),
        RIG_TEST(a_small_dev_shm_spills_into_sealed_memfds_and_says_so_once),
        RIG_TEST(an_unusable_dev_shm_is_no_obstacle),
        RIG_TEST(more_than_the_memory_available_is_refused),
        RIG_TEST(a_limit_on_file_size_is_an_error_not_a_signal),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
