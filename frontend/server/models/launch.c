#include "frontend/server/models/launch.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "shared/ipc/socket.h"
#include "shared/util.h"

struct launch {
    uv_poll_t poll;
    int socket;
    size_t answer_bytes;
    launch_fn *on_answer;
    void *context;
};

static void on_readable(uv_poll_t *handle, int status, int events) {
    (void)status, (void)events;
    struct launch *launch = handle->data;
    union launch_answer answer;
    ssize_t size = recv(launch->socket, &answer, sizeof answer, MSG_DONTWAIT);
    if (size < 0 && errno == EAGAIN) return;
    bool is_whole = size == (ssize_t)launch->answer_bytes;
    if (!is_whole) uv_poll_stop(handle);
    launch->on_answer(launch->context, is_whole ? &answer : NULL);
}

struct launch *launch_open(uv_loop_t *loop, int launcher_fd, const struct launch_request *request,
                           launch_fn *on_answer, void *context, struct err *err) {
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) < 0) {
        err_format_errno(err, "cannot make a socket");
        return NULL;
    }
    struct launch *launch = xcalloc(1, sizeof *launch);
    *launch = (struct launch){.socket = ends[0], .on_answer = on_answer, .context = context};
    launch->answer_bytes =
        request->kind == LAUNCH_LIST ? sizeof(struct launch_model) : sizeof(struct launch_report);
    int status = socket_send(launcher_fd, request, sizeof *request, &ends[1], 1) < 0
                     ? -errno
                     : uv_poll_init(loop, &launch->poll, ends[0]);
    close(ends[1]);
    if (status < 0) {
        err_format(err, -status, "cannot ask the launcher: %s", strerror(-status));
        close(ends[0]);
        free(launch);
        return NULL;
    }
    launch->poll.data = launch;
    uv_poll_start(&launch->poll, UV_READABLE, on_readable);
    return launch;
}

void launch_stop(struct launch *launch) {
    shutdown(launch->socket, SHUT_WR);
}

static void on_closed(uv_handle_t *handle) {
    free(handle->data);
}

void launch_close(struct launch *launch) {
    if (!launch) return;
    uv_close((uv_handle_t *)&launch->poll, on_closed);
    close(launch->socket);
}
