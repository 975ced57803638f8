#include "frontend/server/http/listener.h"

#include <errno.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* Otherwise the kernel would take megabytes for a slow reader before we noticed. */
enum { MAX_UNSENT_BYTES = 64 << 10 };

union address {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
};

static bool is_loopback(const union address *address) {
    if (address->any.sa_family == AF_INET)
        return ntohl(address->v4.sin_addr.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
    const struct in6_addr *ip = &address->v6.sin6_addr;
    return IN6_IS_ADDR_LOOPBACK(ip) ||
           (IN6_IS_ADDR_V4MAPPED(ip) && ip->s6_addr[12] == IN_LOOPBACKNET);
}

/* Returns an errno value. */
static int listen_at(struct listener *listener, const struct addrinfo *address) {
    int fd = socket(address->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0) return errno;
    listener->fd = fd;
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    setsockopt(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, &(int){MAX_UNSENT_BYTES}, sizeof(int));

    union address bound = {.v6 = {0}};
    socklen_t size = sizeof bound;
    if (bind(fd, address->ai_addr, address->ai_addrlen) < 0 || listen(fd, SOMAXCONN) < 0 ||
        getsockname(fd, &bound.any, &size) < 0)
        return errno;

    char host[96], port[8];
    if (getnameinfo(&bound.any, size, host, sizeof host, port, sizeof port,
                    NI_NUMERICHOST | NI_NUMERICSERV) != 0)
        return EINVAL;
    snprintf(listener->url, sizeof listener->url,
             address->ai_family == AF_INET6 ? "http://[%s]:%s" : "http://%s:%s", host, port);
    listener->is_loopback = is_loopback(&bound);
    return 0;
}

static const char *explain(int code) {
    switch (code) {
    case EADDRINUSE: return "the port is in use; stop what holds it, or give another --port";
    case EADDRNOTAVAIL: return "this machine has no such address; give another --host";
    case EACCES: return "permission denied; give a --port above 1023";
    default: return strerror(code);
    }
}

int listener_open(struct listener *listener, const char *host, uint16_t port, struct err *err) {
    *listener = (struct listener){.fd = -1};
    char service[8];
    snprintf(service, sizeof service, "%u", port);
    struct addrinfo *addresses, hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV};
    int status = getaddrinfo(host, service, &hints, &addresses);
    if (status != 0) return err_set(err, EINVAL, "--host \"%s\": %s", host, gai_strerror(status));

    /* A busy port ends the search: a name's next address would hide that two servers share it. */
    int code = EADDRNOTAVAIL;
    for (const struct addrinfo *at = addresses; at && code && code != EADDRINUSE;
         at = at->ai_next) {
        listener_close(listener);
        code = listen_at(listener, at);
    }
    freeaddrinfo(addresses);
    if (code)
        return err_set(err, code, "cannot listen on %s port %u: %s", host, port, explain(code));
    return 0;
}

void listener_close(struct listener *listener) {
    if (listener->fd >= 0) close(listener->fd);
    listener->fd = -1;
}
