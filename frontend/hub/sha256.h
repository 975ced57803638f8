/* SHA-256 (FIPS 180-4), with the processor's SHA instructions where it has them. */
#ifndef NTX_FRONTEND_HUB_SHA256_H
#define NTX_FRONTEND_HUB_SHA256_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { SHA256_BLOCK_BYTES = 64, SHA256_HEX_DIGITS = 64 };

struct sha256 {
    void (*compress)(uint32_t state[8], const uint8_t *blocks, size_t n_blocks);
    uint32_t state[8];
    uint64_t size_bytes;
    uint8_t pending[SHA256_BLOCK_BYTES];
};

struct sha256_hex {
    char text[SHA256_HEX_DIGITS + 1]; /* lower case */
};

void sha256_init(struct sha256 *hash);
void sha256_init_portable(struct sha256 *hash); /* plain C on any processor */
void sha256_update(struct sha256 *hash, const void *data, size_t size);
struct sha256_hex sha256_finish(struct sha256 *hash);

bool sha256_is_hex(const char *text);

#endif
