/* Builds a GGUF header without tensors in memory. Start from {0}. */
#ifndef NTX_TESTS_TEXT_HEADER_H
#define NTX_TESTS_TEXT_HEADER_H

#include "frontend/text/buffer.h"
#include "shared/model/gguf.h"

struct header {
    struct buffer keys;
    uint64_t n_keys;
};

void header_add_i32(struct header *header, const char *key, int32_t value);
void header_add_f32(struct header *header, const char *key, float value);
void header_add_string(struct header *header, const char *key, const char *value);
void header_add_i32s(struct header *header, const char *key, const int32_t *values, size_t count);
void header_add_strings(struct header *header, const char *key, const char *const *values,
                        size_t count);

/* Leaves `header` empty. The caller frees the result. */
struct gguf *header_finish(struct header *header);

#endif
