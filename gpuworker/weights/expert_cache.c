#include "gpuworker/weights/expert_cache.h"

#include <math.h>
#include <stdlib.h>

#include "shared/util.h"

/* A use counts half after so many tokens. One use then outweighs a long silence, as in LRU, but not
 * a habit. Rather than all heats falling, what a use adds keeps rising. */
#define HALF_LIFE_TOKENS 64.0
#define MEAN_LIFE_TOKENS (HALF_LIFE_TOKENS / M_LN2)
#define MOST_USE_HEAT 0x1p200

static struct io_extent extent_of(const struct model *model, const struct expert *expert,
                                  uint32_t matrix) {
    struct io_extent extent = model->experts[expert->layer].tensors[matrix].extent;
    extent.offset += expert->index * extent.size_bytes;
    return extent;
}

/* They start as if all had been used alike, but for a hair that gives each layer the same part of
 * any budget. */
static void init_expert(struct expert_cache *x, uint32_t layer, uint32_t index) {
    const struct model *model = x->layout.model;
    struct expert *expert = &experts_of_layer(x, layer)[index];
    double hair = 1e-6 * (index * model->n_layers + layer) / x->n_all;
    *expert = (struct expert){.layer = layer,
                              .index = index,
                              .heat = MEAN_LIFE_TOKENS * model->n_choices / model->n_experts *
                                      (1 - hair)};
    for (uint32_t i = 0; i < KERN_EXPERT_MATRICES; i++)
        expert->matrix_at[i] =
            layout_read_at(model, layer, i) + io_extent_lead(extent_of(model, expert, i));
}

struct expert_cache *experts_new(const struct model *model, struct vram *vram, struct link *link,
                                 bool is_fixed, struct err *err) {
    struct backend *b = link->backend;
    struct expert_cache *x = xcalloc(1, sizeof *x);
    layout_init(&x->layout, model, NULL, b->page_bytes);
    x->link = link;
    x->is_fixed = is_fixed;
    x->use_heat = x->pass_growth = 1;
    x->n_all = model->n_layers * model->n_experts;
    x->all = xcalloc(x->n_all, sizeof *x->all);
    x->sweep_uses = xcalloc(x->n_all, sizeof *x->sweep_uses);
    for (uint32_t i = 0; i < x->n_all; i++)
        init_expert(x, i / model->n_experts, i % model->n_experts);
    for (int tier = 0; tier < LAYOUT_N_MEMORIES; tier++) {
        x->pools[tier] = xcalloc(x->layout.n_sizes, sizeof(struct slot_pool));
        for (uint32_t size = 0; size < x->layout.n_sizes; size++)
            x->pools[tier][size] = (struct slot_pool){&x->layout, tier, size, vram, .link = link};
    }
    for (int i = 0; i < EXPERTS_N_TICKETS; i++) {
        x->landings[i] = b->ops->event_new(b, err);
        if (x->landings[i]) continue;
        experts_free(x);
        return NULL;
    }
    return x;
}

void experts_free(struct expert_cache *x) {
    if (!x) return;
    struct backend *b = x->link->backend;
    struct err ignored; /* whatever has failed has nothing under way */
    experts_settle(x, &ignored);
    for (int i = 0; i < EXPERTS_N_TICKETS && x->landings[i]; i++)
        b->ops->event_free(b, x->landings[i]);
    for (int tier = 0; tier < LAYOUT_N_MEMORIES; tier++) {
        for (uint32_t size = 0; size < x->layout.n_sizes; size++)
            slot_pool_fini(&x->pools[tier][size]);
        free(x->pools[tier]);
    }
    free(x->sweep_uses);
    free(x->all);
    free(x);
}

static void rescale_heats(struct expert_cache *x) {
    for (struct expert *expert = x->all; expert < x->all + x->n_all; expert++) {
        expert->heat /= x->use_heat;
        expert_appraise(expert);
    }
    x->use_heat = 1;
}

void experts_begin_pass(struct expert_cache *x, uint32_t n_tokens) {
    const struct model *model = x->layout.model;
    double untouched = pow(1 - (double)model->n_choices / model->n_experts, n_tokens);
    if (x->is_whole) return; /* no use is counted, so none may fade */
    x->is_sweep = n_tokens > 1 && untouched < 0.5;
    if (x->use_heat > MOST_USE_HEAT) rescale_heats(x);
    double lives = n_tokens / MEAN_LIFE_TOKENS;
    if (x->is_fixed) return;
    x->n_unranked_tokens += n_tokens;
    x->pass_use_heat = x->use_heat * expm1(lives) / lives;
    x->pass_growth = exp(lives);
}

void experts_count_uses(struct expert_cache *x, struct expert *expert, uint32_t n_uses) {
    if (x->is_sweep) {
        x->sweep_uses[expert - x->all] += n_uses;
    } else {
        expert->heat += n_uses * x->pass_use_heat;
        expert_appraise(expert);
    }
}

void experts_end_pass(struct expert_cache *x, bool is_complete) {
    for (uint32_t i = 0; x->is_sweep && i < x->n_all; i++) {
        struct expert *expert = &x->all[i];
        if (is_complete) expert->heat += x->sweep_uses[i] * x->pass_use_heat;
        x->sweep_uses[i] = 0;
        for (int tier = 0; tier < LAYOUT_N_MEMORIES; tier++) expert->in[tier].is_transient = false;
        expert_appraise(expert);
    }
    if (is_complete) x->use_heat *= x->pass_growth;
    x->pass_growth = 1;
    x->is_sweep = false;
}

double experts_use_rate(const struct expert_cache *x, const struct expert *expert) {
    return expert->heat / x->use_heat / MEAN_LIFE_TOKENS;
}

static struct backend_event *landing(const struct expert_cache *x, uint64_t ticket) {
    return x->landings[ticket % EXPERTS_N_TICKETS];
}

static int sync_ticket(struct expert_cache *x, uint64_t ticket, struct err *err) {
    struct backend *b = x->link->backend;
    if (ticket <= x->n_landed) return 0;
    if (b->ops->sync(b, landing(x, ticket), err) < 0) return -1;
    x->n_landed = ticket;
    return 0;
}

int experts_read(struct expert_cache *x, struct expert *expert, struct err *err) {
    const struct model *model = x->layout.model;
    struct slot *slot = slot_pool_cheapest(experts_pool(x, WORK_TIER_RAM, expert->layer));
    if (!slot) return 0;
    if (slot->expert && sync_ticket(x, slot->expert->ticket, err) < 0) return -1;
    expert->is_being_read = true;
    expert->next_being_read = x->being_read;
    x->being_read = expert;
    expert_place(expert, slot, x->is_sweep);

    size_t slot_at = (size_t)(slot->data - slot->region->data);
    for (uint32_t i = 0; i < KERN_EXPERT_MATRICES; i++)
        if (io_submit_extent(x->link->io, &expert->reads[i], extent_of(model, expert, i),
                             slot->region, slot_at + layout_read_at(model, expert->layer, i),
                             err) < 0)
            return -1;
    return 1;
}

static bool has_arrived(const struct expert *expert) {
    for (int i = 0; i < KERN_EXPERT_MATRICES; i++)
        if (!expert->reads[i].is_done) return false;
    return true;
}

/* Returns whether there were any. */
static bool note_arrivals(struct expert_cache *x) {
    bool has_any = false;
    for (struct expert **link = &x->being_read, *expert; (expert = *link);) {
        if (!has_arrived(expert)) {
            link = &expert->next_being_read;
            continue;
        }
        *link = expert->next_being_read;
        expert->is_being_read = false;
        expert_appraise(expert);
        has_any = true;
    }
    return has_any;
}

int experts_poll(struct expert_cache *x, int64_t timeout_us, struct err *err) {
    if (!x->being_read) return 0;
    /* Others poll the same client, so some may have ended unseen. */
    if (io_poll(x->link->io, note_arrivals(x) ? 0 : timeout_us, err) < 0) return -1;
    note_arrivals(x);
    return 0;
}

int experts_send(struct expert_cache *x, struct expert *const *batch, uint32_t count,
                 struct err *err) {
    if (count == 0) return 0;
    uint32_t layer = batch[0]->layer, n_placed = 0;
    struct slot_pool *pool = experts_pool(x, WORK_TIER_VRAM, layer);
    for (struct slot *slot; n_placed < count && (slot = slot_pool_cheapest(pool)); n_placed++) {
        expert_place(batch[n_placed], slot, x->is_sweep);
        expert_hold(batch[n_placed], WORK_TIER_VRAM, true);
    }
    if (n_placed == 0) return 0;

    uint64_t ticket = ++x->n_sent, slot_bytes = x->layout.sizes[pool->size].slot_bytes;
    struct activity copy = {TRACE_COPY_FROM_RAM, layer, n_placed * slot_bytes};
    if (sync_ticket(x, sub_or_zero(ticket, EXPERTS_N_TICKETS), err) < 0 ||
        link_begin(x->link, copy, err) < 0)
        return -1;
    for (uint32_t i = 0; i < n_placed; i++) {
        const struct occupancy *in = batch[i]->in;
        batch[i]->ticket = ticket;
        if (link_copy(x->link, in[WORK_TIER_VRAM].slot->data, in[WORK_TIER_RAM].slot->data,
                      slot_bytes, err) < 0)
            return -1;
    }
    return link_end(x->link, landing(x, ticket), err) < 0 ? -1 : (int)n_placed;
}

int experts_have_landed(struct expert_cache *x, struct err *err) {
    struct backend *b = x->link->backend;
    int is_done = x->n_landed == x->n_sent ? 1 : b->ops->query(b, landing(x, x->n_sent), err);
    if (is_done > 0) x->n_landed = x->n_sent;
    return is_done;
}

int experts_await(struct expert_cache *x, uint64_t ticket, struct err *err) {
    struct backend *b = x->link->backend;
    return ticket <= x->n_landed ? 0 : b->ops->wait(b, BACKEND_COMPUTE, landing(x, ticket), err);
}

/* A failed device does not stop the reads, nor a failed client the copies. */
int experts_settle(struct expert_cache *x, struct err *err) {
    int result = link_drain(x->link, err);
    if (result == 0) x->n_landed = x->n_sent;
    while (x->being_read)
        if (experts_poll(x, -1, err) < 0) return -1;
    return result;
}
