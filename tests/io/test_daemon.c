/* Starting, listening and stopping, with ntx-ioserver as the daemon. */
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "shared/ipc/daemon.h"
#include "shared/ipc/socket.h"
#include "shared/util.h"
#include "tests/io/rig.h"

static void assert_refused(const char *const *arguments, int status, int code, const char *words) {
    assert_error(!rig_launch(arguments), code, words);
    assert_int_equal(rig_await_exit(), status);
    assert_string_equal(rig_log(), "");
}

TEST(what_is_not_a_model_file_is_named) {
    make_model("model", 10, 1);
    assert_int_equal(mkfifo("fifo", 0600), 0);
    assert_refused(ARGUMENTS("model", "missing"), 1, ENOENT, "cannot open missing: No such file");
    assert_refused(ARGUMENTS("."), 1, EISDIR, ". is a folder");
    assert_refused(ARGUMENTS("fifo"), 1, EINVAL, "fifo is a pipe");
    assert_refused(ARGUMENTS("/dev/null"), 1, EINVAL, "character device");
    assert_int_equal(access("socket", F_OK), -1);

    assert_int_equal(chmod("model", 0), 0);
    if (geteuid() == 0) rig.prepare = become_nobody;
    assert_refused(ARGUMENTS("model"), 1, EACCES, "cannot open model: Permission denied");
}

TEST(wrong_usage_exits_with_2) {
    assert_refused(ARGUMENTS("-q"), 2, EINVAL, "no source");
    assert_refused(ARGUMENTS("--io", "fast", "model"), 2, EINVAL, "'fast' is not auto, direct");
    assert_refused(ARGUMENTS("model", "--io"), 2, EINVAL, "--io needs a value");
    assert_refused(ARGUMENTS("--fast", "model"), 2, EINVAL, "unknown option --fast");
    assert_refused(ARGUMENTS("-xq", "model"), 2, EINVAL, "unknown option -x");
    assert_refused(ARGUMENTS("--launcher-fd", "999", "model"), 2, EINVAL, "not an open socket");
}

TEST(takes_256_sources_and_no_more) {
    make_model("-model", 10, 1);
    const char *arguments[IO_MAX_SOURCES + 3] = {"--"};
    for (int i = 1; i <= IO_MAX_SOURCES + 1; i++) arguments[i] = "-model";
    assert_refused(arguments, 2, EINVAL, "257 sources were given, and the limit is 256");
    arguments[IO_MAX_SOURCES + 1] = NULL;
    rig_start(arguments);
    assert_source(IO_MAX_SOURCES - 1, "buffered", 1);
}

TEST(a_signal_or_the_launchers_end_stops_it_and_removes_the_socket) {
    make_model("model", 10, 1);
    for (const int *number = (const int[]){SIGTERM, SIGINT, 0}; *number; number++) {
        assert_ok(rig_launch(ARGUMENTS("model")));
        kill(rig.server, *number);
        assert_int_equal(rig_await_exit(), 0);
        assert_int_equal(access("socket", F_OK), -1);
    }
    rig_start(ARGUMENTS("model"));
    rig_stop();
    assert_int_equal(access("socket", F_OK), -1);
}

TEST(replaces_a_stale_socket_and_nothing_else) {
    make_model("model", 10, 1);
    int listener = socket_listen("socket", &error);
    assert_refused(ARGUMENTS("model"), 1, EADDRINUSE, "another daemon already listens on socket");
    close(listener);
    rig_start(ARGUMENTS("model"));

    assert_int_equal(unlink("socket"), 0);
    write_text("socket", "precious");
    rig_stop();
    assert_refused(ARGUMENTS("model"), 1, EEXIST, "not a socket");
    assert_int_equal(access("socket", F_OK), 0);
}

TEST(a_long_path_works_and_a_long_name_is_refused) {
    make_model("model", 10, 1);
    char path[256];
    snprintf(path, sizeof path, "%0200d", 0);
    rig.address = path;
    assert_refused(ARGUMENTS("model"), 1, ENAMETOOLONG, "File name too long");

    assert_int_equal(mkdir(path, 0700), 0);
    snprintf(path, sizeof path, "%0200d/socket", 0);
    rig_start(ARGUMENTS("model"));
    rig_stop();
    assert_int_equal(access(path, F_OK), -1);
}

static bool set_run_dir(void) {
    return setenv("NTX_RUN_DIR", "run", 1) == 0;
}

TEST(listens_in_a_private_run_directory_by_default) {
    make_model("model", 10, 1);
    rig.address = NULL;
    rig.prepare = set_run_dir;
    assert_ok(rig_launch(ARGUMENTS("model")));
    rig.io = io_connect("run/" DAEMON_IOSERVER_SOCKET, &error);
    assert_ok(rig.io);
    rig_stop();
    struct stat status;
    assert_int_equal(stat("run", &status), 0);
    assert_int_equal(status.st_mode & 0777, 0700);

    assert_int_equal(chmod("run", 0777), 0);
    assert_refused(ARGUMENTS("model"), 1, EACCES, "others can write to the run directory");
    assert_error(daemon_make_run_dir("model", &error) < 0, ENOTDIR, "not a folder");
}

TEST(neither_side_trusts_another_user) {
    skip_unless(geteuid() == 0, "only root can act as two users");
    make_model("model", 10, 1);
    assert_int_equal(chmod(".", 0755) | chmod("model", 0644), 0);
    char address[32];
    snprintf(address, sizeof address, "@ntx-test-%d", getpid());
    rig.address = address;

    rig_start(ARGUMENTS("model"));
    pid_t stranger = fork_child();
    if (stranger == 0) _exit(become_nobody() && !io_connect(address, &error) ? error.code : 0);
    assert_int_equal(await_exit(stranger), ECONNRESET);
    rig_stop();

    rig.prepare = become_nobody;
    assert_ok(rig_launch(ARGUMENTS("model")));
    assert_error(!io_connect(address, &error), EACCES, "belongs to user 65534");

    assert_int_equal(mkdir("theirs", 0700) | chown("theirs", NOBODY, NOBODY), 0);
    assert_error(daemon_make_run_dir("theirs", &error) < 0, EACCES, "belongs to another user");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RIG_TEST(what_is_not_a_model_file_is_named),
        RIG_TEST(wrong_usage_exits_with_2),
        RIG_TEST(takes_256_sources_and_no_more),
        RIG_TEST(a_signal_or_the_launchers_end_stops_it_and_removes_the_socket),
        RIG_TEST(replaces_a_stale_socket_and_nothing_else),
        RIG_TEST(a_long_path_works_and_a_long_name_is_refused),
        RIG_TEST(listens_in_a_private_run_directory_by_default),
        RIG_TEST(neither_side_trusts_another_user),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
