#include "frontend/launcher/child.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "frontend/cli/outcome.h"
#include "frontend/launcher/signals.h"
#include "shared/log.h"
#include "shared/util.h"

enum {
    DISMISS_GRACE_MS = 10000,
    HURRIED_GRACE_MS = 500, /* after a signal: a daemon has nothing to save */
};

/* The list keeps its first place for the program's path, and ends in NULL. */
void child_add(struct child *child, const char *argument) {
    child->arguments = xrealloc(child->arguments, child->n_arguments + 3, sizeof(char *));
    child->arguments[++child->n_arguments] = xstrdup(argument);
    child->arguments[child->n_arguments + 1] = NULL;
}

void child_add_option(struct child *child, const char *name, const char *value) {
    if (!value) return;
    child_add(child, name);
    child_add(child, value);
}

void child_add_number(struct child *child, const char *name, int value) {
    char text[16];
    snprintf(text, sizeof text, "%d", value);
    child_add_option(child, name, text);
}

/* The caller frees the result. */
static char *find_program(const char *name, struct err *err) {
    char self[PATH_MAX];
    ssize_t length = readlink("/proc/self/exe", self, sizeof self);
    const char *slash = length > 0 ? memrchr(self, '/', (size_t)length) : NULL;
    if (slash) return xasprintf("%.*s/%s", (int)(slash - self), self, name);
    err_format_errno(err, "cannot find %s through /proc/self/exe", name);
    return NULL;
}

/* Returns an errno value. An `error_fd` of -1 means that the child is no daemon. */
static int spawn(struct child *child, int link, int error_fd) {
    posix_spawn_file_actions_t files;
    posix_spawnattr_t attributes;
    sigset_t blocked, restored;
    posix_spawn_file_actions_init(&files);
    posix_spawnattr_init(&attributes);
    sigemptyset(&blocked);
    sigemptyset(&restored);
    sigaddset(&restored, SIGINT); /* a script's background job ignores it, but we pass it on */
    int flags = POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF;

    posix_spawn_file_actions_adddup2(&files, link, link); /* clears close-on-exec */
    if (error_fd >= 0) {
        posix_spawn_file_actions_adddup2(&files, error_fd, STDERR_FILENO);
        posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
        posix_spawn_file_actions_addopen(&files, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);
        flags |= POSIX_SPAWN_SETPGROUP;
        sigaddset(&blocked, SIGTTOU); /* or under `stty tostop` its first note would stop it */
    }
    posix_spawnattr_setsigmask(&attributes, &blocked);
    posix_spawnattr_setsigdefault(&attributes, &restored);
    posix_spawnattr_setflags(&attributes, (short)flags);
    int code = posix_spawn(&child->pid, child->arguments[0], &files, &attributes, child->arguments,
                           environ);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&files);
    return code;
}

/* The socket's option goes first: a daemon's arguments may end in a list after "--". */
static void name_link(struct child *child, int link) {
    size_t count = child->n_arguments;
    child_add_number(child, "--launcher-fd", link);
    char **list = child->arguments + 1, *option[] = {list[count], list[count + 1]};
    memmove(list + 2, list, count * sizeof *list);
    memcpy(list, option, sizeof option);
}

static int start(struct child *child, int error_fd, struct err *err) {
    char *path = find_program(child->name, err);
    if (!path) return -1;
    int ends[2];
    int code = socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) < 0 ? errno : 0;
    if (code == 0) {
        child->link = ends[0];
        name_link(child, ends[1]);
        child->arguments[0] = path;
        code = spawn(child, ends[1], error_fd);
        close(ends[1]);
    }
    if (code == 0)
        log_debug("started %s as process %d", child->name, child->pid);
    else
        err_format(err, code, "cannot start %s: %s", path, strerror(code));
    free(path);
    return code ? -1 : 0;
}

int child_start(struct child *child, struct err *err) {
    return start(child, -1, err);
}

int child_start_daemon(struct child *child, int error_fd, struct err *err) {
    return start(child, error_fd, err);
}

/* A report is sent in one piece, so it has come whole or not at all. */
static bool take_report(struct child *child, struct err *report) {
    return recv(child->link, report, sizeof *report, MSG_DONTWAIT) == sizeof *report;
}

int child_check_report(struct child *child, struct err *err) {
    struct err report;
    return take_report(child, &report) && report.code ? err_adopt(err, &report) : 0;
}

int child_await_report(struct child *child, struct err *err) {
    while (!signals_wait(child->link, SIGNALS_NO_DEADLINE))
        if (signals_stop()) return outcome_interrupted(err);
    struct err report;
    if (take_report(child, &report)) return report.code ? err_adopt(err, &report) : 0;
    child_dismiss(child);
    if (child_check_exit(child, err) < 0) return -1;
    return err_set(err, EPIPE, "%s was stopped while it started", child->name);
}

bool child_is_running(struct child *child) {
    if (child->pid && waitpid(child->pid, &child->wait_status, WNOHANG) != 0) child->pid = 0;
    return child->pid != 0;
}

void child_finish(struct child *child, unsigned grace_ms, unsigned hurried_grace_ms) {
    uint64_t deadline_ns = signals_deadline(grace_ms);
    while (child_is_running(child)) {
        if (signals_stop()) deadline_ns = min_u64(deadline_ns, signals_deadline(hurried_grace_ms));
        if (now_ns() < deadline_ns) {
            signals_wait(-1, deadline_ns);
            continue;
        }
        log_debug("killing %s, which is slow to exit", child->name);
        child->was_killed = true;
        kill(child->pid, SIGKILL);
        waitpid(child->pid, &child->wait_status, 0);
        child->pid = 0;
    }
}

void child_dismiss(struct child *child) {
    if (child->link >= 0) close(child->link);
    child->link = -1;
    child_finish(child, DISMISS_GRACE_MS, HURRIED_GRACE_MS);
}

int child_check_crash(const struct child *child, struct err *err) {
    if (!WIFSIGNALED(child->wait_status)) return 0;
    int number = WTERMSIG(child->wait_status);
    /* `ntx down` can catch a daemon that is already leaving and no longer handles the signal. */
    if (number == SIGTERM || (number == SIGKILL && child->was_killed)) return 0;
    const char *name = sigabbrev_np(number);
    return err_set(err, ECHILD, "%s was killed by signal %d (SIG%s)%s", child->name, number,
                   name ? name : "RT", number == SIGKILL ? ", perhaps for lack of memory" : "");
}

int child_check_exit(const struct child *child, struct err *err) {
    if (WIFEXITED(child->wait_status) && WEXITSTATUS(child->wait_status) != 0)
        return err_set(err, ECHILD, "%s exited with status %d", child->name,
                       WEXITSTATUS(child->wait_status));
    return child_check_crash(child, err);
}

void child_fini(struct child *child) {
    child_dismiss(child);
    for (size_t i = 1; i <= child->n_arguments; i++) free(child->arguments[i]);
    free(child->arguments);
}
