#include "shared/ipc/ring.h"

#include <assert.h>
#include <errno.h>
#include <string.h>

#include "shared/util.h"

bool ring_has_room(const struct ring *ring) {
    /* Acquire, pairs with the release in ring_pop: the reader is done with the slot we reuse. */
    uint32_t head = atomic_load_explicit(&ring->memory->head, memory_order_acquire);
    return ring->index - head < RING_SLOTS;
}

void ring_push(struct ring *ring, const void *message, size_t size, uint32_t flags) {
    assert(size <= RING_MESSAGE_BYTES);
    struct ring_slot *slot = &ring->memory->slots[ring->index++ % RING_SLOTS];
    atomic_store_explicit(&slot->size, (uint32_t)size, memory_order_relaxed);
    atomic_store_explicit(&slot->flags, flags, memory_order_relaxed);
    memcpy(slot->message, message, size);
    /* Release, pairs with the acquire in ring_pop: the slot is complete before it is announced. */
    atomic_store_explicit(&ring->memory->tail, ring->index, memory_order_release);
}

int ring_pop(struct ring *ring, void *message, size_t size, uint32_t *flags, struct err *err) {
    /* Acquire, pairs with the release in ring_push. */
    uint32_t unread = atomic_load_explicit(&ring->memory->tail, memory_order_acquire) - ring->index;
    if (unread == 0) return 0;
    if (unread > RING_SLOTS)
        return err_set(err, EPROTO, "%u messages in a ring of %d", unread, RING_SLOTS);

    struct ring_slot *slot = &ring->memory->slots[ring->index % RING_SLOTS];
    uint32_t sent = atomic_load_explicit(&slot->size, memory_order_relaxed);
    if (sent > RING_MESSAGE_BYTES)
        return err_set(err, EPROTO, "a message of %u bytes in a slot of %d", sent,
                       RING_MESSAGE_BYTES);
    size_t kept = min_u64(sent, size);
    memcpy(message, slot->message, kept);
    memset((uint8_t *)message + kept, 0, size - kept);
    *flags = atomic_load_explicit(&slot->flags, memory_order_relaxed);

    /* Release, pairs with the acquire in ring_has_room. */
    atomic_store_explicit(&ring->memory->head, ++ring->index, memory_order_release);
    return 1;
}
