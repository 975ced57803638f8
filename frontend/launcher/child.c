#include "frontend/launcher/child.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <stdnoreturn.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "frontend/cli/outcome.h"
#include "frontend/cli/output.h"
#include "frontend/launcher/signals.h"
#include "shared/ipc/daemon.h"
#include "shared/ipc/socket.h"
#include "shared/log.h"
#include "shared/util.h"

enum {
    SILENCE_MS = 3000, /* after which a slow start shows its notes, which may say why */
    DISMISS_GRACE_MS = 10000,
    HURRIED_GRACE_MS = 500, /* after a signal: a daemon has nothing that it must save */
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

/* The folder of our own program. It is held open, since another user may have no way to it. */
static struct {
    char *path;
    int fd;
} programs;

int child_find_programs(struct err *err) {
    char self[PATH_MAX];
    ssize_t length = readlink("/proc/self/exe", self, sizeof self);
    const char *slash = length > 0 ? memrchr(self, '/', (size_t)length) : NULL;
    if (!slash) return err_sys(err, "cannot find ntx's programs through /proc/self/exe");
    programs.path = xasprintf("%.*s/", (int)(slash - self), self);
    programs.fd = open(programs.path, O_PATH | O_DIRECTORY | O_CLOEXEC);
    return 0;
}

/* The child's side */

/* The socket's option goes first: a daemon's arguments may end in a list after "--". */
static void name_link(struct child *child) {
    size_t count = child->n_arguments;
    child_add_number(child, "--launcher-fd", child->link);
    char **list = child->arguments + 1, *option[] = {list[count], list[count + 1]};
    memmove(list + 2, list, count * sizeof *list);
    memcpy(list, option, sizeof option);
}

static void detach_from_terminal(int error_fd, sigset_t *blocked) {
    dup2(error_fd, STDERR_FILENO);
    int null_fd = open("/dev/null", O_RDWR | O_CLOEXEC);
    dup2(null_fd, STDIN_FILENO);
    dup2(null_fd, STDOUT_FILENO);
    setpgid(0, 0);
    sigaddset(blocked, SIGTTOU); /* or under `stty tostop` its first note would stop it */
}

/* An `error_fd` of -1 means that the child is no daemon. */
static noreturn void execute(struct child *child, int error_fd) {
    sigset_t blocked;
    sigemptyset(&blocked);
    if (error_fd >= 0) detach_from_terminal(error_fd, &blocked);
    signal(SIGINT, SIG_DFL); /* a script's background job ignores it, but we pass it on */
    sigprocmask(SIG_SETMASK, &blocked, NULL);
    fcntl(child->link, F_SETFD, 0);
    if (child->shared_fd) fcntl(child->shared_fd, F_SETFD, 0);
    name_link(child);

    char *path = child->arguments[0] = xasprintf("%s%s", programs.path, child->name);
    execv(path, child->arguments);
    if (errno == EACCES) execveat(programs.fd, child->name, child->arguments, environ, 0);
    struct err err;
    err_format_errno(&err, "cannot start %s", path);
    daemon_report(child->link, &err);
    _exit(EXIT_FAILURE);
}

/* A reserved child's orders are a count, with the descriptor for its errors, and then so many
 * arguments, each in a field of PATH_MAX bytes. */
static noreturn void await_orders(struct child *child) {
    poll(&(struct pollfd){child->link, POLLIN, 0}, 1, -1);
    uint32_t count;
    int error_fd;
    if (socket_receive(child->link, &count, sizeof count, &error_fd, 1) != sizeof count ||
        error_fd < 0)
        _exit(EXIT_SUCCESS);
    while (count--) {
        char argument[PATH_MAX + 1] = "";
        if (recv(child->link, argument, PATH_MAX, MSG_WAITALL) != PATH_MAX) _exit(EXIT_SUCCESS);
        child_add(child, argument);
    }
    execute(child, error_fd);
}

/* The launcher's side */

/* Returns twice, as fork does, with child->pid 0 in the child. Each has its end in child->link. */
static int split(struct child *child, struct err *err) {
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) < 0)
        return err_sys(err, "cannot start %s", child->name);
    pid_t pid = fork();
    if (pid < 0) err_format_errno(err, "cannot start %s", child->name);
    child->link = ends[pid == 0];
    close(ends[pid != 0]);
    if (pid <= 0) return pid;
    child->pid = pid;
    log_debug("process %d is for %s", pid, child->name);
    return 0;
}

int child_reserve(struct child *child, struct err *err) {
    if (split(child, err) < 0) return -1;
    if (child->pid == 0) await_orders(child);
    child->n_reserved = child->n_arguments;
    return 0;
}

static int send_orders(const struct child *child, int error_fd, struct err *err) {
    uint32_t count = (uint32_t)(child->n_arguments - child->n_reserved);
    bool is_sent = socket_send(child->link, &count, sizeof count, &error_fd, 1) == 0;
    for (size_t i = child->n_reserved + 1; is_sent && i <= child->n_arguments; i++) {
        char argument[PATH_MAX] = "";
        if (snprintf(argument, PATH_MAX, "%s", child->arguments[i]) >= PATH_MAX)
            return err_set(err, ENAMETOOLONG, "%s is too long a path", child->arguments[i]);
        is_sent = send(child->link, argument, PATH_MAX, MSG_NOSIGNAL) == PATH_MAX;
    }
    return is_sent ? 0 : err_sys(err, "cannot start %s", child->name);
}

int child_start_daemon(struct child *child, int error_fd, struct err *err) {
    if (child->n_reserved) return send_orders(child, error_fd, err);
    if (split(child, err) < 0) return -1;
    if (child->pid == 0) execute(child, error_fd);
    return 0;
}

int child_start(struct child *child, struct err *err) {
    return child_start_daemon(child, -1, err);
}

/* A report is sent in one piece, so it has come whole or not at all. */
static bool take_report(struct child *child, struct err *report) {
    return recv(child->link, report, sizeof *report, MSG_DONTWAIT) == sizeof *report;
}

int child_check_report(struct child *child, struct err *err) {
    struct err report;
    while (take_report(child, &report)) {
        if (report.code) return err_adopt(err, &report);
        child->has_answered = true;
    }
    return 0;
}

int child_await_report(struct child *child, struct err *err) {
    for (uint64_t due_ns = signals_deadline(SILENCE_MS); !signals_wait(child->link, due_ns);) {
        if (signals_stop()) return outcome_interrupted(err);
        if (now_ns() < due_ns) continue;
        if (child->notes_fd) output_relay_notes(child->notes_fd);
        due_ns = signals_deadline(SILENCE_MS);
    }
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
        bool can_kill = kill(child->pid, 0) == 0; /* not if it is root and we are not */
        if (signals_stop() && can_kill)
            deadline_ns = min_u64(deadline_ns, signals_deadline(hurried_grace_ms));
        if (now_ns() < deadline_ns) {
            signals_wait(-1, deadline_ns);
            continue;
        }
        if (can_kill) {
            log_debug("killing %s, which is slow to exit", child->name);
            child->was_killed = true;
            kill(child->pid, SIGKILL);
            waitpid(child->pid, &child->wait_status, 0);
        } else {
            log_note("%s (process %d) has yet to exit", child->name, child->pid);
        }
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
    child->arguments = NULL;
    child->n_arguments = 0;
}
