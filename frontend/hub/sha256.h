/* Nettle's SHA-256, with its sums as text. */
#ifndef NTX_FRONTEND_HUB_SHA256_H
#define NTX_FRONTEND_HUB_SHA256_H

#include <nettle/sha2.h>
#include <stdbool.h>

enum { SHA256_HEX_DIGITS = 2 * SHA256_DIGEST_SIZE };

struct sha256_hex {
    char text[SHA256_HEX_DIGITS + 1]; /* lower case */
};

struct sha256_hex sha256_finish(struct sha256_ctx *hash);
bool sha256_is_hex(const char *text);

#endif
