#include "frontend/text/tokens.h"

#include <stdlib.h>

#include "shared/util.h"

void tokens_push(struct tokens *tokens, int32_t id) {
    if (tokens->count == tokens->capacity) {
        tokens->capacity = max_u64(16, 2 * tokens->capacity);
        tokens->ids = xrealloc(tokens->ids, tokens->capacity, sizeof *tokens->ids);
    }
    tokens->ids[tokens->count++] = id;
}

void tokens_append(struct tokens *tokens, const struct tokens *more) {
    for (size_t i = 0; i < more->count; i++) tokens_push(tokens, more->ids[i]);
}

bool tokens_contain(const struct tokens *tokens, int32_t id) {
    for (size_t i = 0; i < tokens->count; i++)
        if (tokens->ids[i] == id) return true;
    return false;
}

void tokens_fini(struct tokens *tokens) {
    free(tokens->ids);
    *tokens = (struct tokens){0};
}
