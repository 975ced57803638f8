/* A link between two ntx processes. A Unix socket carries the handshake and file descriptors, and
 * its closing means that the peer is gone. Messages travel through two rings in shared memory,
 * each with an eventfd. Nothing that a client does can block or crash the server. A client checks
 * all that it receives too, and talks only to a server that it has cause to trust (trust.h).
 * One thread at a time may use a channel. */
#ifndef NTX_SHARED_IPC_CHANNEL_H
#define NTX_SHARED_IPC_CHANNEL_H

#include <stddef.h>
#include <stdint.h>
#include <sys/socket.h>

#include "shared/err.h"

enum { CHANNEL_MESSAGE_BYTES = 1280, CHANNEL_SLOTS = 256 };

struct channel_protocol {
    const char *name; /* of the serving program; both sides must agree on it and the version */
    uint32_t version;
    size_t arena_bytes; /* bulk memory that both sides may write; may be 0 */
};

struct channel;

/* An address is a path, or "@name" in the abstract namespace, which leaves nothing on disk. */

/* The client's side; blocks for the handshake, up to 10 s. ECONNREFUSED or ENOENT: nobody listens
 * there. */
struct channel *channel_connect(const char *address, const struct channel_protocol *protocol,
                                struct err *err);

/* The server's side of an accepted socket, which it takes over even on failure. Never blocks. */
struct channel *channel_offer(int socket, const struct channel_protocol *protocol, struct err *err);

void channel_close(struct channel *channel);

/* For a server: the client finds it gone, although the memory stays mapped until channel_close.
 * `why`, unless NULL, becomes the text of the client's EPIPE. */
void channel_hang_up(struct channel *channel, const struct err *why);

/* Never blocks. `fd`, unless -1, travels with the message and stays the caller's. Fails with
 * EAGAIN if the peer has CHANNEL_SLOTS messages unread. */
int channel_send(struct channel *channel, const void *message, size_t size, int fd,
                 struct err *err);

/* Never blocks. Copies the next message out, cut or zero-filled to `size`, and returns 1; or 0 if
 * there is none; or -1 if the peer broke the ring, or is gone (EPIPE) and all that it sent has been
 * read. `*fd` gets the message's descriptor or -1; pass NULL to accept none. */
int channel_receive(struct channel *channel, void *message, size_t size, int *fd, struct err *err);

/* Readable when channel_receive may have news. Receive until 0 before waiting again. */
int channel_poll_fd(const struct channel *channel);

/* The socket, for watching for a hang-up from another thread. */
int channel_socket(const struct channel *channel);

void *channel_arena(const struct channel *channel);
struct ucred channel_peer(const struct channel *channel);

#endif
