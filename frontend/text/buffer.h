/* A growing run of bytes. Start from {0}. Running out of memory aborts, so callers bound sizes. */
#ifndef NTX_FRONTEND_TEXT_BUFFER_H
#define NTX_FRONTEND_TEXT_BUFFER_H

#include <stddef.h>

#include "frontend/text/span.h"

struct buffer {
    char *data;
    size_t size, capacity;
};

/* Makes room for `extra` more bytes and returns where they go. The caller adds to `size`. */
char *buffer_reserve(struct buffer *buffer, size_t extra);
void buffer_append(struct buffer *buffer, struct span bytes);
void buffer_push(struct buffer *buffer, char byte);
void buffer_fini(struct buffer *buffer);

static inline struct span buffer_span(const struct buffer *buffer) {
    return (struct span){buffer->data ? buffer->data : "", buffer->size};
}

#endif
