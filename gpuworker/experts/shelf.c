#include "gpuworker/experts/shelf.h"

#include <math.h>
#include <stdlib.h>

#include "shared/util.h"

enum { SHELF_LOT = 32 }; /* regions asked for at once, which the ioserver reserves in parallel */

struct slab {
    struct slab *next;
    struct pool_block vram; /* one of these two */
    struct link_region ram;
    uint32_t n_slots;
    struct slot slots[];
};

static uint32_t whole_slots(const struct shelf *shelf) {
    return shelf->layout->sizes[shelf->size].slab_slots[shelf->tier];
}

struct slot *shelf_cheapest(const struct shelf *shelf) {
    if (shelf_n_slots(shelf) == 0 || shelf->slots.items[0]->key == INFINITY) return NULL;
    return CONTAINER_OF(shelf->slots.items[0], struct slot, worth);
}

static void free_slab(struct shelf *shelf, struct slab *slab) {
    pool_release(shelf->pool, &slab->vram);
    link_region_free(shelf->link, &slab->ram);
    free(slab);
}

/* The smaller slab goes first, whatever it holds. */
static double slab_worth(const struct shelf *shelf, const struct slab *slab) {
    if (slab->n_slots < whole_slots(shelf)) return -1;
    double total = 0;
    for (uint32_t i = 0; i < slab->n_slots; i++) total += fmax(slab->slots[i].worth.key, 0);
    return total;
}

static void vacate(struct shelf *shelf, struct slab *slab) {
    for (uint32_t i = 0; i < slab->n_slots; i++)
        if (slab->slots[i].expert) expert_unseat(slab->slots[i].expert, shelf->tier);
}

static void drop_slab(struct shelf *shelf, struct slab **link) {
    struct slab *slab = *link;
    vacate(shelf, slab);
    for (uint32_t i = 0; i < slab->n_slots; i++) heap_remove(&shelf->slots, &slab->slots[i].worth);
    *link = slab->next;
    free_slab(shelf, slab);
}

static struct slab **cheapest_slab(struct shelf *shelf) {
    struct slab **cheapest = &shelf->slabs;
    double least = INFINITY;
    for (struct slab **link = &shelf->slabs; *link; link = &(*link)->next) {
        double worth = slab_worth(shelf, *link);
        if (worth < least) least = worth, cheapest = link;
    }
    return cheapest;
}

void shelf_shrink(struct shelf *shelf) {
    if (shelf_n_slots(shelf) == shelf->n_wanted_slots) return;
    while (shelf_n_slots(shelf) > shelf->n_wanted_slots ||
           shelf_n_slots(shelf) % whole_slots(shelf))
        drop_slab(shelf, cheapest_slab(shelf));
}

const struct pool_block *shelf_lend(struct shelf *shelf) {
    struct slab *slab = shelf->slabs;
    while (slab->n_slots < whole_slots(shelf) && slab->next) slab = slab->next;
    vacate(shelf, slab);
    return &slab->vram;
}

void shelf_fini(struct shelf *shelf) {
    while (shelf->slabs) drop_slab(shelf, &shelf->slabs);
    heap_fini(&shelf->slots);
}

static int take_memory(struct shelf *shelf, struct slab **lot, size_t count, struct err *err) {
    struct io_region *regions[SHELF_LOT];
    for (size_t i = 0; i < count; i++) {
        size_t size_bytes = layout_bytes(shelf->layout, shelf->tier, shelf->size, lot[i]->n_slots);
        regions[i] = &lot[i]->ram.io;
        if (shelf->tier == WORK_TIER_RAM)
            regions[i]->size_bytes = size_bytes;
        else if (pool_alloc(shelf->pool, &lot[i]->vram, size_bytes, err) < 0)
            return -1;
    }
    if (shelf->tier == WORK_TIER_VRAM) return 0;
    if (link_regions_new(shelf->link, regions, count, err) < 0) return -1;
    for (size_t i = 0; i < count; i++) link_pin(shelf->link, &lot[i]->ram);
    return 0;
}

static void add_slab(struct shelf *shelf, struct slab *slab) {
    uint8_t *data = shelf->tier == WORK_TIER_VRAM ? slab->vram.data : slab->ram.io.data;
    for (uint32_t i = 0; i < slab->n_slots; i++) {
        slab->slots[i] =
            (struct slot){.peers = &shelf->slots,
                          .tier = shelf->tier,
                          .data = data + i * shelf->layout->sizes[shelf->size].slot_bytes,
                          .region = &slab->ram.io};
        heap_add(&shelf->slots, &slab->slots[i].worth, -INFINITY);
    }
    slab->next = shelf->slabs;
    shelf->slabs = slab;
}

static int add_lot(struct shelf *shelf, uint32_t n_lacking, struct err *err) {
    struct slab *lot[SHELF_LOT];
    size_t count = 0;
    for (; count < SHELF_LOT && n_lacking > 0; n_lacking -= lot[count++]->n_slots) {
        uint32_t n_slots = min_u64(n_lacking, whole_slots(shelf));
        lot[count] = xcalloc(1, sizeof(struct slab) + n_slots * sizeof(struct slot));
        lot[count]->n_slots = n_slots;
    }
    int result = take_memory(shelf, lot, count, err);
    for (size_t i = 0; i < count; i++) (result < 0 ? free_slab : add_slab)(shelf, lot[i]);
    return result;
}

int shelf_grow(struct shelf *shelf, const struct progress *progress, struct err *err) {
    while (shelf_n_slots(shelf) < shelf->n_wanted_slots)
        if ((progress && progress_report(progress, 0, shelf->layout->weight_bytes, err) < 0) ||
            add_lot(shelf, shelf->n_wanted_slots - shelf_n_slots(shelf), err) < 0)
            return -1;
    return 0;
}
