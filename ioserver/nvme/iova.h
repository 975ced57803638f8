/* Hands out the addresses by which a device names our memory. An IOMMU may have as few as 39 bits,
 * so the process's own addresses will not do. Not safe for threads. */
#ifndef NTX_IOSERVER_NVME_IOVA_H
#define NTX_IOSERVER_NVME_IOVA_H

#include <stddef.h>
#include <stdint.h>

/* The caller sets the bounds and zeroes the rest. */
struct iova_space {
    uint64_t start, end; /* the start is above 0 */
    struct iova_extent {
        uint64_t start, end;
    } * taken; /* in order */
    size_t n_taken;
};

/* The lowest free run that starts at a multiple of `alignment`, or 0 if there is none. */
uint64_t iova_take(struct iova_space *space, uint64_t size_bytes, uint64_t alignment);
void iova_give_back(struct iova_space *space, uint64_t address);
void iova_fini(struct iova_space *space);

#endif
