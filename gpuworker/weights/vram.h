/* The pool of device memory that weights, staging and activations draw on. The KV caches map what
 * the plan leaves them beside it.
 *
 * A block keeps its address for life, and holds memory only while it is filled. So what one block
 * gives up another can take, with no fragmentation and no pointer to update. */
#ifndef NTX_GPUWORKER_WEIGHTS_VRAM_H
#define NTX_GPUWORKER_WEIGHTS_VRAM_H

#include <stdbool.h>
#include <stdint.h>

#include "gpuworker/backend/backend.h"

struct vram {
    struct backend *backend;
    uint64_t limit_bytes, used_bytes;
};

struct vram_block {
    uint8_t *data;
    size_t size_bytes; /* whole pages */
    bool is_filled;
};

/* Gives a zeroed block its address. A block may also be a part of addresses that the caller has
 * reserved, and is then only filled and emptied. */
int vram_reserve(struct vram *vram, struct vram_block *block, size_t size_bytes, struct err *err);
int vram_fill(struct vram *vram, struct vram_block *block, struct err *err);

/* Both at once. */
int vram_alloc(struct vram *vram, struct vram_block *block, size_t size_bytes, struct err *err);

/* These accept a block in any state. No stream may still be using it. */
void vram_empty(struct vram *vram, struct vram_block *block);
void vram_release(struct vram *vram, struct vram_block *block);

#endif
