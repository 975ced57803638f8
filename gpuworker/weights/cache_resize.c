#include "gpuworker/weights/cache_resize.h"

#include <stdlib.h>
#include <string.h>

#include "gpuworker/weights/ceilings.h"
#include "shared/util.h"

enum {
    RANKING_TOKENS = 512, /* between two rankings, each of which takes about a millisecond */
    DRIFT_DIVISOR = 16,   /* this part of a tier must be of the wrong size before any of it moves */
    MAX_READS = 64,       /* experts on their way from storage while the caches are filled */
};

struct ranking {
    uint32_t count;
    struct expert **experts;
};

static int compare_heats(const void *left, const void *right) {
    const struct expert *a = *(struct expert *const *)left, *b = *(struct expert *const *)right;
    if (a->heat != b->heat) return a->heat > b->heat ? -1 : 1;
    return a < b ? -1 : 1;
}

/* Those of the layers that run, hottest first. The caller frees the list. */
static struct ranking rank(const struct expert_cache *x) {
    struct ranking r = {0, xcalloc(x->n_all, sizeof(struct expert *))};
    for (struct expert *expert = x->all; expert < x->all + x->n_all; expert++)
        if (x->layout.layers[expert->layer].runs) r.experts[r.count++] = expert;
    qsort(r.experts, r.count, sizeof(struct expert *), compare_heats);
    return r;
}

static uint32_t size_of(const struct expert_cache *x, const struct expert *expert) {
    return x->layout.layers[expert->layer].size;
}

/* Moves those that VRAM has slots for to the end. */
static void put_vram_last(const struct expert_cache *x, struct ranking r) {
    struct expert **last = xcalloc(r.count, sizeof(struct expert *));
    uint32_t n_seen[LAYOUT_MAX_ROWS] = {0}, n_first = 0, n_last = 0;
    for (uint32_t i = 0; i < r.count; i++) {
        uint32_t size = size_of(x, r.experts[i]);
        if (n_seen[size]++ < x->pools[WORK_TIER_VRAM][size].n_wanted_slots)
            last[n_last++] = r.experts[i];
        else
            r.experts[n_first++] = r.experts[i];
    }
    memcpy(r.experts + n_first, last, n_last * sizeof(struct expert *));
    free(last);
}

/* Counts the slots of each size for as many of the ranking as the tier's budget holds. However cold
 * a size is, a token's misses should be fetched in one round. */
static void allot(const struct expert_cache *x, enum work_tier tier, struct ranking r,
                  uint32_t *n_slots) {
    const struct expert_layout *layout = &x->layout;
    if (x->budget_bytes[tier] == 0) return;
    uint32_t least = layout->model->n_choices;
    while (least > 1 && layout_total_bytes(layout, tier, least) > x->budget_bytes[tier]) least--;
    uint64_t room_bytes = x->budget_bytes[tier] - layout_total_bytes(layout, tier, least);
    for (uint32_t i = 0; i < r.count; i++) {
        uint32_t size = size_of(x, r.experts[i]), count = n_slots[size];
        uint64_t cost_bytes = count < least ? 0
                                            : layout_bytes(layout, tier, size, count + 1) -
                                                  layout_bytes(layout, tier, size, count);
        if (cost_bytes > room_bytes) continue;
        room_bytes -= cost_bytes;
        n_slots[size]++;
    }
}

static bool has_drifted(const struct expert_cache *x, enum work_tier tier,
                        const uint32_t *n_slots) {
    uint64_t lacking_bytes = 0;
    for (uint32_t size = 0; size < x->layout.n_sizes; size++)
        lacking_bytes += sub_or_zero(n_slots[size], x->pools[tier][size].n_wanted_slots) *
                         x->layout.sizes[size].slot_bytes;
    return lacking_bytes > x->budget_bytes[tier] / DRIFT_DIVISOR;
}

/* Whether with these slots in RAM no expert would be left on storage, while some now are. */
static bool would_spare_storage(const struct expert_cache *x, const uint32_t *n_slots) {
    bool has_too_few = false;
    for (uint32_t size = 0; size < x->layout.n_sizes; size++) {
        uint32_t n_left =
            x->layout.sizes[size].n_experts - x->pools[WORK_TIER_VRAM][size].n_wanted_slots;
        if (n_slots[size] < n_left) return false;
        has_too_few |= x->pools[WORK_TIER_RAM][size].n_wanted_slots < n_left;
    }
    return has_too_few;
}

static int resize_pools(struct expert_cache *x, enum work_tier tier, const uint32_t *n_slots,
                        struct err *err) {
    if (transfers_settle(x->transfers, err) < 0) return -1;
    x->is_filled = false;
    for (uint32_t size = 0; size < x->layout.n_sizes; size++) {
        x->pools[tier][size].n_wanted_slots = n_slots[size];
        slot_pool_shrink(&x->pools[tier][size]);
    }
    return 0;
}

static int measure_pools(struct expert_cache *x, const bool must_change[WORK_N_MEMORIES],
                         struct err *err) {
    struct ranking r = rank(x);
    int result = 0;
    for (int tier = 0; result == 0 && tier < WORK_N_MEMORIES; tier++) {
        uint32_t n_slots[LAYOUT_MAX_ROWS] = {0};
        if (tier == WORK_TIER_RAM) put_vram_last(x, r);
        allot(x, tier, r, n_slots);
        if (must_change[tier] || has_drifted(x, tier, n_slots) ||
            (tier == WORK_TIER_RAM && would_spare_storage(x, n_slots)))
            result = resize_pools(x, tier, n_slots, err);
    }
    free(r.experts);
    x->n_unranked_tokens = 0;
    return result;
}

static int forget_skipped(struct expert_cache *x, struct err *err) {
    if (transfers_settle(x->transfers, err) < 0) return -1;
    for (struct expert *expert = x->all; expert < x->all + x->n_all; expert++)
        for (int tier = 0; tier < WORK_N_MEMORIES; tier++)
            if (!x->layout.layers[expert->layer].runs) expert_evict(expert, tier);
    return 0;
}

int cache_resize_shrink(struct expert_cache *x, const uint64_t budget_bytes[WORK_N_MEMORIES],
                        const bool *runs, struct err *err) {
    uint64_t old_weight_bytes = x->layout.weight_bytes;
    layout_init(&x->layout, x->layout.model, runs, x->transfers->backend->page_bytes);
    bool has_other_layers = x->layout.weight_bytes != old_weight_bytes;
    if (has_other_layers && forget_skipped(x, err) < 0) return -1;

    bool must_change[WORK_N_MEMORIES];
    for (int tier = 0; tier < WORK_N_MEMORIES; tier++) {
        must_change[tier] = has_other_layers || budget_bytes[tier] != x->budget_bytes[tier];
        x->budget_bytes[tier] = budget_bytes[tier];
    }
    if (!must_change[WORK_TIER_VRAM] && !must_change[WORK_TIER_RAM]) return 0;
    return measure_pools(x, must_change, err);
}

/* The slots of one size that a newcomer may have. */
struct vacancies {
    uint32_t n_empty;
    uint32_t n_second_copies; /* in RAM, of what VRAM has too */
};

static struct vacancies count_vacancies(const struct slot_pool *pool) {
    return (struct vacancies){slot_pool_n_empty(pool),
                              pool->tier == WORK_TIER_RAM ? slot_pool_n_spare_copies(pool) : 0};
}

static bool take_one(uint32_t *count) {
    return *count > 0 && (*count)-- > 0;
}

/* First come the hottest of those that no tier as fast has. If slots are left, they get second
 * copies of the coldest, which would be the first to leave VRAM. */
static struct ranking list_newcomers(const struct expert_cache *x, enum work_tier tier,
                                     enum work_tier slowest) {
    struct vacancies vacancies[LAYOUT_MAX_ROWS];
    for (uint32_t size = 0; size < x->layout.n_sizes; size++)
        vacancies[size] = count_vacancies(&x->pools[tier][size]);
    struct ranking all = rank(x), chosen = {0, xcalloc(x->n_all, sizeof(struct expert *))};
    for (uint32_t i = 0; i < all.count; i++) {
        struct vacancies *v = &vacancies[size_of(x, all.experts[i])];
        if (expert_tier(all.experts[i]) > tier && expert_tier(all.experts[i]) <= slowest &&
            (take_one(&v->n_empty) || take_one(&v->n_second_copies)))
            chosen.experts[chosen.count++] = all.experts[i];
    }
    for (uint32_t i = all.count; slowest == WORK_TIER_STORAGE && i-- > 0;) {
        struct expert *expert = all.experts[i];
        if (expert_tier(expert) < tier && !expert_is_in(expert, tier) &&
            take_one(&vacancies[size_of(x, expert)].n_empty))
            chosen.experts[chosen.count++] = expert;
    }
    free(all.experts);
    return chosen;
}

struct filling {
    enum work_tier tier;
    struct ranking newcomers;
    uint32_t n_started, n_done; /* those between are held in RAM */
};

static int bring_next(struct expert_cache *x, struct filling *f, struct err *err) {
    for (; f->n_started < min_u64(f->newcomers.count, f->n_done + MAX_READS); f->n_started++) {
        struct expert *expert = f->newcomers.experts[f->n_started];
        int has_slot =
            expert_is_in(expert, WORK_TIER_RAM) ? 1 : experts_read(x, expert, READ_NEEDED, err);
        if (has_slot < 0) return -1;
        if (!has_slot) break;
        expert_hold(expert, WORK_TIER_RAM, true);
    }
    struct expert *expert = f->newcomers.experts[f->n_done];
    if (transfers_wait_for_read(x->transfers, expert->where, err) < 0) return -1;
    if (f->tier == WORK_TIER_VRAM && experts_send(x, &expert, 1, err) < 0) return -1;
    expert_release(expert);
    f->n_done++;
    return 0;
}

/* What the caches lack of what they could hold; it falls to about 0 as they are filled. */
static uint64_t count_empty_bytes(const struct expert_cache *x) {
    uint64_t total = 0;
    for (int tier = 0; tier < WORK_N_MEMORIES; tier++)
        for (uint32_t size = 0; size < x->layout.n_sizes; size++)
            total += slot_pool_n_empty(&x->pools[tier][size]) * x->layout.sizes[size].slot_bytes;
    return total;
}

/* While some experts stay on storage anyway, a pass that waits is not held up for guesses from
 * there: its own misses fill the slots. */
static enum work_tier slowest_source(const struct expert_cache *x, bool is_awaited) {
    uint64_t n_stored = 0;
    for (uint32_t size = 0; size < x->layout.n_sizes; size++)
        n_stored += sub_or_zero(x->layout.sizes[size].n_experts,
                                x->pools[WORK_TIER_VRAM][size].n_wanted_slots +
                                    x->pools[WORK_TIER_RAM][size].n_wanted_slots);
    return n_stored && x->has_run && is_awaited ? WORK_TIER_RAM : WORK_TIER_STORAGE;
}

static int fill_tier(struct expert_cache *x, enum work_tier tier, uint64_t total_bytes,
                     const struct progress *progress, struct err *err) {
    struct filling f = {.tier = tier,
                        .newcomers = list_newcomers(x, tier, slowest_source(x, !progress))};
    int result = 0;
    while (result == 0 && f.n_done < f.newcomers.count) {
        if (progress && f.n_done % MAX_READS == 0)
            result =
                progress_report(progress, total_bytes - count_empty_bytes(x), total_bytes, err);
        if (result == 0) result = bring_next(x, &f, err);
    }
    while (f.n_done < f.n_started) expert_release(f.newcomers.experts[f.n_done++]);
    free(f.newcomers.experts);
    return result;
}

int cache_resize_fill(struct expert_cache *x, const struct progress *progress, struct err *err) {
    if (x->is_filled) return 0;
    for (int tier = 0; tier < WORK_N_MEMORIES; tier++)
        for (uint32_t size = 0; size < x->layout.n_sizes; size++)
            if (slot_pool_grow(&x->pools[tier][size], progress, err) < 0) return -1;
    uint64_t total_bytes = count_empty_bytes(x);
    for (int tier = 0; tier < WORK_N_MEMORIES; tier++)
        if (transfers_settle(x->transfers, err) < 0 ||
            fill_tier(x, tier, total_bytes, progress, err) < 0)
            return -1;

    x->is_filled = x->is_whole = true;
    for (uint32_t i = 0; x->is_whole && i < x->n_all; i++) {
        const struct expert *expert = &x->all[i];
        if (!x->layout.layers[expert->layer].runs) continue;
        x->is_whole = expert_is_in(expert, experts_near(x));
        if (x->is_whole) x->matrices[i] = expert_matrices(expert, experts_near(x));
    }
    return 0;
}

int cache_resize_rebalance(struct expert_cache *x, struct err *err) {
    static const bool none_must_change[WORK_N_MEMORIES];
    if (!x->is_whole && x->layout.n_sizes > 1 && x->n_unranked_tokens >= RANKING_TOKENS &&
        measure_pools(x, none_must_change, err) < 0)
        return -1;
    return cache_resize_fill(x, NULL, err);
}

int cache_resize_measure(struct expert_cache *x, double *h2d_gb_s, struct err *err) {
    if (cache_resize_fill(x, NULL, err) < 0 || transfers_settle(x->transfers, err) < 0) return -1;
    if (x->is_whole || experts_near(x) != WORK_TIER_VRAM) return 0;
    const struct vram_block *block =
        slot_pool_lend(experts_pool(x, WORK_TIER_VRAM, 0)); /* never skipped */
    x->is_filled = false;
    if (ceiling_h2d(x->transfers, NULL, block, CEILING_H2D_S, h2d_gb_s, err) < 0) return -1;
    return cache_resize_fill(x, NULL, err);
}
