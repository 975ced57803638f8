#include "frontend/text/buffer.h"

#include <stdlib.h>

#include "shared/util.h"

char *buffer_reserve(struct buffer *buffer, size_t extra) {
    if (!buffer->data || extra > buffer->capacity - buffer->size) {
        buffer->capacity = max_u64(buffer->size + extra, 2 * buffer->capacity);
        buffer->data = xrealloc(buffer->data, buffer->capacity, 1);
    }
    return buffer->data + buffer->size;
}

void buffer_append(struct buffer *buffer, struct span bytes) {
    memcpy(buffer_reserve(buffer, bytes.size), bytes.data, bytes.size);
    buffer->size += bytes.size;
}

void buffer_push(struct buffer *buffer, char byte) {
    *buffer_reserve(buffer, 1) = byte;
    buffer->size++;
}

void buffer_fini(struct buffer *buffer) {
    free(buffer->data);
    *buffer = (struct buffer){0};
}
