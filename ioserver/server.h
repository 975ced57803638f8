/* Answers the requests of io_proto.h for any number of peers. Only the loop's thread may use it. */
#ifndef NTX_IOSERVER_SERVER_H
#define NTX_IOSERVER_SERVER_H

#include <uv.h>

#include "ioserver/source.h"
#include "ioserver/thread_pool.h"
#include "shared/ipc/busy_poll.h"
#include "shared/ipc/channel.h"

/* The caller fills in and owns all but `peers`. */
struct io_server {
    uv_loop_t *loop;
    struct thread_pool *reservers; /* reserve and release regions */
    struct source *sources[IO_MAX_SOURCES];
    uint32_t n_sources;
    struct source *device;     /* the one of them that regions must be attached to, or NULL */
    struct busy_poll *gathers; /* or NULL: in decoding, one comes with each token */
    struct peer *peers;
};

/* Takes the channel over. */
void server_add_peer(struct io_server *server, struct channel *channel);

/* Hangs up on every peer. The loop then runs until their reads have drained and their regions are
 * released. */
void server_drop_peers(struct io_server *server);

#endif
