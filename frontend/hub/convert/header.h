/* Builds the header of a GGUF version 3 file in memory. Add every key before the first tensor. */
#ifndef NTX_FRONTEND_HUB_CONVERT_HEADER_H
#define NTX_FRONTEND_HUB_CONVERT_HEADER_H

#include "frontend/hub/convert/shape.h"
#include "shared/model/gguf.h"

enum { HEADER_ALIGNMENT = 32 };

struct header {
    uint8_t *bytes;
    size_t size, capacity;
    uint64_t n_keys, n_tensors;
    uint64_t data_bytes; /* of the tensors so far, each padded to HEADER_ALIGNMENT */
};

void header_init(struct header *header);
void header_fini(struct header *header);

void header_add_u32(struct header *header, const char *key, uint32_t value);
void header_add_i32(struct header *header, const char *key, int32_t value);
void header_add_f32(struct header *header, const char *key, float value);
void header_add_bool(struct header *header, const char *key, bool value);
void header_add_string(struct header *header, const char *key, const char *value);

/* Follow it with `count` elements: strings through header_put_string, others through header_put. */
void header_add_array(struct header *header, const char *key, enum gguf_type element, size_t count);
void header_put(struct header *header, const void *data, size_t size);
void header_put_string(struct header *header, const char *text);

void header_add_tensor(struct header *header, const char *name, uint32_t type,
                       struct tensor_shape shape);

/* Fills in the counts and pads: `bytes` is then the start of the file. */
void header_finish(struct header *header);

#endif
