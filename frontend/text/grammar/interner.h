/* Numbers runs of bytes from 0, in order of arrival; equal runs get one number. Start from {0}. */
#ifndef NTX_FRONTEND_TEXT_GRAMMAR_INTERNER_H
#define NTX_FRONTEND_TEXT_GRAMMAR_INTERNER_H

#include <stdint.h>

#include "frontend/text/buffer.h"
#include "frontend/text/span.h"

struct interner {
    struct buffer bytes;
    uint32_t *starts; /* run i lies between starts[i] and starts[i + 1] */
    uint32_t *slots;  /* a hash table of numbers plus 1, at most half full */
    uint32_t count, n_slots;
};

/* The run is new if the result is the count from before the call. Callers bound the total size. */
uint32_t interner_add(struct interner *interner, const void *data, size_t size);
void interner_fini(struct interner *interner);

/* Valid until the next interner_add. */
static inline struct span interner_get(const struct interner *interner, uint32_t id) {
    return span_slice(buffer_span(&interner->bytes), interner->starts[id],
                      interner->starts[id + 1]);
}

#endif
