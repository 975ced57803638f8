/* What the ioserver can still do once it is set up, tried on this test's own files and process. */
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <liburing.h>
#include <linux/landlock.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "ioserver/sandbox.h"
#include "ioserver/uring.h"
#include "shared/util.h"
#include "tests/io/forbid.h"
#include "tests/io/rig.h"

enum { MODEL_BYTES = 1 << 20 };

static int count_threads_with(const char *line) {
    char *pattern = xasprintf("/proc/%d/task/*/status", rig.server), text[8192];
    glob_t paths;
    assert_int_equal(glob(pattern, 0, NULL, &paths), 0);
    int count = 0;
    for (size_t i = 0; i < paths.gl_pathc; i++) {
        FILE *status = fopen(paths.gl_pathv[i], "re");
        if (!status) continue; /* one of io_uring's, which has ended */
        text[fread(text, 1, sizeof text - 1, status)] = '\0';
        count += strstr(text, line) != NULL;
        fclose(status);
    }
    globfree(&paths);
    free(pattern);
    return count;
}

TEST(every_thread_has_no_capability_and_a_filter) {
    make_model("model", MODEL_BYTES, 1);
    rig_start(ARGUMENTS("--io", "buffered", "model"));
    assert_source(0, "buffered", 1);
    int n_threads = count_threads_with("Name:");
    assert_true(n_threads > 16);
    assert_int_equal(count_threads_with("CapPrm:\t0000000000000000"), n_threads);
    assert_int_equal(count_threads_with("NoNewPrivs:\t1"), n_threads);
    assert_int_equal(count_threads_with("Seccomp:\t2"), n_threads);
    assert_true(count_threads_with("Name:\tntx-read") > 0);
}

/* From 1.45 on, libuv would open rings that are not restricted, and that seccomp cannot see into.
 */
TEST(it_has_no_ring_but_its_own) {
    make_model("model", MODEL_BYTES, 1);
    rig_start(ARGUMENTS("model"));
    assert_source(0, "buffered", 1);
    char *pattern = xasprintf("/proc/%d/fd/*", rig.server);
    glob_t paths;
    assert_int_equal(glob(pattern, 0, NULL, &paths), 0);
    int n_rings = 0;
    for (size_t i = 0; i < paths.gl_pathc; i++) {
        char target[64] = "";
        n_rings += readlink(paths.gl_pathv[i], target, sizeof target - 1) > 0 &&
                   strcmp(target, "anon_inode:[io_uring]") == 0;
    }
    globfree(&paths);
    free(pattern);
    assert_in_range(n_rings, 0, 1);
}

/* `check` returns 0, or the line of its first surprise. */
static void run_confined(int (*check)(void)) {
    skip_unless(!sandbox_has_sanitizer(), "a sanitizer's runtime needs a wider sandbox");
    write_text("secret", "text");
    write_text("run/socket", "");
    pid_t child = fork_child();
    if (child == 0) {
        sandbox_forbid_new_rings();
        sandbox_drop_privileges("run/socket", false);
        sandbox_filter_calls();
        _exit(check());
    }
    assert_int_equal(await_exit(child), 0);
}

#define EXPECT_ERRNO(call, code)                                                                   \
    if ((long)(call) != -1 || errno != (code)) return __LINE__

static int try_calls(void) {
    EXPECT_ERRNO(execl("missing", "missing", NULL), ENOSYS);
    EXPECT_ERRNO(fork(), ENOSYS);
    EXPECT_ERRNO(kill(getpid(), 0), ENOSYS);
    EXPECT_ERRNO(socket(AF_UNIX, SOCK_STREAM, 0), ENOSYS);
    EXPECT_ERRNO(syscall(SYS_io_uring_setup, 1, &(struct io_uring_params){0}), ENOSYS);
    EXPECT_ERRNO(mmap(NULL, 1, PROT_READ | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), ENOSYS);
    EXPECT_ERRNO(open("secret", O_WRONLY), ENOSYS);
    EXPECT_ERRNO(open("secret", O_RDWR | O_CREAT, 0600), ENOSYS);
    EXPECT_ERRNO(open("secret", O_RDONLY | O_TRUNC), ENOSYS);
    EXPECT_ERRNO(chmod("secret", 0666), ENOSYS);
    return 0;
}

TEST(it_cannot_run_signal_connect_or_write_to_a_file) {
    run_confined(try_calls);
}

static int try_files(void) {
    EXPECT_ERRNO(open("secret", O_RDONLY), EACCES);
    EXPECT_ERRNO(open("new", O_WRONLY | O_CREAT | O_EXCL, 0600), EACCES);
    EXPECT_ERRNO(unlink("secret"), EACCES);
    if (unlink("run/socket") < 0) return __LINE__;
    return open("/proc/meminfo", O_RDONLY) < 0 ? __LINE__ : 0;
}

TEST(it_sees_only_the_files_that_it_needs) {
    skip_unless(syscall(SYS_landlock_create_ruleset, NULL, 0, LANDLOCK_CREATE_RULESET_VERSION) > 0,
                "this kernel has no Landlock");
    run_confined(try_files);
}

static int run_in_ring(struct io_uring *ring, int opcode, int file, unsigned flags) {
    char byte = 'x';
    struct io_uring_sqe *request = io_uring_get_sqe(ring);
    io_uring_prep_rw(opcode, request, file, &byte, 1, 0);
    io_uring_sqe_set_flags(request, flags);
    struct io_uring_cqe *entry;
    assert_ok(io_uring_submit(ring) == 1 && io_uring_wait_cqe(ring, &entry) == 0);
    int result = entry->res;
    io_uring_cqe_seen(ring, entry);
    return result;
}

TEST(its_ring_can_only_read_the_sources) {
    write_text("model", "text");
    int fd = open("model", O_RDWR | O_CLOEXEC);
    struct uring *uring = uring_open(&fd, 1, &error);
    skip_unless(uring, error.text);
    struct io_uring *ring = (struct io_uring *)uring; /* its first member */
    assert_int_equal(run_in_ring(ring, IORING_OP_READ, 0, IOSQE_FIXED_FILE), 1);
    assert_int_equal(run_in_ring(ring, IORING_OP_WRITE, 0, IOSQE_FIXED_FILE), -EACCES);
    assert_int_equal(run_in_ring(ring, IORING_OP_READ, fd, 0), -EACCES);
    uring_close(uring);
    close(fd);
}

static bool forbid_every_sandbox(void) {
    return forbid_call(SYS_landlock_create_ruleset, ENOSYS) && forbid_call(SYS_capset, EPERM) &&
           forbid_call(SYS_seccomp, ENOSYS);
}

TEST(without_any_sandbox_it_says_so_and_serves) {
    make_model("model", MODEL_BYTES, 1);
    rig.prepare = forbid_every_sandbox;
    rig_start(ARGUMENTS("-v", "--io", "buffered", "model"));
    assert_source(0, "buffered", 1);
    assert_contains(rig_log(), "cannot drop capabilities");
    assert_contains(rig_log(), "cannot filter system calls");
}

TEST(only_a_gguf_file_is_served_to_other_users) {
    write_text("model", "GGUF and so on");
    write_text("secret", "root:x");
    assert_int_equal(symlink("secret", "link"), 0);
    assert_error(!rig_launch(ARGUMENTS("--user", "65534", "model", "link")), EINVAL,
                 "link is not a GGUF file");
    assert_int_equal(rig_await_exit(), 1);
    rig_start(ARGUMENTS("--group", "65534", "model"));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RIG_TEST(every_thread_has_no_capability_and_a_filter),
        RIG_TEST(it_has_no_ring_but_its_own),
        SCRATCH_TEST(it_cannot_run_signal_connect_or_write_to_a_file),
        SCRATCH_TEST(it_sees_only_the_files_that_it_needs),
        SCRATCH_TEST(its_ring_can_only_read_the_sources),
        RIG_TEST(without_any_sandbox_it_says_so_and_serves),
        RIG_TEST(only_a_gguf_file_is_served_to_other_users),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
