#include "shared/ipc/daemon.h"

#include <errno.h>
#include <signal.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "shared/ipc/notify.h"
#include "shared/ipc/socket.h"
#include "shared/ipc/trust.h"
#include "shared/log.h"
#include "shared/util.h"

enum { ACCEPT_PAUSE_MS = 100, ORPHAN_CHECK_MS = 2000, MAX_HANDLES = 6 };

struct daemon {
    struct daemon_config config;
    struct trust_guests guests;
    char *address;
    int socket;
    struct stat socket_file; /* to tell ours from a successor's */
    uv_poll_t listener, launcher;
    uv_timer_t pause, orphan_check;
    uv_signal_t terminate, interrupt;
    uv_handle_t *handles[MAX_HANDLES]; /* those of the above that are open */
    int n_handles;
    bool is_stopping;
};

char *daemon_default_run_dir(void) {
    const char *dir = getenv("NTX_RUN_DIR");
    if (dir && *dir) return xstrdup(dir);
    dir = getenv("XDG_RUNTIME_DIR");
    if (dir && *dir) return xasprintf("%s/ntx", dir);
    return xasprintf(TRUST_GUESSABLE_DIR, geteuid());
}

int daemon_make_run_dir(const char *dir, struct err *err) {
    struct stat link, status;
    if ((mkdir(dir, S_IRWXU) < 0 && errno != EEXIST) || lstat(dir, &link) < 0 ||
        stat(dir, &status) < 0)
        return err_sys(err, "cannot make the run directory %s", dir);
    if (!S_ISDIR(status.st_mode))
        return err_set(err, ENOTDIR, "the run directory %s is not a folder", dir);
    if (!trust_is_own(link.st_uid) || !trust_is_own(status.st_uid))
        return err_set(err, EACCES,
                       "the run directory %s belongs to another user; name another in NTX_RUN_DIR",
                       dir);
    /* Under the sticky bit others can add names, but cannot remove or replace ours. */
    if (status.st_mode & (S_IWGRP | S_IWOTH) && !(status.st_mode & S_ISVTX))
        return err_set(err, EACCES, "others can write to the run directory %s; `chmod go-w` it",
                       dir);
    return 0;
}

static void stop(struct daemon *daemon) {
    if (daemon->is_stopping) return;
    daemon->is_stopping = true;
    daemon->config.on_stop(daemon->config.context);
}

static void on_signal(uv_signal_t *handle, int number) {
    (void)number;
    stop(handle->data);
}

/* The launcher never writes, so any event means that it has closed its end. */
static void on_launcher_gone(uv_poll_t *handle, int status, int events) {
    (void)status, (void)events;
    uv_poll_stop(handle);
    stop(handle->data);
}

static void admit(struct daemon *daemon, int socket) {
    if (!trust_client(&daemon->guests, socket)) {
        log_debug("refused a process of another user");
        close(socket);
        return;
    }
    struct err err;
    struct channel *channel = channel_offer(socket, daemon->config.protocol, &err);
    if (channel)
        daemon->config.on_peer(daemon->config.context, channel);
    else
        log_line(err.code == EPIPE ? LOG_VERBOSE : LOG_NORMAL, "%s", err.text);
}

static void on_connection(uv_poll_t *handle, int status, int events);

static void on_pause_over(uv_timer_t *timer) {
    struct daemon *daemon = timer->data;
    uv_poll_start(&daemon->listener, UV_READABLE, on_connection);
}

static void on_connection(uv_poll_t *handle, int status, int events) {
    (void)status, (void)events;
    struct daemon *daemon = handle->data;
    int socket = accept4(daemon->socket, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (socket >= 0) {
        admit(daemon, socket);
    } else if (errno != EAGAIN) {
        /* Out of descriptors or memory: the connection stays queued, and the loop would spin. */
        uv_poll_stop(handle);
        uv_timer_start(&daemon->pause, on_pause_over, ACCEPT_PAUSE_MS, 0);
    }
}

static bool has_socket_file(const struct daemon *daemon) {
    struct stat now;
    return S_ISSOCK(daemon->socket_file.st_mode) && lstat(daemon->address, &now) == 0 &&
           now.st_dev == daemon->socket_file.st_dev && now.st_ino == daemon->socket_file.st_ino;
}

static void on_orphan_check(uv_timer_t *timer) {
    struct daemon *daemon = timer->data;
    if (*daemon->config.n_peers > 0 || has_socket_file(daemon)) return;
    log_note("stopping, since %s has been removed", daemon->address);
    stop(daemon);
}

/* Takes charge of a handle, given the result of initializing it, and passes that on. */
static int own(struct daemon *daemon, void *handle, int status) {
    if (status < 0) return status;
    daemon->handles[daemon->n_handles++] = handle;
    uv_handle_set_data(handle, daemon);
    return 0;
}

static int watch_signal(struct daemon *daemon, uv_loop_t *loop, uv_signal_t *handle, int number) {
    int status = own(daemon, handle, uv_signal_init(loop, handle));
    return status < 0 ? status : uv_signal_start(handle, on_signal, number);
}

static int watch_fd(struct daemon *daemon, uv_loop_t *loop, uv_poll_t *handle, int fd,
                    uv_poll_cb on_readable) {
    int status = own(daemon, handle, uv_poll_init(loop, handle, fd));
    return status < 0 ? status : uv_poll_start(handle, UV_READABLE, on_readable);
}

/* A socket's file gets its mode from the umask, and guests must be able to connect. */
static int listen_for_peers(const struct daemon *daemon, struct err *err) {
    const struct daemon_config *config = &daemon->config;
    mode_t mask = umask(config->user || config->group ? 0111 : 0177);
    int socket = config->launcher_fd >= 0 ? socket_listen_alone(daemon->address, err)
                                          : socket_listen(daemon->address, err);
    umask(mask);
    return socket;
}

static int start(struct daemon *daemon, uv_loop_t *loop, struct err *err) {
    /* Signals come first: once the socket exists, no SIGTERM may leave it behind. */
    int status = own(daemon, &daemon->pause, uv_timer_init(loop, &daemon->pause));
    if (status == 0) status = watch_signal(daemon, loop, &daemon->terminate, SIGTERM);
    if (status == 0) status = watch_signal(daemon, loop, &daemon->interrupt, SIGINT);
    if (status < 0) return err_set(err, -status, "cannot watch signals: %s", strerror(-status));

    int launcher_fd = daemon->config.launcher_fd;
    if (launcher_fd >= 0)
        status = watch_fd(daemon, loop, &daemon->launcher, launcher_fd, on_launcher_gone);
    if (status < 0)
        return err_set(err, -status, "cannot watch the launcher's descriptor %d: %s", launcher_fd,
                       strerror(-status));

    daemon->socket = listen_for_peers(daemon, err);
    if (daemon->socket < 0) return -1;
    if (daemon->address[0] != '@' && lstat(daemon->address, &daemon->socket_file) == 0 &&
        daemon->config.n_peers &&
        own(daemon, &daemon->orphan_check, uv_timer_init(loop, &daemon->orphan_check)) == 0)
        uv_timer_start(&daemon->orphan_check, on_orphan_check, ORPHAN_CHECK_MS, ORPHAN_CHECK_MS);
    status = watch_fd(daemon, loop, &daemon->listener, daemon->socket, on_connection);
    if (status < 0)
        return err_set(err, -status, "cannot watch %s: %s", daemon->address, strerror(-status));
    return 0;
}

/* Descriptors sent but not yet received count against this limit too, so under the usual 1024 a
 * few peers that stop reading could keep all others from being greeted. */
static void raise_descriptor_limit(void) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) < 0) return;
    limit.rlim_cur = limit.rlim_max;
    setrlimit(RLIMIT_NOFILE, &limit);
}

struct daemon *daemon_open(uv_loop_t *loop, const struct daemon_config *config, struct err *err) {
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN); /* `ulimit -f` also bounds shared memory: get an error instead */
    raise_descriptor_limit();

    struct daemon *daemon = xcalloc(1, sizeof *daemon);
    daemon->config = *config;
    daemon->address = xstrdup(config->address);
    daemon->socket = -1;
    if (config->launcher_fd < 0) notify_connect();
    if (trust_guests_init(&daemon->guests, config->user, config->group, err) == 0 &&
        start(daemon, loop, err) == 0)
        return daemon;
    daemon_close(daemon);
    return NULL;
}

static void on_closed(uv_handle_t *handle) {
    struct daemon *daemon = handle->data;
    if (--daemon->n_handles == 0) free(daemon);
}

void daemon_close(struct daemon *daemon) {
    if (!daemon) return;
    daemon->is_stopping = true;
    if (has_socket_file(daemon)) unlink(daemon->address);
    free(daemon->address);
    for (int i = 0; i < daemon->n_handles; i++) uv_close(daemon->handles[i], on_closed);
    if (daemon->socket >= 0) close(daemon->socket);
    if (daemon->n_handles == 0) free(daemon);
}

void daemon_report(int launcher_fd, const struct err *failure) {
    struct err report = {0};
    /* Code 0 would say that all is well. */
    if (failure) err_format(&report, failure->code ? failure->code : EIO, "%s", failure->text);
    bool is_sent = launcher_fd >= 0 &&
                   send(launcher_fd, &report, sizeof report, MSG_NOSIGNAL) == sizeof report;
    if (failure && !is_sent) log_error("%s", failure->text);
    if (!failure && launcher_fd < 0) notify_ready();
}
