/* Nettle's SHA-256, whose last step has other arguments from version 4 on. */
#ifndef NTX_SHARED_SHA256_H
#define NTX_SHARED_SHA256_H

#include <nettle/sha2.h>
#include <nettle/version.h>
#include <string.h>

/* Writes the sum's first `size` bytes, at most SHA256_DIGEST_SIZE. */
static inline void sha256_take(struct sha256_ctx *hash, void *out, size_t size) {
    uint8_t sum[SHA256_DIGEST_SIZE];
#if NETTLE_VERSION_MAJOR >= 4
    sha256_digest(hash, sum);
#else
    sha256_digest(hash, sizeof sum, sum);
#endif
    memcpy(out, sum, size);
}

#endif
