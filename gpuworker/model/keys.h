/* Checked reads of the metadata under an architecture's name. */
#ifndef NTX_GPUWORKER_MODEL_KEYS_H
#define NTX_GPUWORKER_MODEL_KEYS_H

#include "gpuworker/model/architecture.h"

struct keys {
    const struct gguf *meta;
    const struct architecture *architecture;
};

struct key_name {
    char text[96];
};

/* "qwen2.block_count" for "block_count". */
struct key_name keys_name(const struct keys *keys, const char *key);

/* These leave `*value` as it is if the key is absent. */
int keys_get_u32(const struct keys *keys, const char *key, uint32_t *value, struct err *err);
int keys_get_bool(const struct keys *keys, const char *key, bool *value, struct err *err);

/* A key from 1 to `most`. It may be absent if `*value` holds a default, that is, not 0. */
int keys_get_count(const struct keys *keys, const char *key, uint32_t most, uint32_t *value,
                   struct err *err);

/* A finite key that is not negative. It may be absent if `*value` holds a default, not NAN. */
int keys_get_real(const struct keys *keys, const char *key, float *value, struct err *err);

#endif
