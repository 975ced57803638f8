/* Shared memory that reads land in. Every page exists and is mapped before a region is handed out,
 * so no later access can raise SIGBUS or stall the loop. Both calls block; any thread may make
 * them.
 */
#ifndef NTX_IOSERVER_REGION_H
#define NTX_IOSERVER_REGION_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "shared/err.h"

struct region {
    size_t size_bytes;
    bool is_writable; /* by the peer */
    /* A peer of the same user could shrink POSIX shm under us, so only the kernel may touch `data`,
     * unless this is set: then it is a memfd, which nobody can resize. */
    bool is_for_dma;
    uint8_t *data;
    uint64_t dma_address; /* the device's name for `data`, once the region is attached */
};

/* Sets `data` and returns a descriptor for the peer, which the caller closes. Fails with ENOMEM
 * rather than exhaust the machine or the cgroup, and with ECANCELED soon after `*is_abandoned`. */
int region_reserve(struct region *region, const atomic_bool *is_abandoned, struct err *err);

void region_release(struct region *region);

#endif
