#include "frontend/server/api/salt.h"

#include <nettle/sha2.h>

uint64_t salt_add(uint64_t salt, const char *kind, struct span value) {
    struct sha256_ctx hash;
    sha256_init(&hash);
    sha256_update(&hash, sizeof salt, (const uint8_t *)&salt);
    sha256_update(&hash, strlen(kind) + 1, (const uint8_t *)kind);
    sha256_update(&hash, value.size, (const uint8_t *)value.data);
    uint64_t sum;
    sha256_digest(&hash, sizeof sum, (uint8_t *)&sum);
    return (sum & ~WORK_SALT_TRANSIENT) | (salt & WORK_SALT_TRANSIENT);
}
