/* The header of one GGUF file (version 2 or 3): its metadata and its table of tensors.
 * Everything is checked on reading, so what these calls return can be trusted. */
#ifndef NTX_SHARED_MODEL_GGUF_H
#define NTX_SHARED_MODEL_GGUF_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "shared/err.h"

/* Limits, each checked before anything of that size is allocated. */
enum {
    GGUF_MAX_HEADER_BYTES = 256 << 20,
    GGUF_MAX_KEYS = 1 << 16,
    GGUF_MAX_TENSORS = 1 << 16,
    GGUF_MAX_NAME_BYTES = 127, /* of a tensor */
    GGUF_MAX_DIMS = 4,
    GGUF_MAX_SHARDS = 256,
};

enum gguf_type {
    GGUF_U8,
    GGUF_I8,
    GGUF_U16,
    GGUF_I16,
    GGUF_U32,
    GGUF_I32,
    GGUF_F32,
    GGUF_BOOL,
    GGUF_STRING,
    GGUF_ARRAY,
    GGUF_U64,
    GGUF_I64,
    GGUF_F64,
};

/* Points into the header; not NUL-terminated. */
struct gguf_str {
    const char *data;
    size_t size;
};

struct gguf_array {
    size_t count;
    const uint8_t *data; /* unaligned elements; strings are read with gguf_next_str */
};

struct gguf_tensor {
    char name[GGUF_MAX_NAME_BYTES + 1];
    uint32_t type; /* one that quant_info knows, though perhaps cannot decode */
    uint32_t n_dims;
    uint64_t dims[GGUF_MAX_DIMS]; /* fastest first; 1 beyond n_dims */
    uint64_t offset, size_bytes;  /* from the start of the file, and inside it */
};

struct gguf;

/* Fills all of `buffer` from `offset`. Never asked for bytes beyond the end of the file. */
typedef int gguf_read_fn(void *context, void *buffer, uint64_t offset, size_t size,
                         struct err *err);

/* Reads and keeps a copy of the header. If the file is something else (a Git LFS pointer, HTML,
 * safetensors, ...), the error says what. Errors do not name the file: the caller knows it. */
struct gguf *gguf_read(gguf_read_fn *read, void *context, uint64_t file_bytes, struct err *err);
struct gguf *gguf_read_file(const char *path, struct err *err); /* errors name `path` */
/* From what gguf_header gave another process; tensors are not checked against a file size. */
struct gguf *gguf_read_header(const void *header, size_t size, struct err *err);
void gguf_free(struct gguf *gguf);

const void *gguf_header(const struct gguf *gguf, size_t *size);

/* Each returns 1, or 0 if the key is absent and *value is untouched, or -1 with an error that
 * names the key if it has another type. Any integer type that holds the value will do. */
int gguf_get_u32(const struct gguf *gguf, const char *key, uint32_t *value, struct err *err);
int gguf_get_f32(const struct gguf *gguf, const char *key, float *value, struct err *err);
int gguf_get_bool(const struct gguf *gguf, const char *key, bool *value, struct err *err);
int gguf_get_str(const struct gguf *gguf, const char *key, struct gguf_str *value, struct err *err);
int gguf_get_array(const struct gguf *gguf, const char *key, enum gguf_type element,
                   struct gguf_array *value, struct err *err);

/* Takes the first string off a copy of an array of strings. */
struct gguf_str gguf_next_str(struct gguf_array *rest);
bool gguf_str_is(struct gguf_str str, const char *text);

const struct gguf_tensor *gguf_tensors(const struct gguf *gguf, size_t *count);
const struct gguf_tensor *gguf_find_tensor(const struct gguf *gguf, const char *name);

#endif
