#include "shared/ipc/socket.h"

#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "shared/util.h"

enum { LOCK_TRIES = 40, LOCK_PAUSE_US = 5000 };

/* Opens the folder that `path` is in. */
static int open_parent(const char *path, int flags) {
    const char *slash = strrchr(path, '/');
    char *parent = xasprintf("%.*s.", slash ? (int)(slash - path) + 1 : 0, path);
    int fd = open(parent, flags | O_DIRECTORY | O_CLOEXEC);
    free(parent);
    return fd;
}

static int attach_short(int socket, const char *address, bool is_server) {
    struct sockaddr_un name = {.sun_family = AF_UNIX};
    size_t length = strlen(address);
    if (length == 0 || length >= sizeof name.sun_path) {
        errno = length ? ENAMETOOLONG : ENOENT;
        return -1;
    }
    memcpy(name.sun_path, address, length);
    if (address[0] == '@') name.sun_path[0] = '\0';
    socklen_t size = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + length);
    return is_server ? bind(socket, (struct sockaddr *)&name, size)
                     : connect(socket, (struct sockaddr *)&name, size);
}

/* Binds or connects. sun_path holds 107 bytes, so a longer path goes by its folder's descriptor. */
static int attach(int socket, const char *address, bool is_server) {
    int result = attach_short(socket, address, is_server);
    const char *slash = strrchr(address, '/');
    if (result == 0 || errno != ENAMETOOLONG || address[0] == '@' || !slash) return result;

    int parent = open_parent(address, O_PATH);
    if (parent < 0) return -1;
    char *alias = xasprintf("/proc/self/fd/%d%s", parent, slash);
    result = attach_short(socket, alias, is_server);
    int code = errno;
    free(alias);
    close(parent);
    errno = code;
    return result;
}

static int new_socket(void) {
    return socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
}

static int connect_new(int fd, const char *address, struct err *err) {
    if (fd >= 0 && attach(fd, address, false) == 0) return fd;
    err_format_errno(err, "cannot connect to %s", address);
    if (fd >= 0) close(fd);
    return -1;
}

int socket_connect(const char *address, struct err *err) {
    return connect_new(new_socket(), address, err);
}

int socket_connect_datagram(const char *address, struct err *err) {
    return connect_new(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0), address, err);
}

int socket_remove_stale(const char *path, struct err *err) {
    struct stat status;
    if (path[0] == '@' || lstat(path, &status) < 0) return 0;
    if (!S_ISSOCK(status.st_mode))
        return err_set(err, EEXIST, "cannot listen on %s: it exists and is not a socket", path);
    struct err refusal;
    int probe = socket_connect(path, &refusal);
    if (probe >= 0)
        close(probe);
    else if (refusal.code == ECONNREFUSED && unlink(path) < 0 && errno != ENOENT)
        return err_sys(err, "cannot remove the stale socket %s", path);
    return 0;
}

/* A socket looks stale between bind and listen, so daemons that start together take turns. A turn
 * lasts microseconds; whoever holds the lock much longer is not one of them and is ignored. */
static int lock_parent(const char *path) {
    int fd = open_parent(path, O_RDONLY);
    for (int i = 0; fd >= 0 && i < LOCK_TRIES; i++) {
        if (flock(fd, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) break;
        usleep(LOCK_PAUSE_US);
    }
    return fd;
}

int socket_listen_alone(const char *address, struct err *err) {
    if (socket_remove_stale(address, err) < 0) return -1;
    int fd = new_socket();
    if (fd >= 0 && attach(fd, address, true) == 0 && listen(fd, SOMAXCONN) == 0) return fd;
    if (errno == EADDRINUSE)
        err_format(err, EADDRINUSE, "another daemon already listens on %s", address);
    else
        err_format_errno(err, "cannot listen on %s", address);
    if (fd >= 0) close(fd);
    return -1;
}

int socket_listen(const char *address, struct err *err) {
    int lock = address[0] == '@' ? -1 : lock_parent(address);
    int fd = socket_listen_alone(address, err);
    if (lock >= 0) close(lock);
    return fd;
}

union rights {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(SOCKET_MAX_FDS * sizeof(int))];
};

int socket_send(int socket, const void *packet, size_t size, const int *fds, size_t n_fds) {
    assert(n_fds > 0 && n_fds <= SOCKET_MAX_FDS);
    union rights rights = {.bytes = {0}};
    rights.header.cmsg_len = CMSG_LEN(n_fds * sizeof *fds);
    rights.header.cmsg_level = SOL_SOCKET;
    rights.header.cmsg_type = SCM_RIGHTS;
    memcpy(CMSG_DATA(&rights.header), fds, n_fds * sizeof *fds);
    struct msghdr message = {.msg_iov = &(struct iovec){(void *)packet, size},
                             .msg_iovlen = 1,
                             .msg_control = &rights,
                             .msg_controllen = CMSG_SPACE(n_fds * sizeof *fds)};
    return sendmsg(socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL) < 0 ? -1 : 0;
}

ssize_t socket_receive(int socket, void *packet, size_t size, int *fds, size_t n_fds) {
    assert(n_fds <= SOCKET_MAX_FDS);
    for (size_t i = 0; i < n_fds; i++) fds[i] = -1;
    /* The kernel installs only as many descriptors as fit, so leave it no padding to fill. */
    union rights rights = {.bytes = {0}};
    struct msghdr message = {.msg_iov = &(struct iovec){packet, size},
                             .msg_iovlen = 1,
                             .msg_control = &rights,
                             .msg_controllen = CMSG_LEN(n_fds * sizeof *fds)};
    ssize_t received = recvmsg(socket, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    /* A peer that left packets unread is reported once, ahead of the packets that it sent. */
    if (received < 0 && errno == ECONNRESET)
        received = recvmsg(socket, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    if (received >= 0 && rights.header.cmsg_type == SCM_RIGHTS)
        memcpy(fds, CMSG_DATA(&rights.header), rights.header.cmsg_len - CMSG_LEN(0));
    return received;
}
