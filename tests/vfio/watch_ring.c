/* watch_ring FILE: maps a worker's ring, which is among its /proc/PID/map_files. At SIGTERM it
 * prints the offset and size of each extent that the device has asked for meanwhile, one a line.
 * The worker may have ended by then. */
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "shared/ipc/io_proto.h"
#include "shared/ipc/shm.h"
#include "shared/log.h"

static const struct io_ring *map_ring(const char *path, struct err *err) {
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0) {
        err_format_errno(err, "cannot open %s", path);
        return NULL;
    }
    const struct io_ring *ring = shm_map(fd, IO_RING_BYTES, PROT_READ, err);
    close(fd);
    return ring;
}

static int watch(const struct io_ring *ring, struct err *err) {
    sigset_t term;
    sigemptyset(&term);
    sigaddset(&term, SIGTERM);
    sigprocmask(SIG_BLOCK, &term, NULL);
    uint32_t number = __atomic_load_n(&ring->n_posted, __ATOMIC_ACQUIRE);
    puts("watching");
    fflush(stdout);
    sigwait(&term, &(int){0});

    uint32_t last = __atomic_load_n(&ring->n_posted, __ATOMIC_ACQUIRE);
    if (last - number > IO_RING_PLACES) return err_set(err, EOVERFLOW, "the ring has gone round");
    while (number != last) {
        const struct io_ring_extent *extents = ring->requests[++number % IO_RING_PLACES].extents;
        for (int i = 0; i < IO_RING_EXTENTS; i++)
            printf("%" PRIu64 " %" PRIu32 "\n", extents[i].offset, extents[i].size_bytes);
    }
    return 0;
}

int main(int argc, char **argv) {
    struct err err = {EINVAL, "usage: watch_ring FILE"};
    const struct io_ring *ring = argc == 2 ? map_ring(argv[1], &err) : NULL;
    if (ring && watch(ring, &err) == 0) return EXIT_SUCCESS;
    log_error("%s", err.text);
    return EXIT_FAILURE;
}
