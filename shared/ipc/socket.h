/* Unix packet sockets: addresses as in channel.h, and packets that carry descriptors. */
#ifndef NTX_SHARED_IPC_SOCKET_H
#define NTX_SHARED_IPC_SOCKET_H

#include <stddef.h>
#include <sys/types.h>

#include "shared/err.h"

enum { SOCKET_MAX_FDS = 3 };

/* Each returns a socket that never blocks. Connecting fails with EAGAIN if the backlog is full. */
int socket_connect(const char *address, struct err *err);
int socket_listen(const char *address, struct err *err); /* replaces a stale socket, nothing else */

/* For those who know that no other daemon is starting at `address`, as the holder of a lock on its
 * folder does. */
int socket_listen_alone(const char *address, struct err *err);
int socket_remove_stale(const char *path, struct err *err);

/* For another program's socket. This one may block. */
int socket_connect_datagram(const char *address, struct err *err);

/* Never blocks; the descriptors stay the caller's. On failure: -1 and errno. */
int socket_send(int socket, const void *packet, size_t size, const int *fds, size_t n_fds);

/* Never blocks. Returns the packet's size, cut to `size`; or 0 if the peer has hung up; or -1 and
 * errno. Fills `fds` with the descriptors that came, then with -1, and closes any beyond `n_fds`.
 */
ssize_t socket_receive(int socket, void *packet, size_t size, int *fds, size_t n_fds);

#endif
