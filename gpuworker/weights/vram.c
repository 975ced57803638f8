#include "gpuworker/weights/vram.h"

#include <assert.h>

#include "gpuworker/backend/memory.h"
#include "shared/util.h"

int vram_reserve(struct vram *vram, struct vram_block *block, size_t size_bytes, struct err *err) {
    struct backend *b = vram->backend;
    block->size_bytes = round_up(size_bytes, b->page_bytes);
    block->data = b->ops->reserve(b, block->size_bytes, err);
    return block->data ? 0 : -1;
}

int vram_fill(struct vram *vram, struct vram_block *block, struct err *err) {
    struct backend *b = vram->backend;
    assert(!block->is_filled);
    assert(vram->used_bytes + block->size_bytes <= vram->limit_bytes); /* the planner's promise */
    if (memory_map(b, block->data, block->size_bytes, err) < 0) return -1;
    block->is_filled = true;
    vram->used_bytes += block->size_bytes;
    return 0;
}

int vram_alloc(struct vram *vram, struct vram_block *block, size_t size_bytes, struct err *err) {
    if (vram_reserve(vram, block, size_bytes, err) < 0) return -1;
    return vram_fill(vram, block, err);
}

void vram_empty(struct vram *vram, struct vram_block *block) {
    if (!block->is_filled) return;
    memory_unmap(vram->backend, block->data, block->size_bytes);
    block->is_filled = false;
    vram->used_bytes -= block->size_bytes;
}

void vram_release(struct vram *vram, struct vram_block *block) {
    vram_empty(vram, block);
    if (block->data) vram->backend->ops->unreserve(vram->backend, block->data, block->size_bytes);
    *block = (struct vram_block){0};
}
