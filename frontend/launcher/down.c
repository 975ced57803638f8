/* The daemons are found by who listens on their sockets, and stopped by signals. That needs no
 * answer from them, so it also works on one that has failed, hangs or is of another version. */
#include "frontend/launcher/down.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "frontend/cli/attach.h"
#include "frontend/cli/outcome.h"
#include "frontend/cli/output.h"
#include "frontend/launcher/signals.h"
#include "shared/ipc/daemon.h"
#include "shared/ipc/socket.h"
#include "shared/util.h"

enum {
    TERM_GRACE_MS = 5000,
    KILL_GRACE_MS = 60000,
    SUPERVISOR_GRACE_MS = 2000,
    ROOT_IOSERVER_GRACE_MS = 15000, /* only its supervisor can find it and stop it */
    RETRY_MS = 2,
};

struct target {
    const char *name, *socket_name;
    int pidfd; /* -1 if it is not there */
};

static int find(struct target *target, const struct options *options, struct err *err) {
    char *address = attach_address(options, target->socket_name);
    int socket = socket_connect(address, err);
    free(address);
    if (socket < 0) return attach_is_absent(err) ? 0 : -1;
    struct ucred peer = {0};
    getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer});
    close(socket);
    if (peer.pid == 0)
        return err_set(err, ESRCH, "%s runs in another container; stop it there", target->name);
    target->pidfd = (int)syscall(SYS_pidfd_open, peer.pid, 0);
    if (target->pidfd >= 0 || errno == ESRCH) return 0;
    return err_sys(err, "cannot reach %s (process %d)", target->name, peer.pid);
}

/* Returns 1 if the process is gone in time, or 0. */
static int signal_and_wait(const struct target *target, int number, unsigned grace_ms,
                           struct err *err) {
    if (syscall(SYS_pidfd_send_signal, target->pidfd, number, NULL, 0) < 0 && errno != ESRCH)
        return err_sys(err, "cannot stop %s", target->name);
    uint64_t deadline_ns = signals_deadline(grace_ms);
    while (!signals_wait(target->pidfd, deadline_ns)) {
        if (signals_stop()) return outcome_interrupted(err);
        if (now_ns() >= deadline_ns) return 0;
    }
    return 1;
}

static int stop(const struct target *target, struct err *err) {
    if (target->pidfd < 0) return 0;
    int is_gone = signal_and_wait(target, SIGTERM, TERM_GRACE_MS, err);
    if (is_gone == 0) is_gone = signal_and_wait(target, SIGKILL, KILL_GRACE_MS, err);
    if (is_gone == 0)
        return err_set(err, ETIMEDOUT, "%s does not end, even when killed", target->name);
    return is_gone < 0 ? -1 : 0;
}

/* So that an `ntx up` right after us finds the directory free. A blocking lock could wait for ever,
 * behind a new supervisor. */
static void await_supervisor(const char *run_dir, unsigned grace_ms) {
    int dir_fd = open(run_dir, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (dir_fd < 0) return;
    uint64_t deadline_ns = signals_deadline(grace_ms);
    while (flock(dir_fd, LOCK_SH | LOCK_NB) < 0 && errno == EWOULDBLOCK && now_ns() < deadline_ns)
        signals_wait(-1, signals_deadline(RETRY_MS));
    close(dir_fd);
}

/* Returns whether any daemon was there, or -1. */
static int stop_daemons(const struct options *options, struct err *err) {
    if (access(options->run_dir, F_OK) < 0 && errno == ENOENT) return 0;
    /* Whoever controls the directory would choose which process we signal. */
    if (daemon_make_run_dir(options->run_dir, err) < 0) return -1;
    struct target worker = {"ntx-gpuworker", DAEMON_GPUWORKER_SOCKET, -1};
    struct target ioserver = {"ntx-ioserver", DAEMON_IOSERVER_SOCKET, -1};
    bool has_failed = find(&worker, options, err) < 0 || find(&ioserver, options, err) < 0 ||
                      stop(&worker, err) < 0 || stop(&ioserver, err) < 0;
    if (ioserver.pidfd >= 0) close(ioserver.pidfd);
    if (worker.pidfd >= 0) close(worker.pidfd);
    if (has_failed) return -1;
    bool may_be_root = worker.pidfd >= 0 && ioserver.pidfd < 0;
    await_supervisor(options->run_dir, may_be_root ? ROOT_IOSERVER_GRACE_MS : SUPERVISOR_GRACE_MS);
    return worker.pidfd >= 0 || ioserver.pidfd >= 0;
}

int down_run(const struct options *options, struct err *err) {
    int were_up = stop_daemons(options, err);
    if (were_up < 0) return -1;
    if (!were_up) log_note("no daemons are up in %s", options->run_dir);
    return is_given(options->json) ? output_json(json_pack("{s:b}", "stopped", were_up), err) : 0;
}
