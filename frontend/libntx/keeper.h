/* The ntx program as a child of the library's host, where it keeps private daemons. Its standard
 * input and output are a socket, whose end tells it to stop (see frontend/launcher/library.h). */
#ifndef NTX_FRONTEND_LIBNTX_KEEPER_H
#define NTX_FRONTEND_LIBNTX_KEEPER_H

#include <sys/types.h>

#include "shared/err.h"

/* Start from {0}. */
struct keeper {
    pid_t pid;  /* 0 if there is none */
    pid_t host; /* a fork of the host has a copy of this struct, but no say */
    int link;
};

int keeper_start(struct keeper *keeper, const char *model, const char *const *options,
                 struct err *err);

/* Where the worker listens, which the caller frees. Fails with the program's own words, as EINVAL
 * if it calls them wrong usage, or as `await`, which returns once `fd` is readable. */
char *keeper_read_address(struct keeper *keeper,
                          int (*await)(void *context, int fd, struct err *err), void *context,
                          struct err *err);

/* Returns when the program and its daemons have exited. */
void keeper_stop(struct keeper *keeper);

#endif
