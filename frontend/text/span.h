/* Bytes that someone else owns. They may hold NUL, and need not end in one. */
#ifndef NTX_FRONTEND_TEXT_SPAN_H
#define NTX_FRONTEND_TEXT_SPAN_H

#include <stdbool.h>
#include <stddef.h>
#include <string.h>

struct span {
    const char *data; /* never NULL */
    size_t size;
};

static inline struct span span_of(const char *text) {
    return (struct span){text, strlen(text)};
}

static inline struct span span_slice(struct span span, size_t start, size_t end) {
    return (struct span){span.data + start, end - start};
}

static inline bool span_equals(struct span a, struct span b) {
    return a.size == b.size && memcmp(a.data, b.data, a.size) == 0;
}

static inline bool span_starts_with(struct span span, struct span prefix) {
    return span.size >= prefix.size && memcmp(span.data, prefix.data, prefix.size) == 0;
}

static inline bool span_contains(struct span span, const char *word) {
    return memmem(span.data, span.size, word, strlen(word)) != NULL;
}

#endif
