#include "gpuworker/weights/device_table.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "gpuworker/backend/memory.h"

_Static_assert((int)KERN_VRAM == WORK_TIER_VRAM && (int)KERN_RAM == WORK_TIER_RAM &&
                   (int)KERN_STORAGE == WORK_TIER_STORAGE,
               "the device names the tiers alike");

_Static_assert(LAYOUT_MAX_ROWS <= (1 << KERN_COPY_EXPERT_BITS) / KERN_MAX_EXPERTS,
               "one word names a background copy");

/* Beyond what one layer may need. A list limits how many experts a pass can bring in to stay, and
 * each slot in it costs the host about 0.2 us a pass. */
static const uint32_t extra_spares[WORK_N_MEMORIES] = {32, 96};

/* On the device the plan comes first, and then these three, of which the host has an image. */
struct offsets {
    size_t entries, cache, spares, end;
};

struct device_table {
    struct expert_cache *x;
    struct offsets at;
    uint8_t *image, *device;
    struct kern_cache *cache;
    struct kern_spare *spares;

    uint32_t n_spares, n_tokens;
    struct slot *slots[KERN_MAX_ALL_SPARES]; /* of `spares`; NULL for the unused */
    struct {
        uint32_t first_spare[WORK_N_MEMORIES], n_spares[WORK_N_MEMORIES];
        uint32_t n_reads; /* of the last pass */
    } sizes[LAYOUT_MAX_ROWS];

    struct copy_queue { /* in host memory that the device can reach */
        uint32_t requests[KERN_MAX_COPIES];
        uint32_t numbers[KERN_MAX_COPIES]; /* from 1 on, for the copy stream to count with */
    } * queue;
    uint32_t n_started;
};

static struct offsets lay_out(const struct model *model) {
    size_t n_all = model_n_all_experts(model);
    struct offsets at = {.entries = round_up(sizeof(struct kern_fetch_plan), KERN_ALIGN)};
    at.cache = at.entries + round_up(n_all * sizeof(struct kern_entry), KERN_ALIGN);
    at.spares = at.cache + round_up(sizeof(struct kern_cache), KERN_ALIGN);
    at.end = at.spares +
             min_u64(WORK_N_MEMORIES * n_all, KERN_MAX_ALL_SPARES) * sizeof(struct kern_spare);
    return at;
}

size_t device_table_bytes(const struct model *model) {
    return model->n_experts ? round_up(lay_out(model).end, KERN_ALIGN) : 0;
}

struct device_table *device_table_new(struct expert_cache *x, struct err *err) {
    struct backend *b = x->transfers->backend;
    struct device_table *t = xcalloc(1, sizeof *t);
    t->x = x;
    t->at = lay_out(x->layout.model);
    t->image = memory_host_alloc(b, device_table_bytes(x->layout.model), err);
    if (t->image) t->queue = memory_host_alloc(b, sizeof *t->queue, err);
    if (!t->queue) {
        device_table_free(t);
        return NULL;
    }
    t->cache = (struct kern_cache *)(t->image + t->at.cache);
    t->spares = (struct kern_spare *)(t->image + t->at.spares);
    for (uint32_t i = 0; i < KERN_MAX_COPIES; i++) {
        t->queue->requests[i] = 0;
        t->queue->numbers[i] = i + 1;
    }
    for (uint32_t i = 0; i < x->n_all; i++) {
        x->all[i].entry = (struct kern_entry *)(t->image + t->at.entries) + i;
        expert_appraise(&x->all[i]);
    }
    return t;
}

void device_table_free(struct device_table *t) {
    if (!t) return;
    for (uint32_t i = 0; i < t->x->n_all; i++) t->x->all[i].entry = NULL;
    memory_host_free(t->x->transfers->backend, t->queue);
    memory_host_free(t->x->transfers->backend, t->image);
    free(t);
}

/* Before the pass */

static struct kern_spare describe_spare(const struct expert_cache *x, const struct slot *slot,
                                        double cost) {
    struct kern_spare spare = {slot->data, cost, KERN_NO_EXPERT, .twin = KERN_NO_SPARE};
    if (slot->expert) spare.expert = slot->expert - x->all;
    if (slot->tier == WORK_TIER_VRAM) return spare;
    spare.region = slot->region->id;
    spare.first_page = (slot->data - slot->region->data) / IO_RING_ALIGN;
    return spare;
}

/* It is filled up to its `length`, so that the operations stay the same from pass to pass. */
static void add_list(struct device_table *t, const struct slot_list *list, uint32_t length) {
    double rate = 0; /* rises along RAM's list, where second copies rank below 0 */
    for (uint32_t i = 0; i < length; i++, t->n_spares++) {
        struct slot *slot = t->slots[t->n_spares] = i < list->count ? list->offers[i].slot : NULL;
        t->spares[t->n_spares] = (struct kern_spare){.expert = KERN_NO_EXPERT};
        if (!slot) continue;
        if (slot->rank.key > rate) rate = slot->rank.key; /* fmax could give -0, which sorts last */
        double cost = slot->tier == WORK_TIER_RAM ? rate : fmax(list->offers[i].heat, 0);
        t->spares[t->n_spares] = describe_spare(t->x, slot, cost);
    }
}

static void link_twins(struct device_table *t, const uint32_t first[WORK_N_MEMORIES]) {
    for (uint32_t i = first[WORK_TIER_RAM]; i < t->n_spares && t->slots[i]; i++)
        for (uint32_t k = first[WORK_TIER_VRAM];
             t->slots[i]->kind == SLOT_SECOND_COPY && k < first[WORK_TIER_RAM]; k++)
            if (t->spares[k].expert == t->spares[i].expert)
                t->spares[k].twin = i, t->spares[i].twin = k;
}

static bool list_size(struct device_table *t, uint32_t size, uint32_t n_needed, bool may_read) {
    struct expert_cache *x = t->x;
    struct slot_list lists[WORK_N_MEMORIES];
    bool is_used[] = {
        [WORK_TIER_VRAM] = experts_near(x) == WORK_TIER_VRAM, [WORK_TIER_RAM] = may_read};
    for (int tier = 0; tier < WORK_N_MEMORIES; tier++) {
        uint32_t wanted = min_u64(2 * n_needed + extra_spares[tier], KERN_MAX_SPARES);
        t->sizes[size].n_spares[tier] = lists[tier].count =
            is_used[tier] ? min_u64(wanted, slot_pool_n_slots(&x->pools[tier][size])) : 0;
    }
    slot_pool_list_cheapest(&x->pools[WORK_TIER_VRAM][size], lists, t->sizes[size].n_reads);
    t->sizes[size].n_reads = 0;

    for (int tier = 0; tier < WORK_N_MEMORIES; tier++) {
        uint32_t length = t->sizes[size].n_spares[tier];
        if ((is_used[tier] && lists[tier].count < n_needed) ||
            t->at.spares + (t->n_spares + length) * sizeof *t->spares > t->at.end)
            return false;
        t->sizes[size].first_spare[tier] = t->n_spares;
        add_list(t, &lists[tier], length);
    }
    link_twins(t, t->sizes[size].first_spare);
    return true;
}

bool device_table_list_spares(struct device_table *t, uint32_t n_tokens, bool may_read) {
    const struct expert_layout *layout = &t->x->layout;
    const struct model *model = layout->model;
    uint32_t n_needed = min_u64((uint64_t)n_tokens * model->n_choices, model->n_experts);
    t->n_spares = 0;
    t->n_tokens = n_tokens;
    for (uint32_t size = 0; size < layout->n_sizes; size++)
        if (layout->sizes[size].n_experts && !list_size(t, size, n_needed, may_read)) return false;
    return true;
}

static size_t used_end(const struct device_table *t) {
    return round_up(t->at.spares + t->n_spares * sizeof *t->spares, KERN_ALIGN);
}

int device_table_upload(struct device_table *t, uint8_t *device, struct io_ring *ring,
                        struct kern_fetch *op, struct err *err) {
    struct expert_cache *x = t->x;
    struct backend *b = x->transfers->backend;
    t->device = device;
    *t->cache = (struct kern_cache){.use_heat = x->is_sweep || x->is_fixed ? 0 : x->pass_use_heat,
                                    .newcomer_factor = x->is_sweep ? EXPERT_TRANSIENT_FACTOR : 1,
                                    .use_rate = forecast_rate_of_use(&x->forecast),
                                    /* About what the link carries until a guess is due. */
                                    .most_pending = KERN_GUESS_DISTANCE + div_up(t->n_tokens, 2),
                                    .n_earlier_reads = ring ? ring->n_posted : 0};
    op->plan = (struct kern_fetch_plan *)device;
    op->entries = (struct kern_entry *)(device + t->at.entries);
    op->cache = (struct kern_cache *)(device + t->at.cache);
    op->spares = (struct kern_spare *)(device + t->at.spares);
    op->copies = t->queue->requests;
    op->ring = ring;
    /* The host's own copies are in the table as if they had landed. */
    if (transfers_wait_for_copy(x->transfers, x->latest_ticket, err) < 0) return -1;
    return b->ops->upload(b, op->entries, t->image + t->at.entries, used_end(t) - t->at.entries,
                          err);
}

struct kern_layer device_table_layer(const struct device_table *t, uint32_t layer) {
    const struct expert_layout *layout = &t->x->layout;
    const struct expert_row *row = &layout->model->experts[layer];
    struct kern_layer found = {.first_expert = experts_of_layer(t->x, layer) - t->x->all,
                               .slot_bytes = layout_slot_bytes(layout->model, layer)};
    for (int tier = 0; tier < WORK_N_MEMORIES; tier++) {
        found.first_spare[tier] = t->sizes[layout->layers[layer].size].first_spare[tier];
        found.n_spares[tier] = t->sizes[layout->layers[layer].size].n_spares[tier];
    }
    for (uint32_t i = 0; i < KERN_EXPERT_MATRICES; i++) {
        struct io_extent extent = row->tensors[i].extent;
        found.stacks[i] = (struct kern_stored_matrix){extent.offset, row->stride_bytes[i],
                                                      layout_read_at(layout->model, layer, i),
                                                      extent.source, (uint32_t)extent.size_bytes};
    }
    return found;
}

/* During it */

static int start_copy(struct device_table *t, uint32_t request, struct err *err) {
    struct transfers *transfers = t->x->transfers;
    struct backend *b = transfers->backend;
    const struct expert *expert = &t->x->all[request % (1 << KERN_COPY_EXPERT_BITS)];
    const struct slot *slot = t->slots[(request >> KERN_COPY_EXPERT_BITS) - 1];
    struct kern_cache *cache = (struct kern_cache *)(t->device + t->at.cache);
    struct activity copy = {TRACE_COPY_FROM_RAM, expert->layer, expert->where->slot_bytes};
    if (transfers_begin(transfers, copy, err) < 0 ||
        transfers_copy_bytes(transfers, slot->data, expert->where->data[WORK_TIER_RAM],
                             copy.size_bytes, err) < 0 ||
        b->ops->copy(b, &cache->n_landed, &t->queue->numbers[t->n_started], sizeof cache->n_landed,
                     err) < 0 ||
        transfers_end(transfers, err) < 0)
        return -1;
    t->x->latest_ticket = transfers->n_sent;
    return 0;
}

int device_table_start_copies(struct device_table *t, struct err *err) {
    for (uint32_t request;
         t->n_started < KERN_MAX_COPIES &&
         (request = __atomic_load_n(&t->queue->requests[t->n_started], __ATOMIC_ACQUIRE));
         t->n_started++)
        if (start_copy(t, request, err) < 0) return -1;
    return (int)t->n_started;
}

void device_table_count_read(struct device_table *t, uint32_t layer) {
    t->x->pass_read_bytes += layout_slot_bytes(t->x->layout.model, layer);
    t->sizes[t->x->layout.layers[layer].size].n_reads++;
}

/* After it */

int device_table_download(struct device_table *t, struct err *err) {
    struct backend *b = t->x->transfers->backend;
    return b->ops->download(b, t->spares, t->device + t->at.spares, used_end(t) - t->at.spares,
                            err);
}

int device_table_adopt(struct device_table *t, bool is_good, struct err *err) {
    struct expert_cache *x = t->x;
    int result = is_good ? device_table_start_copies(t, err) : 0;
    if (transfers_wait_for_copy(x->transfers, x->latest_ticket, err) < 0) result = -1;
    is_good &= result >= 0;
    for (uint32_t i = 0; i < KERN_MAX_COPIES && t->queue->requests[i]; i++)
        t->queue->requests[i] = 0;
    t->n_started = 0;

    /* An expert may have gone from one spare slot to another, so first all leave. */
    for (uint32_t i = 0; i < t->n_spares; i++) {
        struct expert *old = t->slots[i] ? t->slots[i]->expert : NULL;
        if (old && (!is_good || old - x->all != t->spares[i].expert))
            expert_evict(old, t->slots[i]->tier);
    }
    for (uint32_t i = 0; is_good && i < t->n_spares; i++) {
        if (!t->slots[i] || t->spares[i].expert == KERN_NO_EXPERT) continue;
        struct expert *expert = &x->all[t->spares[i].expert];
        if (expert_is_in(expert, t->slots[i]->tier)) continue; /* or the host is reading it too */
        expert_place(expert, t->slots[i], x->is_sweep);
    }
    return result < 0 ? -1 : 0;
}
