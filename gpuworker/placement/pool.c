#include "gpuworker/placement/pool.h"

#include <assert.h>

#include "shared/util.h"

int pool_reserve(struct pool *pool, struct pool_block *block, size_t size_bytes, struct err *err) {
    struct backend *b = pool->backend;
    block->size_bytes = round_up(size_bytes, b->page_bytes);
    block->data = b->ops->reserve(b, block->size_bytes, err);
    return block->data ? 0 : -1;
}

int pool_fill(struct pool *pool, struct pool_block *block, struct err *err) {
    struct backend *b = pool->backend;
    assert(!block->is_filled);
    assert(pool->used_bytes + block->size_bytes <= pool->limit_bytes); /* the planner's promise */
    if (b->ops->map(b, block->data, block->size_bytes, err) < 0) return -1;
    block->is_filled = true;
    pool->used_bytes += block->size_bytes;
    return 0;
}

int pool_alloc(struct pool *pool, struct pool_block *block, size_t size_bytes, struct err *err) {
    if (pool_reserve(pool, block, size_bytes, err) < 0) return -1;
    return pool_fill(pool, block, err);
}

void pool_empty(struct pool *pool, struct pool_block *block) {
    if (!block->is_filled) return;
    pool->backend->ops->unmap(pool->backend, block->data, block->size_bytes);
    block->is_filled = false;
    pool->used_bytes -= block->size_bytes;
}

void pool_release(struct pool *pool, struct pool_block *block) {
    pool_empty(pool, block);
    if (block->data) pool->backend->ops->unreserve(pool->backend, block->data, block->size_bytes);
    *block = (struct pool_block){0};
}
