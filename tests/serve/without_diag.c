/* Preloaded, it makes the kernel answer as one without tcp_diag does: each question about a socket
 * names a protocol for which no kernel has such a module. */
#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <string.h>
#include <sys/socket.h>

enum { EXPERIMENTAL_PROTOCOL = 253 };

ssize_t send(int fd, const void *buf, size_t n, int flags) {
    struct {
        struct nlmsghdr header;
        struct inet_diag_req_v2 body;
    } request = {0};
    if (n == sizeof request) memcpy(&request, buf, n);
    if (request.header.nlmsg_len == n && request.header.nlmsg_type == SOCK_DIAG_BY_FAMILY) {
        request.body.sdiag_protocol = EXPERIMENTAL_PROTOCOL;
        buf = &request;
    }
    return sendto(fd, buf, n, flags, NULL, 0);
}
