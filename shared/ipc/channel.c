/* Whoever holds an eventfd shares its counter and its O_NONBLOCK flag, and so can make another's
 * read or write block. Hence the server never reads or writes one that the client holds:
 *
 *   to the server   the client writes an eventfd, which the server only watches for edges
 *   to the client   the server writes a private eventfd, and hands over an epoll that watches it
 *
 * The server makes every object itself, so it never has to judge a descriptor from a client. */
#include "shared/ipc/channel.h"

#include <errno.h>
#include <poll.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <unistd.h>

#include "shared/ipc/ring.h"
#include "shared/ipc/shm.h"
#include "shared/ipc/socket.h"
#include "shared/ipc/trust.h"
#include "shared/util.h"

_Static_assert((int)CHANNEL_SLOTS == RING_SLOTS, "a channel is two rings");
_Static_assert((int)CHANNEL_MESSAGE_BYTES == RING_MESSAGE_BYTES, "a channel is two rings");

enum {
    CHANNEL_MAGIC = 0x3178746e, /* "ntx1" */
    HANDSHAKE_TIMEOUT_S = 10,
    HAS_DESCRIPTOR = 1, /* a message's flag: one waits for it on the socket */
};

/* The server's first packet, and the descriptors that come with it. */
struct hello {
    uint32_t magic, version;
    uint64_t arena_bytes;
    char name[32];
};
enum { HELLO_MEMORY, HELLO_SERVER_BELL, HELLO_CLIENT_BELL, HELLO_N_FDS };

struct channel_memory {
    struct ring_memory to_server, to_client;
    alignas(4096) uint8_t arena[];
};

struct channel {
    const char *peer_name;
    struct ucred peer;
    int socket;
    int out_bell; /* an eventfd */
    int in_bell;  /* the server's is an eventfd, the client's an epoll */
    int poller;   /* an epoll of in_bell and the socket's hang-up */
    bool is_client, is_hung_up;
    struct channel_memory *memory;
    size_t memory_bytes;
    struct ring in, out;
};

static void close_if_open(int fd) {
    if (fd >= 0) close(fd);
}

void channel_close(struct channel *channel) {
    if (!channel) return;
    if (channel->memory) munmap(channel->memory, channel->memory_bytes);
    close_if_open(channel->poller);
    close_if_open(channel->in_bell);
    close_if_open(channel->out_bell);
    close(channel->socket);
    free(channel);
}

static struct channel *channel_new(int socket, const struct channel_protocol *protocol,
                                   bool is_client) {
    struct channel *channel = xcalloc(1, sizeof *channel);
    channel->peer_name = is_client ? protocol->name : "the client";
    channel->socket = socket;
    channel->out_bell = channel->in_bell = channel->poller = -1;
    channel->is_client = is_client;
    channel->memory_bytes = sizeof *channel->memory + protocol->arena_bytes;
    return channel;
}

static int identify_peer(struct channel *channel, struct err *err) {
    socklen_t size = sizeof channel->peer;
    if (getsockopt(channel->socket, SOL_SOCKET, SO_PEERCRED, &channel->peer, &size) < 0)
        return err_sys(err, "cannot tell who is at the other end of a socket");
    return 0;
}

static int watch(int epoll, int fd, uint32_t events) {
    return epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &(struct epoll_event){events, {.fd = fd}});
}

/* What both sides do once they have their bells. */
static int start(struct channel *channel, int memory_fd, struct err *err) {
    channel->poller = epoll_create1(EPOLL_CLOEXEC);
    if (channel->poller < 0 || watch(channel->poller, channel->socket, EPOLLRDHUP) < 0 ||
        watch(channel->poller, channel->in_bell, EPOLLIN | (channel->is_client ? 0 : EPOLLET)) < 0)
        return err_sys(err, "cannot watch a channel");

    struct channel_memory *memory =
        shm_map(memory_fd, channel->memory_bytes, PROT_READ | PROT_WRITE, err);
    if (!memory) return -1;
    channel->memory = memory;
    channel->in.memory = channel->is_client ? &memory->to_client : &memory->to_server;
    channel->out.memory = channel->is_client ? &memory->to_server : &memory->to_client;
    return 0;
}

static int send_hello(struct channel *channel, const struct channel_protocol *protocol,
                      int memory_fd, struct err *err) {
    struct hello hello = {CHANNEL_MAGIC, protocol->version, protocol->arena_bytes, ""};
    snprintf(hello.name, sizeof hello.name, "%s", protocol->name);
    int client_bell = epoll_create1(EPOLL_CLOEXEC);
    int fds[] = {[HELLO_MEMORY] = memory_fd,
                 [HELLO_SERVER_BELL] = channel->in_bell,
                 [HELLO_CLIENT_BELL] = client_bell};
    int result = 0;
    if (client_bell < 0 || watch(client_bell, channel->out_bell, EPOLLIN | EPOLLET) < 0 ||
        socket_send(channel->socket, &hello, sizeof hello, fds, HELLO_N_FDS) < 0)
        result = err_sys(err, "cannot greet a client");
    close_if_open(client_bell);
    return result;
}

static int offer(struct channel *channel, const struct channel_protocol *protocol,
                 struct err *err) {
    if (identify_peer(channel, err) < 0) return -1;
    channel->in_bell = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
    channel->out_bell = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
    if (channel->in_bell < 0 || channel->out_bell < 0)
        return err_sys(err, "cannot make an eventfd");

    int memory_fd = shm_create("ntx-channel", channel->memory_bytes, err);
    if (memory_fd < 0) return -1;
    bool is_offered = shm_seal_writable(memory_fd, err) == 0 &&
                      start(channel, memory_fd, err) == 0 &&
                      send_hello(channel, protocol, memory_fd, err) == 0;
    close(memory_fd);
    return is_offered ? 0 : -1;
}

struct channel *channel_offer(int socket, const struct channel_protocol *protocol,
                              struct err *err) {
    struct channel *channel = channel_new(socket, protocol, false);
    if (offer(channel, protocol, err) == 0) return channel;
    channel_close(channel);
    return NULL;
}

static int await_hello(const struct channel *channel, struct err *err) {
    uint64_t deadline_ns = now_ns() + HANDSHAKE_TIMEOUT_S * UINT64_C(1000000000);
    int n_ready;
    do {
        int left_ms = (int)(sub_or_zero(deadline_ns, now_ns()) / 1000000);
        n_ready = poll(&(struct pollfd){channel->socket, POLLIN, 0}, 1, left_ms);
    } while (n_ready < 0 && errno == EINTR);
    if (n_ready > 0) return 0;
    return err_set(err, ETIMEDOUT, "%s (process %d) has not answered in %d s", channel->peer_name,
                   channel->peer.pid, HANDSHAKE_TIMEOUT_S);
}

static int check_hello(const struct hello *hello, ssize_t size,
                       const struct channel_protocol *protocol, struct err *err) {
    if (size <= 0)
        return err_set(err, ECONNRESET, "%s hung up: it is stopping, or does not admit this user",
                       protocol->name);
    if (size != sizeof *hello || hello->magic != CHANNEL_MAGIC)
        return err_set(err, EPROTO, "what listens there is not this version of %s", protocol->name);
    if (strncmp(hello->name, protocol->name, sizeof hello->name) != 0)
        return err_set(err, EPROTO, "%.*s listens there, not %s", (int)sizeof hello->name,
                       hello->name, protocol->name);
    if (hello->version != protocol->version || hello->arena_bytes != protocol->arena_bytes)
        return err_set(err, EPROTO,
                       "%s speaks protocol version %u and this program %u; stop it and start the "
                       "one that came with this program",
                       protocol->name, hello->version, protocol->version);
    return 0;
}

static int handshake(struct channel *channel, const char *address,
                     const struct channel_protocol *protocol, struct err *err) {
    if (identify_peer(channel, err) < 0) return -1;
    if (!trust_server(channel->peer.uid, address))
        return err_set(err, EACCES, "it belongs to user %u, who is neither root nor this user",
                       channel->peer.uid);
    if (await_hello(channel, err) < 0) return -1;

    struct hello hello;
    int fds[HELLO_N_FDS];
    ssize_t size = socket_receive(channel->socket, &hello, sizeof hello, fds, HELLO_N_FDS);
    channel->out_bell = fds[HELLO_SERVER_BELL];
    channel->in_bell = fds[HELLO_CLIENT_BELL];
    int result = check_hello(&hello, size, protocol, err);
    if (result == 0 && channel->in_bell < 0)
        result = err_set(err, EMFILE, "its descriptors did not arrive; is `ulimit -n` too low?");
    if (result == 0) result = start(channel, fds[HELLO_MEMORY], err);
    close_if_open(fds[HELLO_MEMORY]);
    return result;
}

struct channel *channel_connect(const char *address, const struct channel_protocol *protocol,
                                struct err *err) {
    int socket = socket_connect(address, err);
    if (socket < 0) return NULL;
    struct channel *channel = channel_new(socket, protocol, true);
    if (handshake(channel, address, protocol, err) == 0) return channel;
    err_prefix(err, "cannot connect to %s", address);
    channel_close(channel);
    return NULL;
}

void channel_hang_up(struct channel *channel, const struct err *why) {
    if (why) send(channel->socket, why, sizeof *why, MSG_DONTWAIT | MSG_NOSIGNAL);
    shutdown(channel->socket, SHUT_WR);
}

static int peer_is_gone(const struct channel *channel, struct err *err) {
    struct err last_words;
    if (channel->is_client && recv(channel->socket, &last_words, sizeof last_words,
                                   MSG_DONTWAIT | MSG_PEEK) == sizeof last_words) {
        err_adopt(err, &last_words);
        err->code = EPIPE;
        return -1;
    }
    return err_set(err, EPIPE, "%s (process %d) has gone", channel->peer_name, channel->peer.pid);
}

int channel_send(struct channel *channel, const void *message, size_t size, int fd,
                 struct err *err) {
    if (!ring_has_room(&channel->out))
        return err_set(err, EAGAIN, "%s has stopped reading its messages", channel->peer_name);
    /* The descriptor goes first, so that it is there when the message is seen. */
    if (fd >= 0 && socket_send(channel->socket, "", 1, &fd, 1) < 0) {
        if (errno == EPIPE || errno == ECONNRESET) return peer_is_gone(channel, err);
        return err_sys(err, "cannot send a descriptor to %s", channel->peer_name);
    }
    ring_push(&channel->out, message, size, fd >= 0 ? HAS_DESCRIPTOR : 0);
    if (eventfd_write(channel->out_bell, 1) < 0)
        return err_sys(err, "cannot wake %s", channel->peer_name);
    return 0;
}

static int pop(struct channel *channel, void *message, size_t size, int *fd, struct err *err) {
    uint32_t flags;
    int count = ring_pop(&channel->in, message, size, &flags, err);
    if (count < 0) return err_wrap(err, "%s broke its channel", channel->peer_name);
    if (count == 0 || !(flags & HAS_DESCRIPTOR)) return count;

    if (!fd) return err_set(err, EPROTO, "%s sent an unwanted descriptor", channel->peer_name);
    char byte;
    ssize_t received = socket_receive(channel->socket, &byte, 1, fd, 1);
    if (*fd >= 0) return 1;
    return err_set(err, EPROTO, "a descriptor from %s did not arrive%s", channel->peer_name,
                   received > 0 ? "; is `ulimit -n` too low?" : "");
}

/* Quiets the bell and notices a hang-up. */
static void take_events(struct channel *channel) {
    struct epoll_event events[2], edge;
    int count = epoll_wait(channel->poller, events, ARRAY_SIZE(events), 0);
    for (int i = 0; i < count; i++) {
        if (events[i].data.fd == channel->socket)
            channel->is_hung_up = true;
        else if (channel->is_client)
            epoll_wait(channel->in_bell, &edge, 1, 0);
    }
}

int channel_receive(struct channel *channel, void *message, size_t size, int *fd, struct err *err) {
    if (fd) *fd = -1;
    int count = pop(channel, message, size, fd, err);
    if (count != 0) return count;
    /* A message that came before this point is found below; a later one rings the bell again. */
    take_events(channel);
    count = pop(channel, message, size, fd, err);
    return count == 0 && channel->is_hung_up ? peer_is_gone(channel, err) : count;
}

int channel_poll_fd(const struct channel *channel) {
    return channel->poller;
}

int channel_socket(const struct channel *channel) {
    return channel->socket;
}

void *channel_arena(const struct channel *channel) {
    return channel->memory->arena;
}

struct ucred channel_peer(const struct channel *channel) {
    return channel->peer;
}
