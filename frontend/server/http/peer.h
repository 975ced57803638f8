/* Who is at the other end of a connection, as a salt (server/api/salt.h): 0 for the Unix user who
 * runs this process, and another for each other user of this machine and for each other host. */
#ifndef NTX_FRONTEND_SERVER_HTTP_PEER_H
#define NTX_FRONTEND_SERVER_HTTP_PEER_H

#include <stdint.h>

/* `fd` is a connected TCP socket. Does not block. */
uint64_t peer_salt(int fd);

#endif
