/* The memory and the work that one schema may take. All that comes from an arena is freed with it,
 * so compiling can stop anywhere. Start from {0}. */
#ifndef NTX_FRONTEND_TEXT_GRAMMAR_ARENA_H
#define NTX_FRONTEND_TEXT_GRAMMAR_ARENA_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "frontend/text/buffer.h"
#include "shared/err.h"

struct arena {
    struct buffer blocks; /* of void * */
    uint64_t n_steps;     /* of work so far; a byte taken counts as one */
};

/* Zeroed, and with one more of `size` to spare, so a NUL follows a copy. */
void *arena_alloc(struct arena *arena, size_t count, size_t size) __attribute__((returns_nonnull));
void *arena_copy(struct arena *arena, struct span bytes) __attribute__((returns_nonnull));
void arena_fini(struct arena *arena);

/* Counts steps of a few nanoseconds each. Fails with EINVAL once there have been too many. */
int arena_spend(struct arena *arena, uint64_t n_steps, struct err *err);

/* For work that may fail without harm. It may begin while half the steps are left. Forgiving it
 * gives that half back for the work that must not fail, but not for more of its own kind. */
bool arena_has_spare(const struct arena *arena);
void arena_forgive(struct arena *arena);

/* A buffer as a growing array. */
#define LIST_PUSH(buffer, item) buffer_append(buffer, (struct span){(char *)&(item), sizeof(item)})
#define LIST_ITEMS(buffer, type) ((type *)(void *)(buffer)->data)
#define LIST_COUNT(buffer, type) ((buffer)->size / sizeof(type))

#endif
