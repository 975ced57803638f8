#include "frontend/server/api/salt.h"

#include "shared/sha256.h"

uint64_t salt_add(uint64_t salt, const char *kind, struct span value) {
    struct sha256_ctx hash;
    sha256_init(&hash);
    sha256_update(&hash, sizeof salt, (const uint8_t *)&salt);
    sha256_update(&hash, strlen(kind) + 1, (const uint8_t *)kind);
    sha256_update(&hash, value.size, (const uint8_t *)value.data);
    uint64_t sum;
    sha256_take(&hash, &sum, sizeof sum);
    return (sum & ~WORK_SALT_TRANSIENT) | (salt & WORK_SALT_TRANSIENT);
}
