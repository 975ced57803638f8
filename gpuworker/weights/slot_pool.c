#include "gpuworker/weights/slot_pool.h"

#include <math.h>
#include <stdlib.h>

#include "shared/util.h"

enum { SLAB_BATCH = 32 }; /* regions asked for at once, which the ioserver reserves in parallel */

struct slab {
    struct slab *next;
    struct vram_block vram; /* one of these two */
    struct io_region ram;
    uint32_t n_slots;
    struct slot slots[];
};

static uint32_t whole_slots(const struct slot_pool *pool) {
    return pool->layout->sizes[pool->size].slab_slots[pool->tier];
}

uint32_t slot_pool_n_empty(const struct slot_pool *pool) {
    const struct heap *slots = &pool->slots[SLOT_ONLY_COPY];
    uint32_t count = 0;
    for (uint32_t i = 0; i < slots->n_items; i++) count += slots->items[i]->key == -INFINITY;
    return count;
}

bool slot_pool_has_all(const struct slot_pool *pool) {
    const struct heap *slots = &pool->slots[SLOT_ONLY_COPY];
    return slot_pool_n_slots(pool) >= pool->layout->sizes[pool->size].n_experts &&
           (slots->n_items == 0 || slots->items[0]->key > -INFINITY);
}

/* The slots that the two tiers have beyond one for each expert; negative if some stay on storage.
 */
static int64_t surplus(const struct slot_pool *pool) {
    return (int64_t)pool->n_wanted_slots + pool->other->n_wanted_slots -
           pool->layout->sizes[pool->size].n_experts;
}

/* If the tiers can hold all experts between them, the copies leave room for that. If they nearly
 * can, the copies at most double what is on storage. */
uint32_t slot_pool_n_spare_copies(const struct slot_pool *pool) {
    uint64_t n_kept = min_u64(pool->n_wanted_copies, pool->n_wanted_slots / 2);
    return sub_or_zero(pool->slots[SLOT_SECOND_COPY].n_items,
                       min_u64(n_kept, llabs(surplus(pool))));
}

bool slot_pool_has_lost_experts(const struct slot_pool *pool) {
    return surplus(pool) >= 0 && pool->slots[SLOT_SECOND_COPY].n_items > surplus(pool);
}

/* NULL if none of that kind can be taken. */
static struct slot *first_of(const struct slot_pool *pool, enum slot_kind kind) {
    const struct heap *slots = &pool->slots[kind];
    if (slots->n_items == 0 || slots->items[0]->key == INFINITY) return NULL;
    return CONTAINER_OF(slots->items[0], struct slot, rank);
}

static struct slot_offer cheapest_in_ram(const struct slot_pool *pool) {
    struct slot *only = first_of(pool, SLOT_ONLY_COPY), *second = first_of(pool, SLOT_SECOND_COPY);
    if (only && !only->expert) return (struct slot_offer){only, 0};
    if (second && (!only || slot_pool_n_spare_copies(pool))) return (struct slot_offer){second, 0};
    return (struct slot_offer){only, only ? only->expert->heat : INFINITY};
}

/* If an only copy leaves VRAM, there will be one more second copy, whose slot in RAM the next read
 * takes. That spares the only copy which RAM would have given up, so the loss is the difference. */
static double cost_of_losing(const struct slot_pool *pool, const struct slot *only,
                             const struct slot *spared) {
    if (!spared || spared->kind == SLOT_SECOND_COPY)
        return KERN_STORAGE_FACTOR * only->expert->heat;
    if (only->rank.key <= spared->rank.key) return 0;
    double lost_rate = fmax(only->expert->rate - (spared->expert ? spared->expert->rate : 0), 0);
    return only->expert->heat + KERN_STORAGE_FACTOR * lost_rate * pool->heat_per_rate;
}

static struct slot_offer cheapest_in_vram(const struct slot_pool *pool, struct slot_offer spared) {
    struct slot *only = first_of(pool, SLOT_ONLY_COPY), *second = first_of(pool, SLOT_SECOND_COPY);
    struct slot_offer offer = {second, second ? second->rank.key : INFINITY};
    /* In a sweep RAM does not give up its copy in return, so the caches would hold ever fewer. */
    if (!only || (second && only->expert && pool->is_sweep)) return offer;
    double cost = only->expert ? cost_of_losing(pool, only, spared.slot) : -INFINITY;
    return cost < offer.heat ? (struct slot_offer){only, cost} : offer;
}

struct slot_offer slot_pool_cheapest(const struct slot_pool *pool) {
    if (pool->tier == WORK_TIER_RAM) return cheapest_in_ram(pool);
    return cheapest_in_vram(pool, surplus(pool) < 0 ? cheapest_in_ram(pool->other)
                                                    : (struct slot_offer){0});
}

/* While a list is made, its slots are out of their heaps. */
static void take_out(struct slot *slot) {
    heap_remove(&slot->peers[slot->kind], &slot->rank);
}

static void put_back(struct slot *slot) {
    heap_add(&slot->peers[slot->kind], &slot->rank, slot->rank.key);
}

/* The second copies that this pass makes are for the next one's reads. So only as many only copies
 * leave VRAM cheaply as those reads can make up for. */
static void list_in_vram(const struct slot_pool *pool, struct slot_list *list,
                         const struct slot_list *ram, uint32_t n_reads) {
    uint32_t n_spared = 0, n_listed = 0;
    while (n_spared < ram->count && ram->offers[n_spared].slot->kind == SLOT_SECOND_COPY)
        n_spared++;
    uint32_t most_spared = surplus(pool) < 0 ? n_reads + min_u64(n_spared, n_reads) : 0;
    for (; n_listed < list->count; n_listed++) {
        struct slot_offer spared = {0};
        if (n_spared < min_u64(most_spared, ram->count)) spared = ram->offers[n_spared];
        struct slot *slot = (list->offers[n_listed] = cheapest_in_vram(pool, spared)).slot;
        if (!slot) break;
        n_spared += slot->expert && slot->kind == SLOT_ONLY_COPY;
        take_out(slot);
    }
    list->count = n_listed;
}

void slot_pool_list_cheapest(const struct slot_pool *vram, struct slot_list lists[WORK_N_MEMORIES],
                             uint32_t n_reads) {
    struct slot_list *ram = &lists[WORK_TIER_RAM];
    uint32_t n_listed = 0;
    for (; n_listed < ram->count; n_listed++) {
        struct slot *slot = (ram->offers[n_listed] = cheapest_in_ram(vram->other)).slot;
        if (!slot) break;
        take_out(slot);
    }
    ram->count = n_listed;
    list_in_vram(vram, &lists[WORK_TIER_VRAM], ram, (uint32_t)max_u64(n_reads, 1));

    for (int tier = 0; tier < WORK_N_MEMORIES; tier++)
        for (uint32_t i = lists[tier].count; i-- > 0;) put_back(lists[tier].offers[i].slot);
}

static void free_slab(struct slot_pool *pool, struct slab *slab) {
    vram_release(pool->vram, &slab->vram);
    transfers_region_free(pool->transfers, &slab->ram);
    free(slab);
}

/* The smaller slab goes first, whatever it holds. */
static double slab_worth(const struct slot_pool *pool, const struct slab *slab) {
    if (slab->n_slots < whole_slots(pool)) return -1;
    double total = 0;
    for (const struct slot *slot = slab->slots; slot < slab->slots + slab->n_slots; slot++)
        if (slot->expert && slot->kind == SLOT_ONLY_COPY)
            total += KERN_STORAGE_FACTOR * slot->expert->heat;
        else if (slot->expert && pool->tier == WORK_TIER_VRAM)
            total += slot->expert->heat;
    return total;
}

static void vacate(struct slot_pool *pool, struct slab *slab) {
    for (uint32_t i = 0; i < slab->n_slots; i++)
        if (slab->slots[i].expert) expert_evict(slab->slots[i].expert, pool->tier);
}

static void drop_slab(struct slot_pool *pool, struct slab **link) {
    struct slab *slab = *link;
    vacate(pool, slab);
    for (uint32_t i = 0; i < slab->n_slots; i++)
        heap_remove(&pool->slots[SLOT_ONLY_COPY], &slab->slots[i].rank);
    *link = slab->next;
    free_slab(pool, slab);
}

static struct slab **cheapest_slab(struct slot_pool *pool) {
    struct slab **cheapest = &pool->slabs;
    double least = INFINITY;
    for (struct slab **link = &pool->slabs; *link; link = &(*link)->next) {
        double worth = slab_worth(pool, *link);
        if (worth < least) least = worth, cheapest = link;
    }
    return cheapest;
}

void slot_pool_shrink(struct slot_pool *pool) {
    if (slot_pool_n_slots(pool) == pool->n_wanted_slots) return;
    while (slot_pool_n_slots(pool) > pool->n_wanted_slots ||
           slot_pool_n_slots(pool) % whole_slots(pool))
        drop_slab(pool, cheapest_slab(pool));
}

const struct vram_block *slot_pool_lend(struct slot_pool *pool) {
    struct slab *slab = pool->slabs;
    while (slab->n_slots < whole_slots(pool) && slab->next) slab = slab->next;
    vacate(pool, slab);
    return &slab->vram;
}

void slot_pool_fini(struct slot_pool *pool) {
    while (pool->slabs) drop_slab(pool, &pool->slabs);
    for (int kind = 0; kind < SLOT_N_KINDS; kind++) heap_fini(&pool->slots[kind]);
}

static int take_memory(struct slot_pool *pool, struct slab **batch, size_t count, struct err *err) {
    struct io_region *regions[SLAB_BATCH];
    for (size_t i = 0; i < count; i++) {
        size_t size_bytes = layout_bytes(pool->layout, pool->tier, pool->size, batch[i]->n_slots);
        regions[i] = &batch[i]->ram;
        if (pool->tier == WORK_TIER_RAM)
            regions[i]->size_bytes = size_bytes;
        else if (vram_alloc(pool->vram, &batch[i]->vram, size_bytes, err) < 0)
            return -1;
    }
    if (pool->tier == WORK_TIER_VRAM) return 0;
    if (transfers_regions_new(pool->transfers, regions, count, err) < 0) return -1;
    for (size_t i = 0; i < count; i++) transfers_pin(pool->transfers, &batch[i]->ram);
    return 0;
}

static void add_slab(struct slot_pool *pool, struct slab *slab) {
    uint8_t *data = pool->tier == WORK_TIER_VRAM ? slab->vram.data : slab->ram.data;
    for (uint32_t i = 0; i < slab->n_slots; i++) {
        slab->slots[i] =
            (struct slot){.peers = pool->slots,
                          .tier = pool->tier,
                          .data = data + i * pool->layout->sizes[pool->size].slot_bytes,
                          .region = &slab->ram};
        heap_add(&pool->slots[SLOT_ONLY_COPY], &slab->slots[i].rank, -INFINITY);
    }
    slab->next = pool->slabs;
    pool->slabs = slab;
}

static int add_batch(struct slot_pool *pool, uint32_t n_lacking, struct err *err) {
    struct slab *batch[SLAB_BATCH];
    size_t count = 0;
    for (; count < SLAB_BATCH && n_lacking > 0; n_lacking -= batch[count++]->n_slots) {
        uint32_t n_slots = min_u64(n_lacking, whole_slots(pool));
        batch[count] = xcalloc(1, sizeof(struct slab) + n_slots * sizeof(struct slot));
        batch[count]->n_slots = n_slots;
    }
    int result = take_memory(pool, batch, count, err);
    for (size_t i = 0; i < count; i++) (result < 0 ? free_slab : add_slab)(pool, batch[i]);
    return result;
}

int slot_pool_grow(struct slot_pool *pool, const struct progress *progress, struct err *err) {
    while (slot_pool_n_slots(pool) < pool->n_wanted_slots)
        if ((progress && progress_report(progress, 0, pool->layout->weight_bytes, err) < 0) ||
            add_batch(pool, pool->n_wanted_slots - slot_pool_n_slots(pool), err) < 0)
            return -1;
    return 0;
}
