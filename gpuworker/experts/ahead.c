#include "gpuworker/experts/ahead.h"

/* With so many uses expected, one guess in five is wasted. */
#define LIKELY_USES 1.6

static uint32_t next_layer(const struct layout *layout, uint32_t layer) {
    do layer++;
    while (layer < layout->model->n_layers && !layout->layers[layer].runs);
    return layer;
}

/* Returns how many of the first could be given a slot. */
static int read_lot(struct experts *x, struct expert *const *lot, uint32_t count, struct err *err) {
    for (uint32_t i = 0; i < count; i++) {
        int has_slot = experts_read(x, lot[i], err);
        if (has_slot <= 0) return has_slot < 0 ? -1 : (int)i;
        expert_hold(lot[i], WORK_TIER_RAM, true);
    }
    return (int)count;
}

int ahead_fetch(struct ahead *a, struct experts *x, uint32_t layer, uint32_t n_tokens,
                enum work_tier from, struct err *err) {
    const struct model *model = x->layout.model;
    layer = next_layer(&x->layout, layer);
    if (!x->is_sweep || layer == model->n_layers) return 0;

    struct expert *row = experts_of_layer(x, layer), **lot = a->experts + a->count;
    uint32_t count = 0, most = shelf_n_slots(experts_shelf(x, from - 1, layer)) / 2;
    for (struct expert *expert = row; expert < row + model->n_experts && count < most; expert++)
        if (expert_tier(expert) == from && !expert->is_being_read &&
            !expert->seats[WORK_TIER_RAM].is_held &&
            n_tokens * experts_use_rate(x, expert) >= LIKELY_USES)
            lot[count++] = expert;

    int n_started = (from == WORK_TIER_RAM ? experts_send : read_lot)(x, lot, count, err);
    for (int i = 0; i < n_started; i++) a->origins[a->count++] = from;
    return n_started < 0 ? -1 : 0;
}

void ahead_release(struct ahead *a) {
    while (a->count > 0) expert_release(a->experts[--a->count]);
}
