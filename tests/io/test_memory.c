/* The memory available, from made-up /proc and /sys trees in the kernel's formats. */
#include "shared/memory.h"
#include "shared/util.h"
#include "tests/io/check.h"

#define V2_MOUNT "30 24 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
#define V1_UNLIMITED "9223372036854771712"

static void describe_machine(const char *groups, const char *mounts) {
    write_text("proc/meminfo", "MemTotal: 4000 kB\nMemFree: 10 kB\nMemAvailable:   2000 kB\n");
    write_text("proc/self/cgroup", groups);
    write_text("proc/self/mountinfo", mounts);
}

static void assert_room(uint64_t size_bytes, bool is_set_by_cgroup) {
    struct memory_room room = memory_room(".");
    assert_int_equal(room.size_bytes, size_bytes);
    assert_int_equal(room.is_set_by_cgroup, is_set_by_cgroup);
}

TEST(without_a_lower_limit_it_is_mem_available) {
    describe_machine("0::/a\n", V2_MOUNT);
    assert_room(2000 * KIB, false);
    write_text("sys/fs/cgroup/a/memory.max", "max\n");
    assert_room(2000 * KIB, false);
    write_text("sys/fs/cgroup/a/memory.max", "9000000\n");
    assert_room(2000 * KIB, false);
}

TEST(what_zfs_can_give_back_is_room) {
    describe_machine("0::/a\n", V2_MOUNT);
    write_text("proc/spl/kstat/zfs/arcstats", "9 1 0x01 147 39984 5 6\n"
                                              "name              type data\n"
                                              "c_min             4    1000\n"
                                              "c_max             4    90000\n"
                                              "compressed_size   4    7\n"
                                              "size              4    8000\n");
    assert_room(2000 * KIB + 7000, false);
    write_text("sys/fs/cgroup/a/memory.max", "900\n");
    assert_room(900, true);
}

TEST(page_cache_is_room_and_shared_memory_is_not) {
    describe_machine("0::/a\n", V2_MOUNT);
    write_text("sys/fs/cgroup/a/memory.max", "1000\n");
    write_text("sys/fs/cgroup/a/memory.current", "990\n");
    write_text("sys/fs/cgroup/a/memory.stat",
               "anon 90\nfile 900\nshmem 600\ninactive_file 200\nactive_file 100\n");
    assert_room(310, true);
    write_text("sys/fs/cgroup/a/memory.high", "800\n");
    assert_room(110, true);
    write_text("sys/fs/cgroup/a/memory.high", "500\n");
    assert_room(0, true);
}

TEST(the_tightest_ancestor_counts) {
    describe_machine("0::/a/b:c/d\n", V2_MOUNT);
    write_text("sys/fs/cgroup/a/b:c/d/memory.max", "1000\n");
    assert_room(1000, true);
    write_text("sys/fs/cgroup/a/memory.max", "5000\n");
    write_text("sys/fs/cgroup/a/memory.current", "4500\n");
    assert_room(500, true);
}

TEST(a_container_sees_its_limit_at_the_top) {
    describe_machine("0::/\n", V2_MOUNT);
    write_text("sys/fs/cgroup/memory.max", "700\n");
    assert_room(700, true);
}

TEST(version_1_is_found_among_other_controllers) {
    describe_machine("5:cpu,cpuacct:/x\n4:blkio,memory:/a/b\n0::/\n",
                     "31 30 0:27 / /cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
                     "32 30 0:28 / /my\\040groups rw - cgroup cgroup rw,blkio,memory\n" V2_MOUNT);
    write_text("cpu/a/b/memory.limit_in_bytes", "1\n");
    write_text("my groups/a/b/memory.limit_in_bytes", V1_UNLIMITED "\n");
    assert_room(2000 * KIB, false);
    write_text("my groups/a/memory.limit_in_bytes", "1000\n");
    write_text("my groups/a/memory.usage_in_bytes", "900\n");
    write_text("my groups/a/memory.stat",
               "active_file 1\ntotal_inactive_file 30\ntotal_active_file 20\n");
    assert_room(150, true);
}

TEST(version_1_in_a_container_mounts_only_its_own_group) {
    describe_machine("4:memory:/docker/abc\n",
                     "32 30 0:28 /docker/ab /other ro - cgroup cgroup rw,memory\n"
                     "33 30 0:28 /docker/abc /memory ro - cgroup cgroup rw,memory\n");
    write_text("other/memory.limit_in_bytes", "1\n");
    write_text("memory/memory.limit_in_bytes", V1_UNLIMITED "\n");
    write_text("memory/memory.stat", "hierarchical_memory_limit 600\n");
    assert_room(600, true);
}

TEST(lines_that_make_no_sense_are_passed_over) {
    describe_machine("\nnonsense\n1:\n0::/a\n", "\n - \nx - cgroup2 none rw\n" V2_MOUNT);
    write_text("sys/fs/cgroup/a/memory.max", "900");
    write_text("sys/fs/cgroup/a/memory.high", "");
    assert_room(900, true);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        SCRATCH_TEST(without_a_lower_limit_it_is_mem_available),
        SCRATCH_TEST(what_zfs_can_give_back_is_room),
        SCRATCH_TEST(page_cache_is_room_and_shared_memory_is_not),
        SCRATCH_TEST(the_tightest_ancestor_counts),
        SCRATCH_TEST(a_container_sees_its_limit_at_the_top),
        SCRATCH_TEST(version_1_is_found_among_other_controllers),
        SCRATCH_TEST(version_1_in_a_container_mounts_only_its_own_group),
        SCRATCH_TEST(lines_that_make_no_sense_are_passed_over),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
