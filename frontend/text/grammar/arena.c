#include "frontend/text/grammar/arena.h"

#include <errno.h>
#include <stdlib.h>

#include "shared/util.h"

enum { MAX_STEPS = 64 << 20 };

void *arena_alloc(struct arena *arena, size_t count, size_t size) {
    void *block = xcalloc(count + 1, size);
    LIST_PUSH(&arena->blocks, block);
    arena->n_steps += count * size;
    return block;
}

void *arena_copy(struct arena *arena, struct span bytes) {
    return memcpy(arena_alloc(arena, bytes.size, 1), bytes.data, bytes.size);
}

bool arena_has_spare(const struct arena *arena) {
    return arena->n_steps < MAX_STEPS / 2;
}

void arena_forgive(struct arena *arena) {
    arena->n_steps = min_u64(arena->n_steps, MAX_STEPS / 2);
}

void arena_fini(struct arena *arena) {
    for (size_t i = 0; i < LIST_COUNT(&arena->blocks, void *); i++)
        free(LIST_ITEMS(&arena->blocks, void *)[i]);
    buffer_fini(&arena->blocks);
}

int arena_spend(struct arena *arena, uint64_t n_steps, struct err *err) {
    arena->n_steps += n_steps;
    if (arena->n_steps <= MAX_STEPS) return 0;
    return err_set(err, EINVAL, "too large or too intricate to compile in the limit of %d steps",
                   MAX_STEPS);
}
