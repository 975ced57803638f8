/* A back end's two scarce memories, with a count of each: the device's, which other programs may
 * take at any time, and pinned host memory, of which WSL2 allows as little as 1 GiB in all. The
 * worker takes both only through these calls, and only between passes. */
#ifndef NTX_GPUWORKER_BACKEND_MEMORY_H
#define NTX_GPUWORKER_BACKEND_MEMORY_H

#include "gpuworker/backend/backend.h"

/* As the operations of the same names. A map that finds no memory sets `b->refused_bytes`. */
int memory_map(struct backend *b, void *device, size_t size_bytes, struct err *err);
void memory_unmap(struct backend *b, void *device, size_t size_bytes);

/* Whether the device would now let us have `total_bytes` mapped, and the most that it would. */
bool memory_could_map(struct backend *b, uint64_t total_bytes);
uint64_t memory_find_limit(struct backend *b, uint64_t too_many_bytes);

/* For a buffer that has to be pinned. If the limit or the driver leaves no room for it, the ranges
 * of memory_pin are unpinned, the latest first. Freeing accepts NULL. */
void *memory_host_alloc(struct backend *b, size_t size_bytes, struct err *err);
void memory_host_free(struct backend *b, void *host);

/* Pins a range if there is room. Copies from one that is not pinned still work, through the
 * driver's own bounce buffer. Unpinning accepts any range. */
void memory_pin(struct backend *b, const void *host, size_t size_bytes, bool is_written);
void memory_unpin(struct backend *b, const void *host);

/* Whether kernels can use every range that memory_pin was given. */
static inline bool memory_reaches_all(const struct backend *b) {
    return b->reaches_pinned && !b->pins.has_explained;
}

#endif
