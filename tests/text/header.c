#include "tests/text/header.h"

#include "tests/text/check.h"

static void put(struct buffer *out, const void *data, size_t size) {
    buffer_append(out, (struct span){data, size});
}

static void put_string(struct buffer *out, const char *text) {
    uint64_t size = strlen(text);
    put(out, &size, sizeof size);
    put(out, text, size);
}

static void put_key(struct header *header, const char *key, uint32_t type) {
    header->n_keys++;
    put_string(&header->keys, key);
    put(&header->keys, &type, sizeof type);
}

static void put_array_key(struct header *header, const char *key, uint32_t type, uint64_t count) {
    put_key(header, key, GGUF_ARRAY);
    put(&header->keys, &type, sizeof type);
    put(&header->keys, &count, sizeof count);
}

void header_add_i32(struct header *header, const char *key, int32_t value) {
    put_key(header, key, GGUF_I32);
    put(&header->keys, &value, sizeof value);
}

void header_add_f32(struct header *header, const char *key, float value) {
    put_key(header, key, GGUF_F32);
    put(&header->keys, &value, sizeof value);
}

void header_add_string(struct header *header, const char *key, const char *value) {
    put_key(header, key, GGUF_STRING);
    put_string(&header->keys, value);
}

void header_add_i32s(struct header *header, const char *key, const int32_t *values, size_t count) {
    put_array_key(header, key, GGUF_I32, count);
    put(&header->keys, values, count * sizeof *values);
}

void header_add_strings(struct header *header, const char *key, const char *const *values,
                        size_t count) {
    put_array_key(header, key, GGUF_STRING, count);
    for (size_t i = 0; i < count; i++) put_string(&header->keys, values[i]);
}

struct gguf *header_finish(struct header *header) {
    struct buffer file = {0};
    const uint64_t counts[] = {0, header->n_keys};
    buffer_append(&file, BYTES("GGUF\3\0\0\0"));
    put(&file, counts, sizeof counts);
    buffer_append(&file, buffer_span(&header->keys));

    struct err err;
    struct gguf *gguf = gguf_read_header(file.data, file.size, &err);
    if (!gguf) fail_msg("%s", err.text);
    buffer_fini(&file);
    buffer_fini(&header->keys);
    header->n_keys = 0;
    return gguf;
}
