#include "frontend/hub/convert/header.h"

#include <stdlib.h>
#include <string.h>

#include "shared/model/quant.h"
#include "shared/util.h"

enum { VERSION_3 = 3, N_TENSORS_AT = 8, N_KEYS_AT = 16 };

void header_put(struct header *header, const void *data, size_t size) {
    if (size > header->capacity - header->size) {
        header->capacity = 2 * (header->size + size);
        header->bytes = xrealloc(header->bytes, header->capacity, 1);
    }
    memcpy(header->bytes + header->size, data, size);
    header->size += size;
}

static void put_u32(struct header *header, uint32_t value) {
    header_put(header, &value, sizeof value);
}

static void put_u64(struct header *header, uint64_t value) {
    header_put(header, &value, sizeof value);
}

void header_put_string(struct header *header, const char *text) {
    put_u64(header, strlen(text));
    header_put(header, text, strlen(text));
}

void header_init(struct header *header) {
    *header = (struct header){0};
    header_put(header, "GGUF", 4);
    put_u32(header, VERSION_3);
    put_u64(header, header->n_tensors);
    put_u64(header, header->n_keys);
}

void header_fini(struct header *header) {
    free(header->bytes);
}

static void put_key(struct header *header, const char *key, enum gguf_type type) {
    header_put_string(header, key);
    put_u32(header, type);
    header->n_keys++;
}

void header_add_u32(struct header *header, const char *key, uint32_t value) {
    put_key(header, key, GGUF_U32);
    put_u32(header, value);
}

void header_add_i32(struct header *header, const char *key, int32_t value) {
    put_key(header, key, GGUF_I32);
    header_put(header, &value, sizeof value);
}

void header_add_f32(struct header *header, const char *key, float value) {
    put_key(header, key, GGUF_F32);
    header_put(header, &value, sizeof value);
}

void header_add_bool(struct header *header, const char *key, bool value) {
    put_key(header, key, GGUF_BOOL);
    header_put(header, &(uint8_t){value}, 1);
}

void header_add_string(struct header *header, const char *key, const char *value) {
    put_key(header, key, GGUF_STRING);
    header_put_string(header, value);
}

void header_add_array(struct header *header, const char *key, enum gguf_type element,
                      size_t count) {
    put_key(header, key, GGUF_ARRAY);
    put_u32(header, element);
    put_u64(header, count);
}

void header_add_tensor(struct header *header, const char *name, uint32_t type,
                       struct tensor_shape shape) {
    header_put_string(header, name);
    put_u32(header, shape_n_dims(shape));
    for (uint32_t i = 0; i < shape_n_dims(shape); i++) put_u64(header, shape.dims[i]);
    put_u32(header, type);
    put_u64(header, header->data_bytes);
    header->data_bytes +=
        round_up(quant_bytes(type, shape.dims[0]) * shape_n_rows(shape), HEADER_ALIGNMENT);
    header->n_tensors++;
}

void header_finish(struct header *header) {
    memcpy(header->bytes + N_TENSORS_AT, &header->n_tensors, sizeof header->n_tensors);
    memcpy(header->bytes + N_KEYS_AT, &header->n_keys, sizeof header->n_keys);
    while (header->size % HEADER_ALIGNMENT) header_put(header, "", 1);
}
