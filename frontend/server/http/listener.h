/* The socket that the server listens on. */
#ifndef NTX_FRONTEND_SERVER_HTTP_LISTENER_H
#define NTX_FRONTEND_SERVER_HTTP_LISTENER_H

#include <stdbool.h>
#include <stdint.h>

#include "shared/err.h"

struct listener {
    int fd;           /* or -1 */
    bool is_loopback; /* only this machine can reach it */
    char url[128];    /* with the port that it got */
};

/* `host` is an address or a name, and port 0 takes any free one. Blocks while it looks a name up.
 * Call listener_close either way; it may be repeated. */
int listener_open(struct listener *listener, const char *host, uint16_t port, struct err *err);
void listener_close(struct listener *listener);

#endif
