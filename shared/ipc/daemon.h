/* What the ioserver and the worker share as daemons: a listening socket on a libuv loop that admits
 * peers by their credentials, the signals that stop them, and the line to the launcher. */
#ifndef NTX_SHARED_IPC_DAEMON_H
#define NTX_SHARED_IPC_DAEMON_H

#include <uv.h>

#include "shared/err.h"
#include "shared/ipc/channel.h"

/* The sockets' names inside a run directory. */
#define DAEMON_IOSERVER_SOCKET "ioserver.sock"
#define DAEMON_GPUWORKER_SOCKET "gpuworker.sock"

/* $NTX_RUN_DIR, else $XDG_RUNTIME_DIR/ntx, else /tmp/ntx-UID. The caller frees it. */
char *daemon_default_run_dir(void);

/* Makes `dir` with mode 0700 if it is missing, and refuses one that another user could control. */
int daemon_make_run_dir(const char *dir, struct err *err);

struct daemon_config {
    const char *address; /* as in channel.h; a stale socket there is replaced, a live one is not */
    const struct channel_protocol *protocol;
    int launcher_fd; /* see daemon_report; -1 when started by hand */
    void *context;
    void (*on_peer)(void *context, struct channel *channel); /* takes the channel over */
    void (*on_stop)(void *context); /* once: SIGTERM, SIGINT, or the launcher has gone */
    const char *user, *group;       /* whom else to admit: a name or a number, or NULL */
    /* May be NULL. Else, once the socket's file is gone and this is 0, on_stop is called: nobody
     * could use the daemon or ask it to stop. A logout removes the run directory. */
    const uint32_t *n_peers;
};

struct daemon;

/* Listens, admits peers as trust.h says, and ignores SIGPIPE. Nothing that comes after it makes a
 * socket or looks up a name, so a sandbox may follow. */
struct daemon *daemon_open(uv_loop_t *loop, const struct daemon_config *config, struct err *err);

/* Removes the socket and closes the handles; the loop must run once more to free them. */
void daemon_close(struct daemon *daemon);

/* Says how starting went: `failure`, or NULL once the daemon listens. A launcher holds the other
 * end of the stream socket `launcher_fd` and reads one struct err from it, with code 0 for success;
 * it closes its end to stop the daemon. Without a launcher a failure is logged, and success
 * goes to any service manager. */
void daemon_report(int launcher_fd, const struct err *failure);

#endif
