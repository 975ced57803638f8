/* Reading files and block devices, through the worker's client and the real ioserver. */
#include <errno.h>
#include <fcntl.h>
#include <linux/loop.h>
#include <linux/magic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "ioserver/page_cache.h"
#include "shared/util.h"
#include "tests/io/forbid.h"
#include "tests/io/rig.h"

enum { MODEL_BYTES = 9 * IO_MAX_READ_BYTES / 2 + 123 };

static bool has_drive(void) {
    struct statfs system;
    int fd = open("probe", O_RDWR | O_CREAT | O_DIRECT | O_CLOEXEC, 0600);
    bool result = fd >= 0 && fstatfs(fd, &system) == 0 && system.f_type != TMPFS_MAGIC;
    close(fd);
    return result;
}

static void need_drive(void) {
    skip_unless(has_drive(), "the build folder does not allow O_DIRECT");
}

static void with_each_method(void (*check)(const char *method)) {
    check("buffered");
    check("mmap");
    need_drive();
    check("direct");
    rig.prepare = forbid_io_uring;
    check("direct");
}

static void check_sizes(const char *method) {
    static const char *const names[] = {"a", "b", "c", "d", "e"};
    static const uint64_t sizes[] = {1, IO_ALIGN - 1, IO_ALIGN, IO_MAX_READ_BYTES + 1, MODEL_BYTES};
    for (uint32_t i = 0; i < ARRAY_SIZE(sizes); i++) make_model(names[i], sizes[i], i);
    make_model("empty", 0, 0);
    rig_start(ARGUMENTS("--io", method, "a", "b", "c", "d", "e", "empty"));
    uint32_t count;
    const struct io_source *sources = io_sources(rig.io, &count);
    assert_int_equal(count, 6);
    assert_int_equal(sources[5].size_bytes, 0);
    for (uint32_t i = 0; i < ARRAY_SIZE(sizes); i++) {
        struct stat status;
        assert_int_equal(stat(names[i], &status), 0);
        assert_string_equal(sources[i].name, names[i]);
        assert_int_equal(sources[i].inode, status.st_ino);
        assert_int_equal(sources[i].size_bytes, sizes[i]);
        assert_source(i, method, i);
    }
    rig_stop();
}

TEST(every_shard_arrives_whole_wherever_it_ends) {
    with_each_method(check_sizes);
}

static void check_many_reads(const char *method) {
    enum { N_READS = 4 * IO_MAX_IN_FLIGHT, STRIDE = 4 * IO_ALIGN };
    static struct io_read reads[N_READS];
    static const uint8_t untouched[IO_ALIGN];
    make_model("model", MODEL_BYTES, 1);
    rig_start(ARGUMENTS("--io", method, "model"));
    struct io_region region;
    assert_ok(new_region(&region, (size_t)N_READS * STRIDE, false) == 0);
    uint64_t total = 0;
    for (uint64_t i = 0; i < N_READS; i++) {
        reads[i] = (struct io_read){.offset = i * 7919 % 2000 * IO_ALIGN,
                                    .size_bytes = i % 4 * IO_ALIGN,
                                    .region = &region,
                                    .at = i * STRIDE,
                                    .bypass_cache = i % 5 == 0};
        assert_ok(io_submit(rig.io, &reads[i], &error) == 0);
        total += reads[i].size_bytes;
    }
    for (const struct io_read *read = reads; read < reads + N_READS; read++) {
        assert_ok(io_wait(rig.io, read, &error) == 0);
        assert_model_bytes(region.data + read->at, read->offset, read->size_bytes, 1);
        assert_memory_equal(region.data + read->at + read->size_bytes, untouched, IO_ALIGN);
    }
    assert_int_equal(io_read_bytes(rig.io), total);
    io_region_free(rig.io, &region);
    rig_stop();
}

TEST(more_reads_than_the_ring_holds_each_land_in_their_place) {
    with_each_method(check_many_reads);
}

/* The last of them ends the file. */
static void gather_and_compare(uint32_t row_bytes, uint32_t n_rows) {
    struct io_gather gather = {MODEL_BYTES % row_bytes, row_bytes, n_rows};
    struct io_region region;
    assert_ok(new_region(&region, round_up(io_gather_row_at(&gather, n_rows), IO_ALIGN), true) ==
              0);
    uint32_t *list = io_gather_list(region.data), n_all = MODEL_BYTES / row_bytes;
    for (uint32_t i = 0; i < n_rows; i++) list[i] = n_all - 1 - (n_rows - 1 - i) * 7919 % n_all;
    struct io_read read = {.region = &region};
    assert_ok(io_submit_gather(rig.io, &read, &gather, &error) == 0);
    assert_ok(io_wait(rig.io, &read, &error) == 0);

    int fd = open("copy", O_RDONLY | O_CLOEXEC);
    uint8_t *expected = xcalloc(1, row_bytes);
    for (uint32_t i = 0; i < n_rows; i++) {
        off_t offset = (off_t)(gather.offset + (uint64_t)list[i] * row_bytes);
        assert_int_equal(pread(fd, expected, row_bytes, offset), row_bytes);
        assert_memory_equal(region.data + io_gather_row_at(&gather, i), expected, row_bytes);
    }
    free(expected);
    close(fd);
    io_region_free(rig.io, &region);
}

/* Of one row of 90 bytes. */
static int gather_now(uint32_t number) {
    struct io_region region;
    assert_ok(new_region(&region, IO_GATHER_WINDOW_BYTES + IO_ALIGN, true) == 0);
    *io_gather_list(region.data) = number;
    struct io_gather gather = {0, 90, 1};
    struct io_read read = {.region = &region};
    assert_ok(io_submit_gather(rig.io, &read, &gather, &error) == 0);
    int result = io_wait(rig.io, &read, &error);
    io_region_free(rig.io, &region);
    return result;
}

static void check_gathering(const char *method) {
    make_model("model", MODEL_BYTES, 1);
    make_model("copy", MODEL_BYTES, 1);
    int fd = open("model", O_RDONLY | O_CLOEXEC);
    fdatasync(fd);
    posix_fadvise(fd, MODEL_BYTES / 2, 0, POSIX_FADV_DONTNEED); /* so that half are misses */
    close(fd);
    rig_start(ARGUMENTS("--io", method, "model"));
    gather_and_compare(90, 9001); /* enough for threads, which meet the misses */
    gather_and_compare(90, 9001);
    gather_and_compare(90, 2000);
    gather_and_compare(3 * IO_ALIGN + 1, 100);
    gather_and_compare(IO_GATHER_WINDOW_BYTES - IO_ALIGN, 3);
    assert_error(gather_now(MODEL_BYTES / 90) < 0, EINVAL, "past its end");
    rig_stop();

    rig_start(ARGUMENTS("--io", method, "model"));
    make_model("model", MODEL_BYTES, 2);
    assert_error(gather_now(0) < 0, ESTALE, "model was changed while in use");
    rig_stop();
}

TEST(rows_of_any_size_are_gathered_from_an_unchanged_file) {
    with_each_method(check_gathering);
}

static void check_far_offsets(const char *method) {
    int fd = open("model", O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
    assert_int_equal(pwrite(fd, "far", 3, 5 * GIB), 3);
    close(fd);
    rig_start(ARGUMENTS("--io", method, "model"));
    struct io_region region;
    assert_ok(new_region(&region, IO_ALIGN, false) == 0);
    assert_ok(read_now(&region, 0, 5 * GIB, IO_ALIGN) == 0);
    assert_memory_equal(region.data, "far", 3);
    io_region_free(rig.io, &region);
    rig_stop();
}

TEST(offsets_have_64_bits) {
    with_each_method(check_far_offsets);
}

static void check_damage(const char *method, void (*damage)(void), const char *words) {
    make_model("model", MODEL_BYTES, 1);
    rig_start(ARGUMENTS("--io", method, "model"));
    struct io_region region;
    assert_ok(new_region(&region, round_up(MODEL_BYTES, IO_ALIGN), false) == 0);
    assert_ok(read_now(&region, 0, 0, region.size_bytes) == 0);
    damage();
    assert_error(read_now(&region, 0, 0, region.size_bytes) < 0, ESTALE, words);
    error = (struct err){0};
    assert_error(io_poll(rig.io, 0, &error) < 0, ESTALE, words);
    io_region_free(rig.io, &region);
    rig_stop();
}

static void cut_to_nothing(void) {
    assert_int_equal(truncate("model", 0), 0);
}

static void cut_last_byte(void) {
    assert_int_equal(truncate("model", MODEL_BYTES - 1), 0);
}

static void overwrite_first_byte(void) {
    int fd = open("model", O_WRONLY | O_CLOEXEC);
    assert_int_equal(write(fd, "x", 1), 1);
    close(fd);
}

static void overwrite_and_put_the_time_back(void) {
    make_model("model", MODEL_BYTES, 2);
}

static void check_all_damage(const char *method) {
    check_damage(method, cut_to_nothing, "model was cut short while in use");
    check_damage(method, cut_last_byte, "model was cut short while in use");
    check_damage(method, overwrite_first_byte, "model was changed while in use");
    check_damage(method, overwrite_and_put_the_time_back, "model was changed while in use");
}

TEST(a_file_that_is_cut_or_overwritten_gives_an_error) {
    with_each_method(check_all_damage);
}

static void check_replacing(const char *method) {
    make_model("model", MODEL_BYTES, 1);
    make_model("newer", MODEL_BYTES, 2);
    rig_start(ARGUMENTS("--io", method, "model"));
    assert_int_equal(rename("newer", "model"), 0);
    assert_source(0, method, 1);
    rig_stop();
}

TEST(a_file_that_is_replaced_by_renaming_goes_on_as_it_was) {
    with_each_method(check_replacing);
}

static void check_block_device(const char *method) {
    enum { DEVICE_BYTES = 3 * IO_MAX_READ_BYTES + 512 };
    make_model("image", DEVICE_BYTES, 3);
    int control = open("/dev/loop-control", O_RDWR | O_CLOEXEC);
    char path[32];
    snprintf(path, sizeof path, "/dev/loop%d", ioctl(control, LOOP_CTL_GET_FREE));
    int device = open(path, O_RDONLY | O_CLOEXEC), image = open("image", O_RDONLY | O_CLOEXEC);
    struct loop_config config = {.fd = image,
                                 .info.lo_flags = LO_FLAGS_AUTOCLEAR | LO_FLAGS_READ_ONLY};
    bool is_attached = ioctl(device, LOOP_CONFIGURE, &config) == 0;
    close(image);
    close(control);
    skip_unless(is_attached, "no loop device can be had");

    rig_start(ARGUMENTS("--io", method, path));
    uint32_t count;
    assert_int_equal(io_sources(rig.io, &count)->size_bytes, DEVICE_BYTES);
    assert_source(0, method, 3);
    rig_stop();
    close(device);
}

TEST(a_block_device_is_a_source) {
    with_each_method(check_block_device);
}

/* Leaves the first `kept_bytes` of the file in the page cache. */
static void evict(const char *path, uint64_t kept_bytes) {
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    assert_int_equal(fdatasync(fd), 0);
    assert_int_equal(posix_fadvise(fd, (off_t)kept_bytes, 0, POSIX_FADV_DONTNEED), 0);
    close(fd);
}

static double cached_share(const char *path) {
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    double share = page_cache_share(fd, MODEL_BYTES);
    close(fd);
    return share;
}

TEST(auto_uses_the_page_cache_only_for_a_file_that_is_there) {
    need_drive();
    make_model("warm", MODEL_BYTES, 1);
    make_model("cold", MODEL_BYTES, 2);
    evict("cold", IO_MAX_READ_BYTES);
    rig_start(ARGUMENTS("-v", "warm", "cold"));
    assert_source(0, "buffered", 1);
    assert_source(1, "direct", 2);
    assert_contains(rig_log(), "ntx: 100% of warm is in the page cache");
    assert_true(cached_share("cold") < 0.5);
}

static bool forbid_mincore(void) {
    return forbid_call(SYS_mincore, EPERM);
}

TEST(a_cached_file_is_noticed_without_mincore) {
    need_drive();
    make_model("warm", MODEL_BYTES, 1);
    rig.prepare = forbid_mincore;
    rig_start(ARGUMENTS("warm"));
    assert_source(0, "buffered", 1);
}

TEST(the_page_cache_is_judged_rightly_for_another_users_file) {
    need_drive();
    skip_unless(geteuid() == 0, "only root can act as two users");
    make_model("warm", MODEL_BYTES, 1);
    make_model("cold", MODEL_BYTES, 2);
    evict("cold", 0);
    assert_int_equal(chmod(".", 0755) | chmod("warm", 0644) | chmod("cold", 0644), 0);
    pid_t child = fork_child();
    if (child == 0) _exit(become_nobody() && cached_share("cold") < 0.5 ? 0 : 1);
    assert_int_equal(await_exit(child), 0);
}

TEST(bypassing_the_cache_leaves_it_empty) {
    need_drive();
    make_model("model", MODEL_BYTES, 1);
    evict("model", 0);
    rig_start(ARGUMENTS("--io", "buffered", "model"));
    struct io_region region;
    assert_ok(new_region(&region, round_up(MODEL_BYTES, IO_ALIGN), false) == 0);
    struct io_read read = {
        .size_bytes = region.size_bytes, .region = &region, .bypass_cache = true};
    assert_ok(io_submit(rig.io, &read, &error) == 0 && io_wait(rig.io, &read, &error) == 0);
    assert_model_bytes(region.data, 0, MODEL_BYTES, 1);
    assert_true(cached_share("model") < 0.5);
    io_region_free(rig.io, &region);
}

static void check_fallback(bool (*prepare)(void), const char *wanted, const char *got,
                           const char *words) {
    make_model("a", MODEL_BYTES, 1);
    make_model("b", 10, 2);
    rig.prepare = prepare;
    rig_start(ARGUMENTS("--io", wanted, "a", "b"));
    assert_source(0, got, 1);
    assert_source(1, got, 2);
    assert_contains(rig_log(), words);
    assert_int_equal(rig_log_lines(), *words ? 1 : 0);
    rig_stop();
}

TEST(io_uring_forbidden_is_said_once_and_only_if_it_matters) {
    check_fallback(forbid_io_uring, "auto", "buffered", "");
    need_drive();
    check_fallback(forbid_io_uring, "direct", "direct", "io_uring is not available (Operation not");
}

TEST(o_direct_refused_is_said_once) {
    check_fallback(forbid_o_direct, "direct", "buffered", "a does not allow O_DIRECT");
}

static bool forbid_copying_from_mappings(void) {
    return forbid_call(SYS_process_vm_readv, EPERM);
}

TEST(mmap_refused_is_said_once) {
    check_fallback(forbid_copying_from_mappings, "mmap", "buffered", "a does not allow mmap");
}

static bool put_model_on_tmpfs(void) {
    mkdir("memory", 0700);
    if (!enter_private_mounts() || mount("none", "memory", "tmpfs", 0, NULL) < 0) return false;
    make_model("memory/model", MODEL_BYTES, 1);
    return true;
}

TEST(tmpfs_is_a_fallback_only_when_direct_was_asked_for) {
    rig.prepare = put_model_on_tmpfs;
    rig_start(ARGUMENTS("memory/model"));
    assert_source(0, "buffered", 1);
    assert_string_equal(rig_log(), "");
    rig_stop();
    rig_start(ARGUMENTS("--io", "direct", "memory/model"));
    assert_source(0, "buffered", 1);
    assert_contains(rig_log(), "does not allow O_DIRECT");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RIG_TEST(every_shard_arrives_whole_wherever_it_ends),
        RIG_TEST(more_reads_than_the_ring_holds_each_land_in_their_place),
        RIG_TEST(rows_of_any_size_are_gathered_from_an_unchanged_file),
        RIG_TEST(offsets_have_64_bits),
        RIG_TEST(a_file_that_is_cut_or_overwritten_gives_an_error),
        RIG_TEST(a_file_that_is_replaced_by_renaming_goes_on_as_it_was),
        RIG_TEST(a_block_device_is_a_source),
        RIG_TEST(auto_uses_the_page_cache_only_for_a_file_that_is_there),
        RIG_TEST(a_cached_file_is_noticed_without_mincore),
        RIG_TEST(the_page_cache_is_judged_rightly_for_another_users_file),
        RIG_TEST(bypassing_the_cache_leaves_it_empty),
        RIG_TEST(io_uring_forbidden_is_said_once_and_only_if_it_matters),
        RIG_TEST(o_direct_refused_is_said_once),
        RIG_TEST(mmap_refused_is_said_once),
        RIG_TEST(tmpfs_is_a_fallback_only_when_direct_was_asked_for),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
