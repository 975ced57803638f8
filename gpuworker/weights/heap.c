#include "gpuworker/weights/heap.h"

#include <stdlib.h>

#include "shared/util.h"

void heap_fini(struct heap *heap) {
    free(heap->items);
}

static void put(struct heap *heap, struct heap_item *item, uint32_t at) {
    heap->items[item->at = at] = item;
}

void heap_update(struct heap *heap, struct heap_item *item, double key) {
    struct heap_item **items = heap->items;
    uint32_t at = item->at;
    for (; at > 0 && key < items[(at - 1) / 2]->key; at = (at - 1) / 2)
        put(heap, items[(at - 1) / 2], at);
    for (uint32_t child; (child = 2 * at + 1) < heap->n_items; at = child) {
        child += child + 1 < heap->n_items && items[child + 1]->key < items[child]->key;
        if (key <= items[child]->key) break;
        put(heap, items[child], at);
    }
    item->key = key;
    put(heap, item, at);
}

void heap_add(struct heap *heap, struct heap_item *item, double key) {
    if (heap->n_items == heap->capacity) {
        heap->capacity = 2 * heap->capacity + 16;
        heap->items = xrealloc(heap->items, heap->capacity, sizeof(struct heap_item *));
    }
    item->at = heap->n_items++;
    heap_update(heap, item, key);
}

void heap_remove(struct heap *heap, struct heap_item *item) {
    struct heap_item *last = heap->items[--heap->n_items];
    if (last == item) return;
    last->at = item->at;
    heap_update(heap, last, last->key);
}
