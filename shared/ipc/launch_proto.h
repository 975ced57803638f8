/* The messages between a server of several models and its launcher, on packet sockets.
 *
 * Each request carries a socket of its own. The launcher forks a process that answers there, so
 * neither side ever waits for a disk or a daemon, and the socket's end says that the process and
 * all that it started are gone. */
#ifndef NTX_SHARED_IPC_LAUNCH_PROTO_H
#define NTX_SHARED_IPC_LAUNCH_PROTO_H

#include <limits.h>

#include "shared/ipc/work_proto.h"

enum launch_kind {
    LAUNCH_LIST, /* -> a launch_model for each local model, and then one without a name */
    /* -> a launch_report once the worker has planned, or cannot. The daemons run until the server
     * shuts its end down. If they end by themselves, one more report says why. */
    LAUNCH_START,
};

struct launch_request {
    uint32_t kind;
    struct work_memory budgets; /* 0 leaves one to the command line */
    char source[PATH_MAX];      /* a listed model's */
};

struct launch_model {
    char name[PATH_MAX];     /* what requests call it */
    char source[PATH_MAX];   /* what the launcher finds it by */
    char path[PATH_MAX];     /* of its first shard */
    char manifest[PATH_MAX]; /* Ollama's, or empty */
    uint64_t size_bytes;
    uint32_t ctx_size; /* if memory holds that much */
    struct err fault;  /* code 0, unless its header cannot be read */
};

struct launch_report {
    struct err err;   /* code 0 for success */
    char worker[108]; /* then, its address */
};

#endif
