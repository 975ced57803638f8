#include "frontend/text/grammar/pool.h"

#include <stdlib.h>

#include "shared/util.h"

/* FNV-1a, a word at a time. */
static uint32_t hash(struct span run) {
    uint64_t sum = 0xcbf29ce484222325;
    for (size_t i = 0; i + sizeof(uint32_t) <= run.size; i += sizeof(uint32_t)) {
        uint32_t word;
        memcpy(&word, run.data + i, sizeof word);
        sum = (sum ^ word) * 0x100000001b3;
    }
    return (sum * 0x9e3779b97f4a7c15) >> 32;
}

static uint32_t *find_slot(const struct pool *pool, struct span run) {
    for (uint32_t at = hash(run);; at++) {
        uint32_t *slot = &pool->slots[at & (pool->n_slots - 1)];
        if (*slot == 0 || span_equals(pool_get(pool, *slot - 1), run)) return slot;
    }
}

static void grow(struct pool *pool) {
    pool->n_slots = max_u64(64, 2 * pool->n_slots);
    pool->starts = xrealloc(pool->starts, pool->n_slots / 2 + 1, sizeof *pool->starts);
    pool->starts[0] = 0;
    free(pool->slots);
    pool->slots = xcalloc(pool->n_slots, sizeof *pool->slots);
    for (uint32_t id = 0; id < pool->count; id++) *find_slot(pool, pool_get(pool, id)) = id + 1;
}

uint32_t pool_add(struct pool *pool, const void *data, size_t size) {
    if (pool->count == pool->n_slots / 2) grow(pool);
    struct span run = {size ? data : "", size};
    uint32_t *slot = find_slot(pool, run);
    if (*slot == 0) {
        buffer_append(&pool->bytes, run);
        *slot = ++pool->count;
        pool->starts[pool->count] = pool->bytes.size;
    }
    return *slot - 1;
}

void pool_fini(struct pool *pool) {
    buffer_fini(&pool->bytes);
    free(pool->starts);
    free(pool->slots);
    *pool = (struct pool){0};
}
