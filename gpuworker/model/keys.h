/* Checked reads of the metadata under an architecture's name: "block_count" stands for
 * "qwen2.block_count". A key that is absent has the value `otherwise`. */
#ifndef NTX_GPUWORKER_MODEL_KEYS_H
#define NTX_GPUWORKER_MODEL_KEYS_H

#include "gpuworker/model/builder.h"

/* Some converters write a number once for each layer. That will do if all are equal. */
uint32_t key_u32(struct builder *b, const char *key, uint32_t otherwise);
bool key_bool(struct builder *b, const char *key, bool otherwise);
struct gguf_str key_str(struct builder *b, const char *key, const char *otherwise);

/* From 1 to `most`, also after a failure. With an `otherwise` of 0 the key must be there. */
uint32_t key_count(struct builder *b, const char *key, uint32_t most, uint32_t otherwise);

/* Finite and not negative. With an `otherwise` of NAN the key must be there. As with
 * key_u32, it may be written once for each layer. */
float key_real(struct builder *b, const char *key, float otherwise);

/* Finite and below 0; or 0 if the key is absent. */
float key_negative(struct builder *b, const char *key);

/* Exactly `count` numbers or truth values. Returns false if the key is absent. */
bool key_list(struct builder *b, const char *key, uint32_t *values, uint32_t count);

/* The first `count` of a list of numbers, which must be there and may be longer. */
void key_list_start(struct builder *b, const char *key, uint32_t *values, uint32_t count);

/* A list with a value for each layer, which must be there. A single number will not do. */
void key_each_layer(struct builder *b, const char *key, uint32_t *values);

/* A count in which the layers of one kind must agree: those for which `kinds` is true, or false.
 * It is 1 if there are none, and otherwise as key_count's, up to KERN_MAX_COLS. */
uint32_t key_of_kind(struct builder *b, const char *key, const uint32_t *kinds, bool kind,
                     uint32_t otherwise);

/* The first `count` of a list of 64-bit numbers, which must be there. */
void key_wide_list(struct builder *b, const char *key, uint64_t *values, uint32_t count);

/* Fails with "WHAT, which KEY calls for, is not supported". */
void key_refuse(struct builder *b, const char *key, const char *what);

#endif
