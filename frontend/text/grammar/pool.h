/* Numbers runs of bytes from 0, in order of arrival; equal runs get one number. Start from {0}. */
#ifndef NTX_FRONTEND_TEXT_GRAMMAR_POOL_H
#define NTX_FRONTEND_TEXT_GRAMMAR_POOL_H

#include <stdint.h>

#include "frontend/text/buffer.h"
#include "frontend/text/span.h"

struct pool {
    struct buffer bytes;
    uint32_t *starts; /* run i lies between starts[i] and starts[i + 1] */
    uint32_t *slots;  /* a hash table of numbers plus 1, at most half full */
    uint32_t count, n_slots;
};

/* The run is new if the result is the count from before the call. Callers bound the total size. */
uint32_t pool_add(struct pool *pool, const void *data, size_t size);
void pool_fini(struct pool *pool);

/* Valid until the next pool_add. */
static inline struct span pool_get(const struct pool *pool, uint32_t id) {
    return span_slice(buffer_span(&pool->bytes), pool->starts[id], pool->starts[id + 1]);
}

#endif
