/* A queue of messages in shared memory with one writer and one reader. Each side keeps its own
 * index in private memory, so whatever the other writes can at worst make it read nonsense. */
#ifndef NTX_SHARED_IPC_RING_H
#define NTX_SHARED_IPC_RING_H

#include <stdalign.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "shared/err.h"

enum { RING_SLOTS = 256, RING_MESSAGE_BYTES = 1280, RING_CACHE_LINE = 64 };

struct ring_slot {
    _Atomic uint32_t size; /* atomic so that the compiler cannot load it again after the check */
    _Atomic uint32_t flags;
    uint8_t message[RING_MESSAGE_BYTES];
};

/* All zeros is an empty ring. */
struct ring_memory {
    alignas(RING_CACHE_LINE) _Atomic uint32_t tail; /* messages written */
    alignas(RING_CACHE_LINE) _Atomic uint32_t head; /* messages read */
    alignas(RING_CACHE_LINE) struct ring_slot slots[RING_SLOTS];
};

_Static_assert((RING_SLOTS & (RING_SLOTS - 1)) == 0, "a power of two, so that indices may wrap");
_Static_assert(sizeof(struct ring_memory) == 329856, "a new layout needs new protocol versions");

/* One end: the writer's or the reader's. */
struct ring {
    struct ring_memory *memory;
    uint32_t index;
};

/* For the writer. A ring whose reader claims an impossible place is full. */
bool ring_has_room(const struct ring *ring);

/* The writer must have seen room. `flags` travel with the message and mean nothing to the ring. */
void ring_push(struct ring *ring, const void *message, size_t size, uint32_t flags);

/* Copies the next message out, cut or zero-filled to `size`, and returns 1; or 0 if there is none;
 * or -1 if the writer has broken the ring. */
int ring_pop(struct ring *ring, void *message, size_t size, uint32_t *flags, struct err *err);

#endif
