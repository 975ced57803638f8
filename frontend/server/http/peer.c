#include "frontend/server/http/peer.h"

#include <errno.h>
#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <netinet/in.h>
#include <stdbool.h>
#include <sys/socket.h>
#include <unistd.h>

#include "frontend/server/api/salt.h"
#include "shared/log.h"
#include "shared/util.h"

#define BYTES_OF(value) ((struct span){(const char *)&(value), sizeof(value)})

struct socket_end {
    uint8_t family;
    uint16_t port;  /* these two in network order */
    uint32_t ip[4]; /* IPv4 fills the first, also if the socket is of IPv6 */
    uint32_t interface;
};

union socket_address {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
};

static struct socket_end end_of(const union socket_address *address) {
    if (address->any.sa_family == AF_INET)
        return (struct socket_end){AF_INET, address->v4.sin_port, {address->v4.sin_addr.s_addr}, 0};
    const struct in6_addr *ip = &address->v6.sin6_addr;
    if (IN6_IS_ADDR_V4MAPPED(ip))
        return (struct socket_end){AF_INET, address->v6.sin6_port, {ip->s6_addr32[3]}, 0};
    struct socket_end end = {AF_INET6, address->v6.sin6_port,
                             .interface = address->v6.sin6_scope_id};
    memcpy(end.ip, ip, sizeof end.ip);
    return end;
}

/* Asks the kernel for the peer's own socket. Returns 0, ENOENT if it is not on this machine, or
 * another errno value if there is no telling. */
static int find_user(const struct socket_end *peer, const struct socket_end *own, uint32_t *uid) {
    struct {
        struct nlmsghdr header;
        struct inet_diag_req_v2 body;
    } request = {
        {sizeof request, SOCK_DIAG_BY_FAMILY, .nlmsg_flags = NLM_F_REQUEST},
        {peer->family, IPPROTO_TCP, .idiag_states = UINT32_MAX,
         .id = {peer->port, own->port, .idiag_if = peer->interface,
                .idiag_cookie = {INET_DIAG_NOCOOKIE, INET_DIAG_NOCOOKIE}}},
    };
    memcpy(request.body.id.idiag_src, peer->ip, sizeof peer->ip);
    memcpy(request.body.id.idiag_dst, own->ip, sizeof own->ip);
    struct {
        struct nlmsghdr header;
        union {
            struct inet_diag_msg found;
            struct nlmsgerr failure;
        };
    } reply = {0};

    int fd = socket(AF_NETLINK, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, NETLINK_SOCK_DIAG);
    bool has_reply = fd >= 0 && send(fd, &request, sizeof request, 0) >= 0 &&
                     recv(fd, &reply, sizeof reply, 0) >= 0;
    int code = errno;
    if (fd >= 0) close(fd);
    if (!has_reply) return code;
    if (reply.header.nlmsg_type != SOCK_DIAG_BY_FAMILY)
        return reply.failure.error < 0 ? -reply.failure.error : EPROTO;
    /* For want of a connection the kernel gives a listener on that port, such as our own; and a
     * socket that has been closed reads as root's. */
    if (reply.found.id.idiag_dport != own->port || reply.found.idiag_inode == 0) return ENOENT;
    *uid = reply.found.idiag_uid;
    return 0;
}

static bool is_local(const struct socket_end *peer, const struct socket_end *own) {
    return memcmp(peer->ip, own->ip, sizeof peer->ip) == 0 ||
           (peer->family == AF_INET && ntohl(peer->ip[0]) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET);
}

/* A local peer whose user is unknown shares prefixes only with its own connection. */
static uint64_t salt_of_connection(int fd, int code) {
    static bool has_told;
    if (!has_told && code != ENOENT)
        log_note("cannot tell which user a connection is from (%s), so cached prompts are reused "
                 "only within a connection; ntx needs AF_NETLINK sockets and the kernel's module "
                 "tcp_diag for that",
                 strerror(code));
    has_told |= code != ENOENT;
    uint64_t cookie[2] = {now_ns(), (uint64_t)getpid()};
    getsockopt(fd, SOL_SOCKET, SO_COOKIE, cookie, &(socklen_t){sizeof *cookie});
    return salt_add(WORK_SALT_TRANSIENT, "connection", BYTES_OF(cookie));
}

uint64_t peer_salt(int fd) {
    union socket_address theirs = {.v6 = {0}}, ours = {.v6 = {0}};
    if (getpeername(fd, &theirs.any, &(socklen_t){sizeof theirs}) < 0 ||
        getsockname(fd, &ours.any, &(socklen_t){sizeof ours}) < 0)
        return salt_of_connection(fd, ENOENT); /* it has gone */
    struct socket_end peer = end_of(&theirs), own = end_of(&ours);
    uint32_t uid = 0;
    int code = find_user(&peer, &own, &uid);
    if (code == 0) return uid == geteuid() ? 0 : salt_add(0, "user", BYTES_OF(uid));
    /* A kernel without tcp_diag says ENOENT of every socket, even of ours. */
    if (code == ENOENT && find_user(&own, &peer, &uid) == ENOENT) code = EPROTONOSUPPORT;
    if (code != ENOENT && is_local(&peer, &own)) return salt_of_connection(fd, code);
    return salt_add(0, "host", BYTES_OF(peer.ip));
}
