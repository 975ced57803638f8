#include "frontend/hub/sha256.h"

#include <nettle/base16.h>
#include <string.h>

#include "shared/sha256.h"

struct sha256_hex sha256_finish(struct sha256_ctx *hash) {
    uint8_t sum[SHA256_DIGEST_SIZE];
    sha256_take(hash, sum, sizeof sum);
    struct sha256_hex hex = {""};
    base16_encode_update(hex.text, sizeof sum, sum);
    return hex;
}

bool sha256_is_hex(const char *text) {
    return strspn(text, "0123456789abcdef") == SHA256_HEX_DIGITS && !text[SHA256_HEX_DIGITS];
}
