#include "gpuworker/weights/expert_cache.h"

#include <math.h>
#include <stdlib.h>

#include "shared/util.h"

/* A use counts half after so many tokens. One use then outweighs a long silence, as in LRU, but not
 * a habit. Rather than all heats falling, what a use adds keeps rising. */
#define HALF_LIFE_TOKENS 64.0
#define MEAN_LIFE_TOKENS (HALF_LIFE_TOKENS / M_LN2)
#define MOST_USE_HEAT 0x1p200

/* Ranking the experts anew takes about 40 ns for each. So the forecast is reviewed only once the
 * reads have replaced this part of the caches, which takes a hundred times as long; or else after
 * so many tokens. */
#define REVIEW_TURNOVERS (1.0 / 128)
#define REVIEW_TOKENS 32

#define EXPECTED_USES 0.5 /* in a sweep, from which on an expert is kept for it */

/* A sweep gives up such an expert only to keep the drive at work, for which this much will do. */
#define AMPLE_BACKLOG_BYTES (64 * MIB)

/* Copying so much takes a millisecond or more, beside which the host's part of a round is small. */
#define AMPLE_ROUND_BYTES (64 * MIB)

static double mean_use_rate(const struct expert_cache *x) {
    return (double)x->layout.model->n_choices / x->layout.model->n_experts;
}

static void on_read(void *expert) {
    expert_appraise(expert);
}

static void describe(const struct expert_layout *layout, struct expert *expert) {
    const struct expert_row *row = &layout->model->experts[expert->layer];
    struct residency *where = expert->where;
    *where = (struct residency){.slot_bytes = layout_slot_bytes(layout->model, expert->layer),
                                .n_tensors = KERN_EXPERT_MATRICES,
                                .on_read = on_read,
                                .owner = expert};
    for (uint32_t i = 0; i < KERN_EXPERT_MATRICES; i++) {
        where->extents[i] = row->tensors[i].extent;
        where->extents[i].offset += expert->index * row->stride_bytes[i];
        where->at[WORK_TIER_VRAM][i] = where->at[WORK_TIER_RAM][i] =
            layout_read_at(layout->model, expert->layer, i) + io_extent_lead(where->extents[i]);
    }
}

/* Ties are broken by a hair that gives each layer the same part of any budget. */
void experts_assume_rate(const struct expert_cache *x, struct expert *expert, double rate) {
    double place = expert->index * x->layout.model->n_expert_rows + expert->layer;
    rate *= 1 - 1e-6 * place / x->n_all;
    expert->heat = MEAN_LIFE_TOKENS * rate;
    expert->rate = forecast_rate(&x->forecast, expert - x->all);
}

/* They start as if all had been used alike. */
static void init_expert(struct expert_cache *x, struct residency *where, uint32_t layer,
                        uint32_t index) {
    struct expert *expert = &experts_of_layer(x, layer)[index];
    *expert = (struct expert){.where = where, .layer = layer, .index = index};
    experts_assume_rate(x, expert, mean_use_rate(x));
    describe(&x->layout, expert);
}

struct expert_cache *experts_new(const struct model *model, struct residency *rows,
                                 struct vram *vram, struct transfers *transfers) {
    struct expert_cache *x = xcalloc(1, sizeof *x);
    layout_init(&x->layout, model, NULL, transfers->backend->page_bytes);
    x->transfers = transfers;
    x->use_heat = x->pass_growth = 1;
    x->n_all = model_n_all_experts(model);
    x->all = xcalloc(x->n_all, sizeof *x->all);
    x->matrices = xcalloc(x->n_all, sizeof *x->matrices);
    x->sweep_uses = xcalloc(x->n_all, sizeof *x->sweep_uses);
    forecast_init(&x->forecast, x->n_all / model->n_experts, model->n_experts, model->n_choices);
    for (uint32_t i = 0; i < x->n_all; i++)
        init_expert(x, &rows[i], model->n_leading_dense + i / model->n_experts,
                    i % model->n_experts);
    for (int tier = 0; tier < WORK_N_MEMORIES; tier++)
        x->pools[tier] = xcalloc(x->layout.n_sizes, sizeof(struct slot_pool));
    for (int tier = 0; tier < WORK_N_MEMORIES; tier++)
        for (uint32_t size = 0; size < x->layout.n_sizes; size++)
            x->pools[tier][size] = (struct slot_pool){&x->layout,
                                                      tier,
                                                      size,
                                                      vram,
                                                      transfers,
                                                      .other = &x->pools[!tier][size],
                                                      .heat_per_rate = MEAN_LIFE_TOKENS,
                                                      .n_wanted_copies = model->n_choices};
    return x;
}

void experts_free(struct expert_cache *x) {
    if (!x) return;
    struct err ignored; /* whatever has failed has nothing under way */
    transfers_settle(x->transfers, &ignored);
    for (int tier = 0; tier < WORK_N_MEMORIES; tier++)
        for (uint32_t size = 0; size < x->layout.n_sizes; size++)
            slot_pool_fini(&x->pools[tier][size]);
    for (int tier = 0; tier < WORK_N_MEMORIES; tier++) free(x->pools[tier]);
    forecast_fini(&x->forecast);
    free(x->sweep_uses);
    free(x->matrices);
    free(x->all);
    free(x);
}

bool experts_are_all_in_ram(const struct expert_cache *x) {
    for (uint32_t size = 0; size < x->layout.n_sizes; size++)
        if (!slot_pool_has_all(&x->pools[WORK_TIER_RAM][size])) return false;
    return transfers_backlog_bytes(x->transfers, READ_GUESSED) == 0;
}

static void rescale_heats(struct expert_cache *x) {
    for (struct expert *expert = x->all; expert < x->all + x->n_all; expert++) {
        expert->heat /= x->use_heat;
        expert_appraise(expert);
    }
    x->use_heat = 1;
}

/* A copy that only passes through VRAM is not counted. */
static bool has_one_copy(const struct expert *expert) {
    return expert->in[WORK_TIER_VRAM].is_transient ||
           !expert->in[WORK_TIER_VRAM].slot != !expert->in[WORK_TIER_RAM].slot;
}

static void count_turnovers(struct expert_cache *x) {
    uint64_t all_bytes = x->budget_bytes[WORK_TIER_VRAM] + x->budget_bytes[WORK_TIER_RAM];
    x->unreviewed_turnovers += (double)x->pass_read_bytes / (double)all_bytes;
    x->pass_read_bytes = 0;
}

void experts_review_if_due(struct expert_cache *x) {
    if (x->is_whole || x->is_fixed) return;
    if (x->unreviewed_turnovers < REVIEW_TURNOVERS &&
        forecast_n_new_tokens(&x->forecast) < REVIEW_TOKENS)
        return;
    x->unreviewed_turnovers = 0;
    forecast_review(&x->forecast);
    if (experts_are_all_in_ram(x)) return;
    for (uint32_t i = 0; i < x->n_all; i++) {
        x->all[i].rate = forecast_rate(&x->forecast, i);
        expert_appraise(&x->all[i]);
    }
}

static void set_expected(struct expert *expert, bool is_expected) {
    if (expert->is_expected == is_expected) return;
    expert->is_expected = is_expected;
    if (has_one_copy(expert)) expert_appraise(expert);
}

static void set_sweep(struct expert_cache *x, bool is_sweep) {
    x->is_sweep = is_sweep;
    for (uint32_t size = 0; size < x->layout.n_sizes; size++)
        x->pools[WORK_TIER_VRAM][size].is_sweep = is_sweep;
}

/* RAM keeps enough for a layer's usual misses and the guesses beside them: a token's choices, and a
 * quarter of the further experts that a pass touches. With fewer, those push only copies out of
 * VRAM; in tests/worker/test_replay.c more only cost reads. A sweep goes in rounds instead. */
static void want_second_copies(struct expert_cache *x, double touched_part) {
    const struct model *model = x->layout.model;
    double n_further = x->is_sweep ? 0 : touched_part * model->n_experts - model->n_choices;
    for (uint32_t size = 0; size < x->layout.n_sizes; size++)
        x->pools[WORK_TIER_RAM][size].n_wanted_copies = model->n_choices + lround(n_further / 4);
}

void experts_begin_pass(struct expert_cache *x, uint32_t n_tokens) {
    if (x->is_whole) return; /* no use is counted, so none may fade */
    double touched_part = 1 - pow(1 - mean_use_rate(x), n_tokens);
    set_sweep(x, n_tokens > 1 && touched_part > 0.5);
    want_second_copies(x, touched_part);
    if (x->use_heat > MOST_USE_HEAT) rescale_heats(x);
    double lives = n_tokens / MEAN_LIFE_TOKENS;
    if (x->is_fixed) return;
    x->n_unranked_tokens += n_tokens;
    x->pass_use_heat = x->use_heat * expm1(lives) / lives;
    x->pass_growth = exp(lives);
    /* A prompt reads nearly every expert wherever it is, so it must not outweigh the answers. */
    x->pass_use_weight = fmin(MEAN_LIFE_TOKENS / n_tokens, 1);
    x->has_run = x->has_unsaved_uses = true;
    count_turnovers(x);
    for (uint32_t size = 0; size < x->layout.n_sizes; size++)
        x->pools[WORK_TIER_VRAM][size].heat_per_rate = x->use_heat * MEAN_LIFE_TOKENS;
    for (uint32_t i = 0; x->is_sweep && i < x->n_all; i++)
        set_expected(&x->all[i], n_tokens * experts_use_rate(x, &x->all[i]) >= EXPECTED_USES);
}

void experts_count_uses(struct expert_cache *x, uint32_t layer, const uint32_t *n_uses) {
    if (x->is_fixed) return;
    const struct model *model = x->layout.model;
    struct expert *row = experts_of_layer(x, layer);
    forecast_count(&x->forecast, layer - model->n_leading_dense, n_uses, x->pass_use_weight);
    for (uint32_t i = 0; i < model->n_experts; i++) {
        if (n_uses[i] == 0 && !x->is_sweep) continue;
        row[i].is_expected = false;
        uint32_t place = &row[i] - x->all;
        if (x->is_sweep)
            x->sweep_uses[place] += n_uses[i];
        else
            row[i].heat += n_uses[i] * x->pass_use_heat;
        row[i].rate = forecast_rate(&x->forecast, place);
        expert_appraise(&row[i]);
    }
}

void experts_end_pass(struct expert_cache *x, bool is_complete) {
    for (uint32_t i = 0; x->is_sweep && i < x->n_all; i++) {
        struct expert *expert = &x->all[i];
        if (is_complete) expert->heat += x->sweep_uses[i] * x->pass_use_heat;
        x->sweep_uses[i] = 0;
        expert->is_expected = false;
        for (int tier = 0; tier < WORK_N_MEMORIES; tier++) expert->in[tier].is_transient = false;
        expert_appraise(expert);
    }
    if (is_complete) x->use_heat *= x->pass_growth;
    x->pass_growth = 1;
    set_sweep(x, false);
}

double experts_use_rate(const struct expert_cache *x, const struct expert *expert) {
    return expert->heat / x->use_heat / MEAN_LIFE_TOKENS;
}

int experts_read(struct expert_cache *x, struct expert *expert, enum read_priority priority,
                 struct err *err) {
    struct slot *slot = slot_pool_cheapest(experts_pool(x, WORK_TIER_RAM, expert->layer)).slot;
    if (!slot || (slot_is_expected(slot) &&
                  transfers_backlog_bytes(x->transfers, priority) >= AMPLE_BACKLOG_BYTES))
        return 0;
    if (slot->expert && transfers_wait_for_copy(x->transfers, slot->expert->where->ticket, err) < 0)
        return -1;
    expert_place(expert, slot, x->is_sweep);
    x->pass_read_bytes += expert->where->slot_bytes;
    int result = transfers_read(x->transfers, expert->where, slot->region, priority, err);
    expert_appraise(expert);
    return result < 0 ? -1 : 1;
}

/* A slot more lets each later layer copy one more expert while the device computes. That is worth a
 * read if many layers are to come, and the present one is not waiting for the drive instead. */
static bool is_room_worth_a_read(const struct expert_cache *x, uint32_t layer) {
    return layer + KERN_STORAGE_FACTOR <= x->layout.model->n_layers &&
           transfers_backlog_bytes(x->transfers, READ_NEEDED) == 0;
}

/* Better another round than another read, in this sweep or after it, as long as the present layer
 * gets on. `round_bytes` are on their way already. */
static bool should_wait(const struct expert_cache *x, const struct expert *expert,
                        const struct slot *slot, uint64_t round_bytes) {
    if (slot_is_expected(slot)) return expert->is_expected || round_bytes > 0;
    bool would_lose = x->is_sweep && slot->expert && slot->kind == SLOT_ONLY_COPY &&
                      !slot->expert->in[WORK_TIER_VRAM].is_transient;
    return would_lose && !is_room_worth_a_read(x, expert->layer) &&
           (expert->is_expected || round_bytes >= AMPLE_ROUND_BYTES);
}

int experts_send(struct expert_cache *x, struct expert *const *batch, uint32_t count,
                 struct err *err) {
    if (count == 0) return 0;
    uint32_t layer = batch[0]->layer, n_placed = 0;
    struct slot_pool *pool = experts_pool(x, WORK_TIER_VRAM, layer);
    for (struct slot *slot; n_placed < count && (slot = slot_pool_cheapest(pool).slot);
         n_placed++) {
        if (should_wait(x, batch[0], slot, n_placed * batch[0]->where->slot_bytes)) break;
        expert_place(batch[n_placed], slot, x->is_sweep);
        expert_hold(batch[n_placed], WORK_TIER_VRAM, true);
    }
    if (n_placed == 0) return 0;

    struct activity copy = {TRACE_COPY_FROM_RAM, layer, n_placed * batch[0]->where->slot_bytes};
    if (transfers_begin(x->transfers, copy, err) < 0) return -1;
    for (uint32_t i = 0; i < n_placed; i++) {
        struct residency *where = batch[i]->where;
        if (transfers_copy(x->transfers, where, where->data[WORK_TIER_VRAM], err) < 0) return -1;
    }
    x->latest_ticket = batch[0]->where->ticket;
    return transfers_end(x->transfers, err) < 0 ? -1 : (int)n_placed;
}
