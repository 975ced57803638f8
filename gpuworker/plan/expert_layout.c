#include "gpuworker/plan/expert_layout.h"

#include "shared/util.h"

enum {
    N_SLABS = 1024,       /* for a whole model: few enough to map, and small enough to give up */
    LEAST_SLAB_PAGES = 16 /* so that little of the last one is lost */
};

uint64_t layout_expert_bytes(const struct model *model, uint32_t layer) {
    uint64_t total = 0;
    for (uint32_t i = 0; i < KERN_EXPERT_MATRICES; i++)
        total += model->experts[layer].tensors[i].extent.size_bytes;
    return total;
}

uint64_t layout_read_at(const struct model *model, uint32_t layer, uint32_t matrix) {
    uint64_t at = 0;
    for (uint32_t i = 0; i < matrix; i++)
        at += round_up(model->experts[layer].tensors[i].extent.size_bytes, IO_ALIGN) + IO_ALIGN;
    return at;
}

/* Kernels may read a little past the last matrix. */
static uint64_t slab_bytes(uint64_t slot_bytes, uint32_t n_slots, size_t page_bytes) {
    return n_slots ? round_up(n_slots * slot_bytes + KERN_ALIGN, page_bytes) : 0;
}

/* Of the counts that give one or two times `wanted_bytes`, the one that fills its pages best. */
static uint32_t slab_slots(uint64_t slot_bytes, uint64_t wanted_bytes, size_t page_bytes) {
    uint32_t least = div_up(max_u64(wanted_bytes, LEAST_SLAB_PAGES * page_bytes), slot_bytes);
    uint32_t best = least;
    for (uint32_t count = least + 1; count < 2 * least; count++)
        if (slab_bytes(slot_bytes, count, page_bytes) * best <
            slab_bytes(slot_bytes, best, page_bytes) * count)
            best = count;
    return best;
}

static uint32_t find_size(struct expert_layout *layout, uint64_t slot_bytes) {
    uint32_t size = 0;
    while (size < layout->n_sizes && layout->sizes[size].slot_bytes != slot_bytes) size++;
    if (size == layout->n_sizes)
        layout->sizes[layout->n_sizes++] = (struct slot_size){.slot_bytes = slot_bytes};
    return size;
}

void layout_init(struct expert_layout *layout, const struct model *model, const bool *runs,
                 size_t device_page_bytes) {
    layout->model = model;
    layout->page_bytes[WORK_TIER_VRAM] = device_page_bytes;
    layout->page_bytes[WORK_TIER_RAM] = IO_ALIGN;
    layout->weight_bytes = layout->n_sizes = 0;

    uint64_t all_bytes = 0;
    for (uint32_t layer = model->n_leading_dense; layer < model->n_expert_rows; layer++) {
        uint32_t size = find_size(layout, layout_slot_bytes(model, layer));
        uint64_t layer_bytes = model->n_experts * layout_expert_bytes(model, layer);
        all_bytes += layer_bytes;
        layout->layers[layer].size = (uint16_t)size;
        layout->layers[layer].runs = !runs || runs[layer];
        if (!layout->layers[layer].runs) continue;
        layout->sizes[size].n_experts += model->n_experts;
        layout->weight_bytes += layer_bytes;
    }
    for (struct slot_size *size = layout->sizes; size < layout->sizes + layout->n_sizes; size++)
        for (int tier = 0; tier < WORK_N_MEMORIES; tier++)
            size->slab_slots[tier] =
                slab_slots(size->slot_bytes, all_bytes / N_SLABS, layout->page_bytes[tier]);
}

uint64_t layout_bytes(const struct expert_layout *layout, enum work_tier tier, uint32_t size,
                      uint32_t n_slots) {
    uint64_t slot_bytes = layout->sizes[size].slot_bytes, page_bytes = layout->page_bytes[tier];
    uint32_t whole = layout->sizes[size].slab_slots[tier];
    return n_slots / whole * slab_bytes(slot_bytes, whole, page_bytes) +
           slab_bytes(slot_bytes, n_slots % whole, page_bytes);
}

uint64_t layout_total_bytes(const struct expert_layout *layout, enum work_tier tier,
                            uint32_t most_slots) {
    uint64_t total = 0;
    for (uint32_t size = 0; size < layout->n_sizes; size++)
        total +=
            layout_bytes(layout, tier, size, min_u64(layout->sizes[size].n_experts, most_slots));
    return total;
}

struct plan_mixture layout_mixture(const struct expert_layout *layout) {
    const struct model *model = layout->model;
    return (struct plan_mixture){.weight_bytes = layout->weight_bytes,
                                 .n_experts = model->n_experts,
                                 .chosen = (double)model->n_choices / model->n_experts,
                                 .token_slots_bytes =
                                     layout_total_bytes(layout, WORK_TIER_VRAM, model->n_choices),
                                 .vram = {layout_total_bytes(layout, WORK_TIER_VRAM, 1),
                                          layout_total_bytes(layout, WORK_TIER_VRAM, UINT32_MAX)},
                                 .ram = {layout_total_bytes(layout, WORK_TIER_RAM, 1),
                                         layout_total_bytes(layout, WORK_TIER_RAM, UINT32_MAX)}};
}
