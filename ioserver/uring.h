/* Reads through io_uring, which complete on a libuv loop. Only the loop's thread may use it. */
#ifndef NTX_IOSERVER_URING_H
#define NTX_IOSERVER_URING_H

#include <stdatomic.h>
#include <stdint.h>
#include <uv.h>

#include "ioserver/queue.h"
#include "shared/err.h"

struct uring_read {
    int file; /* its place in the list given to uring_open */
    uint32_t size_bytes;
    uint64_t offset;
    void *data;
    const atomic_bool *is_abandoned; /* if true before the read starts, it reads nothing */
    void (*on_done)(struct uring_read *read, int result); /* bytes read, or minus an errno */
    struct queue_link link;
};

struct uring;

/* Makes a ring that can do nothing but read these files; a descriptor may be -1. Fails where
 * io_uring is forbidden, or older than Linux 5.10. */
struct uring *uring_open(const int *fds, unsigned n_fds, struct err *err);
int uring_start(struct uring *uring, uv_loop_t *loop, struct err *err);

/* No read may be unfinished. If it was started, the loop must run once more to free the ring. */
void uring_close(struct uring *uring);

/* Any number may wait. They start in order, and keep the loop alive until they are done. */
void uring_submit(struct uring *uring, struct uring_read *read);

#endif
