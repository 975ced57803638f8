#include "tests/io/check.h"

#include <dirent.h>
#include <ftw.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "shared/util.h"

enum { TEST_LIMIT_S = 120 };

struct err error;

void check_fail(const char *condition, const char *file, int line) {
    print_error("%s is false; the last error was: %s\n", condition, error.text);
    _fail(file, line);
}

void check_contains(const char *text, const char *words, const char *file, int line) {
    if (strstr(text, words)) return;
    print_error("\"%s\" is not in \"%s\"\n", words, text);
    _fail(file, line);
}

/* In the build folder rather than /tmp, which is often a tmpfs. */
int enter_scratch(void **state) {
    alarm(TEST_LIMIT_S);
    char *name = *state = xstrdup("scratch-XXXXXX");
    return mkdtemp(name) ? chdir(name) : -1;
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *walk) {
    (void)status, (void)type, (void)walk;
    return remove(path);
}

int leave_scratch(void **state) {
    int result = chdir("..") < 0 ? -1 : nftw(*state, remove_entry, 16, FTW_DEPTH | FTW_PHYS);
    free(*state);
    return result;
}

void write_text(const char *path, const char *text) {
    for (const char *slash = path; (slash = strchr(slash + 1, '/'));) {
        char *folder = xasprintf("%.*s", (int)(slash - path), path);
        mkdir(folder, S_IRWXU);
        free(folder);
    }
    FILE *file = fopen(path, "we");
    assert_ok(file);
    fputs(text, file);
    assert_int_equal(fclose(file), 0);
}

pid_t fork_child(void) {
    fflush(NULL);
    pid_t child = fork();
    assert_ok(child >= 0);
    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        setenv("CMOCKA_TEST_ABORT", "1", 1); /* or a failing child would run the other tests */
    }
    return child;
}

int await_exit(pid_t child) {
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

bool is_readable(int fd, int timeout_ms) {
    return poll(&(struct pollfd){fd, POLLIN, 0}, 1, timeout_ms) == 1;
}

int count_descriptors(pid_t process) {
    char path[32];
    snprintf(path, sizeof path, "/proc/%d/fd", process);
    DIR *dir = opendir(path);
    assert_ok(dir);
    int count = 0;
    for (const struct dirent *entry; (entry = readdir(dir));) count += entry->d_name[0] != '.';
    closedir(dir);
    return count;
}
