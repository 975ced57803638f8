#include "frontend/launcher/up.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "frontend/cli/attach.h"
#include "frontend/cli/outcome.h"
#include "frontend/cli/output.h"
#include "frontend/hub/ollama.h"
#include "frontend/launcher/daemons.h"
#include "frontend/launcher/frontend.h"
#include "frontend/launcher/models.h"
#include "frontend/launcher/signals.h"
#include "shared/ipc/daemon.h"
#include "shared/ipc/notify.h"

#define LOG_NAME "ntx.log"

struct supervisor {
    struct options *options;
    struct daemons daemons;
    int dir_fd;
    int log_fd;    /* with --detach; else -1 */
    int caller_fd; /* with --detach, until the caller has its report; else -1 */
};

/* Anyone may then reach the worker's socket, and it decides whom to serve. */
static int open_to_guests(int dir_fd) {
    const mode_t search = S_IXGRP | S_IXOTH;
    struct stat folder;
    if (fstat(dir_fd, &folder) < 0) return -1;
    return (folder.st_mode & search) == search ? 0 : fchmod(dir_fd, folder.st_mode | search);
}

static int claim_run_dir(struct supervisor *up, struct err *err) {
    const char *dir = up->options->run_dir;
    if (daemon_make_run_dir(dir, err) < 0 || attach_check_nothing_up(up->options, err) < 0)
        return -1;
    up->dir_fd = open(dir, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (up->dir_fd < 0) return err_sys(err, "cannot open the run directory %s", dir);
    /* Some file systems have no locks. The daemons' sockets then keep a second start out. */
    if (flock(up->dir_fd, LOCK_EX | LOCK_NB) < 0 && errno == EWOULDBLOCK)
        return err_set(err, EEXIST, "another `ntx up` is starting or stopping in %s", dir);
    if (is_given(up->options->group) && open_to_guests(up->dir_fd) < 0)
        return err_sys(err, "cannot open the run directory %s to the group", dir);
    if (up->caller_fd < 0) return 0;

    unlinkat(up->dir_fd, LOG_NAME, 0);
    up->log_fd = openat(up->dir_fd, LOG_NAME, O_RDWR | O_CREAT | O_EXCL | O_APPEND | O_CLOEXEC,
                        S_IRUSR | S_IWUSR);
    return up->log_fd < 0 ? err_sys(err, "cannot create %s/" LOG_NAME, dir) : 0;
}

/* So that commands without -m find the Modelfile. NULL removes the link, also one that a kill left.
 */
static int link_manifest(const struct supervisor *up, const char *manifest, struct err *err) {
    struct stat old;
    if (fstatat(up->dir_fd, OLLAMA_MANIFEST_LINK, &old, AT_SYMLINK_NOFOLLOW) == 0 &&
        S_ISLNK(old.st_mode))
        unlinkat(up->dir_fd, OLLAMA_MANIFEST_LINK, 0);
    if (!manifest || symlinkat(manifest, up->dir_fd, OLLAMA_MANIFEST_LINK) == 0) return 0;
    return err_sys(err, "cannot create %s/" OLLAMA_MANIFEST_LINK, up->options->run_dir);
}

/* Lets go of the caller's terminal and pipes, and then of the caller. */
static int detach(struct supervisor *up, struct err *err) {
    /* What the daemons noted while loading, such as a fallback, is for the user to see. */
    if (lseek(up->log_fd, 0, SEEK_SET) == 0) output_relay_notes(up->log_fd);
    int null_fd = open("/dev/null", O_RDWR | O_CLOEXEC);
    if (null_fd < 0) return err_sys(err, "cannot open /dev/null");
    dup2(null_fd, STDIN_FILENO);
    dup2(null_fd, STDOUT_FILENO);
    dup2(up->log_fd, STDERR_FILENO);
    close(null_fd);
    signals_follow(-1);
    daemon_report(up->caller_fd, NULL);
    close(up->caller_fd);
    up->caller_fd = -1;
    return 0;
}

static int serve(struct supervisor *up, const struct hub_files *model, struct err *err) {
    struct daemons *daemons = &up->daemons;
    int error_fd = up->log_fd >= 0 ? up->log_fd : STDERR_FILENO;
    int status = daemons_start(daemons, up->options, model, error_fd, err);
    struct frontend_target target = {.model = model, .worker = daemons->worker_address};
    if (status == 0) status = frontend_run(up->options, target, err);
    if (status == 0 && up->caller_fd >= 0)
        status = signals_stop() ? outcome_interrupted(err) : detach(up, err);
    if (status == 0) notify_ready();
    while (status == 0 && !signals_stop() && daemons_are_running(daemons))
        signals_wait(-1, SIGNALS_NO_DEADLINE);
    return daemons_stop(daemons, status, err);
}

/* The directory stays open, and so locked, until we exit: that is what `ntx down` waits for. */
static int supervise(struct supervisor *up, struct err *err) {
    struct hub_files model = {0};
    int status = daemons_prepare(&up->daemons, up->options, err);
    /* The first check spares a download that could not be used. */
    if (status == 0) status = attach_check_nothing_up(up->options, err);
    if (status == 0) status = models_resolve(up->options, up->options->model, &model, err);
    if (status == 0) status = claim_run_dir(up, err);
    if (status == 0) status = link_manifest(up, model.manifest, err);
    if (status == 0) {
        status = serve(up, &model, err);
        link_manifest(up, NULL, &(struct err){0});
    }
    daemons_fini(&up->daemons);
    hub_files_fini(&model);
    bool has_last_word = status < 0 && up->caller_fd < 0;
    if (up->log_fd >= 0 && !has_last_word && lseek(up->log_fd, 0, SEEK_END) == 0)
        unlinkat(up->dir_fd, LOG_NAME, 0);
    return status;
}

static int supervise_detached(struct supervisor *up, int caller_fd, struct err *err) {
    setsid();
    /* Until the weights are loaded, killing the caller takes everything with it. */
    signals_follow(caller_fd);
    up->caller_fd = caller_fd;
    int status = supervise(up, err);
    if (status == 0 || up->caller_fd < 0) return status;
    daemon_report(up->caller_fd, err); /* the caller tells the user */
    return 0;
}

static int await_supervisor(struct child *supervisor, struct err *err) {
    if (child_await_report(supervisor, err) == 0) return 0;
    if (signals_stop() && child_is_running(supervisor)) kill(supervisor->pid, SIGTERM);
    /* It is never killed, since it has children of its own to see off. */
    while (child_is_running(supervisor)) signals_wait(-1, SIGNALS_NO_DEADLINE);
    return -1;
}

int up_run(struct options *options, struct err *err) {
    struct supervisor up = {options, .dir_fd = -1, .log_fd = -1, .caller_fd = -1};
    if (!is_given(options->detach)) return supervise(&up, err);

    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) < 0)
        return err_sys(err, "cannot detach");
    pid_t pid = fork();
    if (pid < 0) return err_sys(err, "cannot detach");
    close(ends[pid == 0 ? 0 : 1]);
    if (pid == 0) return supervise_detached(&up, ends[1], err);
    return await_supervisor(&(struct child){.name = "the supervisor", .pid = pid, .link = ends[0]},
                            err);
}
