/* A heap of items that their owners embed, and whose keys may change. The least comes first. */
#ifndef NTX_GPUWORKER_WEIGHTS_HEAP_H
#define NTX_GPUWORKER_WEIGHTS_HEAP_H

#include <stdint.h>

struct heap_item {
    double key;
    uint32_t at;
};

struct heap { /* empty when zeroed */
    uint32_t n_items, capacity;
    struct heap_item **items;
};

void heap_fini(struct heap *heap);
void heap_add(struct heap *heap, struct heap_item *item, double key);
void heap_remove(struct heap *heap, struct heap_item *item);
void heap_update(struct heap *heap, struct heap_item *item, double key);

#endif
