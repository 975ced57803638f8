/* A growing list of token ids. Start from {0}. */
#ifndef NTX_FRONTEND_TEXT_TOKENS_H
#define NTX_FRONTEND_TEXT_TOKENS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { TOKEN_NONE = -1 };

struct tokens {
    int32_t *ids;
    size_t count, capacity;
};

void tokens_push(struct tokens *tokens, int32_t id);
void tokens_append(struct tokens *tokens, const struct tokens *more);
bool tokens_contain(const struct tokens *tokens, int32_t id);
void tokens_fini(struct tokens *tokens); /* leaves an empty list */

#endif
