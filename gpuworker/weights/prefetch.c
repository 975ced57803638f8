#include "gpuworker/weights/prefetch.h"

/* With so many uses expected, one guess in five is wasted. */
#define LIKELY_USES 1.6

/* A wrong guess holds up the link for longer than a right one spares it. */
#define LEAST_RIGHT 0.75

static bool is_likely(const struct expert_cache *x, const struct expert *expert,
                      uint32_t n_tokens) {
    return n_tokens * experts_use_rate(x, expert) >= LIKELY_USES;
}

void prefetch_judge(struct prefetch *prefetch, const struct expert_cache *x, uint32_t layer,
                    uint32_t n_tokens, const uint32_t *n_uses) {
    uint32_t n_guesses = 0, n_right = 0;
    for (uint32_t i = 0; x->is_sweep && i < x->layout.model->n_experts; i++) {
        if (!is_likely(x, &experts_of_layer(x, layer)[i], n_tokens)) continue;
        n_guesses++;
        n_right += n_uses[i] > 0;
    }
    prefetch->n_tokens = n_right > LEAST_RIGHT * n_guesses ? n_tokens : 0;
}

static uint32_t next_layer(const struct expert_layout *layout, uint32_t layer) {
    do layer++;
    while (layer < layout->model->n_layers && !layout->layers[layer].runs);
    return layer;
}

/* Returns how many of the first could be given a slot. */
static int read_batch(struct expert_cache *x, struct expert *const *batch, uint32_t count,
                      struct err *err) {
    for (uint32_t i = 0; i < count; i++) {
        int has_slot = experts_read(x, batch[i], READ_GUESSED, err);
        if (has_slot <= 0) return has_slot < 0 ? -1 : (int)i;
        expert_hold(batch[i], WORK_TIER_RAM, true);
    }
    return (int)count;
}

int prefetch_start(struct prefetch *prefetch, struct expert_cache *x, uint32_t layer,
                   enum work_tier from, struct err *err) {
    const struct model *model = x->layout.model;
    layer = next_layer(&x->layout, layer);
    if (prefetch->n_tokens == 0 || layer >= model->n_layers) return 0;

    struct expert *row = experts_of_layer(x, layer), **batch = prefetch->experts + prefetch->count;
    uint32_t count = 0, most = slot_pool_n_slots(experts_pool(x, from - 1, layer)) / 2;
    for (uint32_t i = 0; i < prefetch->count; i++) most -= prefetch->origins[i] == from;
    for (struct expert *expert = row; expert < row + model->n_experts && count < most; expert++)
        if (expert_tier(expert) == from && !expert->where->is_being_read &&
            !expert->in[WORK_TIER_RAM].is_held && is_likely(x, expert, prefetch->n_tokens))
            batch[count++] = expert;

    int n_started = (from == WORK_TIER_RAM ? experts_send : read_batch)(x, batch, count, err);
    for (int i = 0; i < n_started; i++) prefetch->origins[prefetch->count++] = from;
    return n_started < 0 ? -1 : 0;
}

void prefetch_release(struct prefetch *prefetch, struct expert_cache *x) {
    for (uint32_t i = 0; i < prefetch->count; i++) {
        struct expert *expert = prefetch->experts[i];
        if (transfers_cancel(x->transfers, expert->where)) expert_evict(expert, WORK_TIER_RAM);
        expert_release(expert);
    }
    prefetch->count = 0;
}

static bool is_lost(const struct expert_cache *x, const struct expert *expert) {
    return expert_tier(expert) == WORK_TIER_STORAGE && x->layout.layers[expert->layer].runs &&
           slot_pool_has_lost_experts(experts_pool(x, WORK_TIER_RAM, expert->layer));
}

/* In turn, since a search for the hottest would cost each layer more than it spares. */
int prefetch_warm(struct expert_cache *x, uint32_t count, struct err *err) {
    bool has_lost = false;
    for (uint32_t size = 0; size < x->layout.n_sizes; size++)
        has_lost |= slot_pool_has_lost_experts(&x->pools[WORK_TIER_RAM][size]);
    if (!has_lost || x->is_sweep || transfers_backlog_bytes(x->transfers, READ_GUESSED)) return 0;

    for (uint32_t i = 0; i < x->n_all && count > 0; i++) {
        struct expert *expert = &x->all[x->next_to_warm];
        x->next_to_warm = (x->next_to_warm + 1) % x->n_all;
        if (!is_lost(x, expert)) continue;
        if (slot_pool_cheapest(experts_pool(x, WORK_TIER_RAM, expert->layer)).heat != 0) break;
        if (experts_read(x, expert, READ_GUESSED, err) < 0) return -1;
        count--;
    }
    return 0;
}
