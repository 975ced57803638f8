#include "tests/io/rig.h"

#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <unistd.h>

#include "shared/util.h"

enum { EXIT_SKIP = 77, MAX_ARGUMENTS = 300 };

struct rig rig;

int rig_set_up(void **state) {
    rig = (struct rig){.address = "socket"};
    return enter_scratch(state);
}

int rig_tear_down(void **state) {
    if (rig.server) {
        kill(rig.server, SIGCONT);
        rig_stop();
    }
    io_close(rig.io);
    return leave_scratch(state);
}

static void exec_server(int launcher_fd, const char *const *arguments) {
    const char *argv[MAX_ARGUMENTS] = {"ntx-ioserver", "--launcher-fd",
                                       xasprintf("%d", dup(launcher_fd)), "--listen", rig.address};
    for (int n = rig.address ? 5 : 3; (argv[n] = *arguments++); n++) continue;
    int program = open("../ntx-ioserver", O_RDONLY | O_CLOEXEC);
    dup2(open("log", O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600), STDERR_FILENO);
    if (rig.prepare && !rig.prepare()) {
        perror("this machine does not allow the set-up");
        _exit(EXIT_SKIP);
    }
    fexecve(program, (char *const *)argv, environ);
    perror("cannot run ntx-ioserver");
    _exit(127);
}

bool rig_launch(const char *const *arguments) {
    int pair[2];
    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, pair), 0);
    rig.server = fork_child();
    if (rig.server == 0) exec_server(pair[1], arguments);
    close(pair[1]);
    rig.launcher_fd = pair[0];
    if (recv(rig.launcher_fd, &error, sizeof error, MSG_WAITALL) != sizeof error) {
        skip_unless(rig_await_exit() != EXIT_SKIP, rig_log());
        fail_msg("ntx-ioserver ended without a report: %s", rig_log());
    }
    return error.code == 0;
}

void rig_start(const char *const *arguments) {
    assert_ok(rig_launch(arguments));
    rig.io = io_connect(rig.address, &error);
    assert_ok(rig.io);
}

int rig_await_exit(void) {
    int status = await_exit(rig.server);
    rig.server = 0;
    close(rig.launcher_fd);
    return status;
}

void rig_stop(void) {
    io_close(rig.io);
    rig.io = NULL;
    shutdown(rig.launcher_fd, SHUT_RDWR);
    if (rig_await_exit() != 0) fail_msg("ntx-ioserver failed: %s", rig_log());
}

const char *rig_log(void) {
    static char text[16384];
    int fd = open("log", O_RDONLY | O_CLOEXEC);
    ssize_t size = read(fd, text, sizeof text - 1);
    assert_ok(size >= 0);
    text[size] = '\0';
    close(fd);
    return text;
}

int rig_log_lines(void) {
    int count = 0;
    for (const char *c = rig_log(); *c; c++) count += *c == '\n';
    return count;
}

int rig_count_mappings(const char *words) {
    char line[1024];
    snprintf(line, sizeof line, "/proc/%d/maps", rig.server);
    FILE *maps = fopen(line, "re");
    assert_ok(maps);
    int count = 0;
    while (fgets(line, sizeof line, maps)) count += strstr(line, words) != NULL;
    fclose(maps);
    return count;
}

static uint8_t *model_bytes(uint64_t offset, uint64_t size_bytes, uint64_t seed) {
    uint64_t *words = xcalloc(div_up(size_bytes, 8), 8);
    for (uint64_t i = 0; i < div_up(size_bytes, 8); i++)
        words[i] = (offset / 8 + i + 1 + (seed << 48)) * UINT64_C(0x9e3779b97f4a7c15);
    return (uint8_t *)words;
}

void make_model(const char *path, uint64_t size_bytes, uint64_t seed) {
    uint8_t *bytes = model_bytes(0, size_bytes, seed);
    int fd = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0644);
    assert_int_equal(write(fd, bytes, size_bytes), size_bytes);
    /* As old as a real one, so that a change shows however coarse the file system's clock. */
    assert_int_equal(
        futimens(fd, (struct timespec[]){{.tv_sec = 1000000000}, {.tv_sec = 1000000000}}), 0);
    close(fd);
    free(bytes);
}

void assert_model_bytes(const uint8_t *data, uint64_t offset, uint64_t size_bytes, uint64_t seed) {
    uint8_t *expected = model_bytes(offset, size_bytes, seed);
    int difference = memcmp(data, expected, size_bytes);
    free(expected);
    assert_int_equal(difference, 0);
}

int new_region(struct io_region *region, size_t size_bytes, bool writable) {
    region->size_bytes = size_bytes;
    return io_regions_new(rig.io, &region, 1, writable, &error);
}

int read_now(const struct io_region *region, uint32_t source, uint64_t offset,
             uint64_t size_bytes) {
    struct io_read read = {
        .source = source, .offset = offset, .size_bytes = size_bytes, .region = region};
    return io_submit(rig.io, &read, &error) < 0 ? -1 : io_wait(rig.io, &read, &error);
}

void assert_source(uint32_t source, const char *method, uint64_t seed) {
    uint32_t count;
    const struct io_source *info = io_sources(rig.io, &count) + source;
    assert_true(source < count);
    assert_string_equal(info->method, method);
    struct io_region region;
    assert_ok(new_region(&region, round_up(info->size_bytes, IO_ALIGN), false) == 0);
    assert_ok(read_now(&region, source, 0, region.size_bytes) == 0);
    assert_model_bytes(region.data, 0, info->size_bytes, seed);
    io_region_free(rig.io, &region);
}

bool become_nobody(void) {
    return setgid(NOBODY) == 0 && setuid(NOBODY) == 0;
}

static bool map_to_itself(const char *path, unsigned id) {
    int fd = open(path, O_WRONLY | O_CLOEXEC);
    bool is_mapped = fd >= 0 && dprintf(fd, "%u %u 1", id, id) > 0;
    close(fd);
    return is_mapped;
}

static bool enter_user_namespace(void) {
    uid_t user = geteuid();
    gid_t group = getegid();
    if (unshare(CLONE_NEWUSER | CLONE_NEWNS) < 0) return false;
    write_text("/proc/self/setgroups", "deny");
    return map_to_itself("/proc/self/uid_map", user) && map_to_itself("/proc/self/gid_map", group);
}

bool enter_private_mounts(void) {
    return (unshare(CLONE_NEWNS) == 0 || enter_user_namespace()) &&
           mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) == 0;
}
