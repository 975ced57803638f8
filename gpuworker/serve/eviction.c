#include "gpuworker/serve/eviction.h"

/* A frontend sends its next step within milliseconds, unless it is suspended, or waits for a slow
 * reader. This allows for a very busy machine. */
#define STALL_NS UINT64_C(2000000000)

static bool holds_pages(const struct sequence *seq) {
    return seq->tables[STATE_PAGED].end > 0;
}

static bool is_busy(const struct sequence *seq, uint64_t heard_ns) {
    return sequence_n_unevaluated(seq) || heard_ns < seq->active_ns + STALL_NS;
}

/* A target's sequence rests while its draft's works, and the other way round. They share a ticket.
 */
static bool has_stalled(const struct sequence *seq, struct cache *other, uint64_t heard_ns) {
    if (is_busy(seq, heard_ns)) return false;
    for (uint32_t i = 0; other && i < CACHE_MAX_SEQUENCES; i++) {
        const struct sequence *twin = cache_find(other, 0, i);
        if (twin && twin->rank.ticket == seq->rank.ticket && is_busy(twin, heard_ns)) return false;
    }
    return true;
}

static bool gives_way(const struct sequence *seq, const struct eviction_need *need) {
    if (need->is_optional) return seq->rank.is_background && !need->rank.is_background;
    return !rank_is_above(seq->rank, need->rank);
}

int eviction_choose(const struct kv_budget budgets[WORK_N_ROLES], enum work_role role,
                    const struct eviction_need *need) {
    int victim = -1;
    struct rank lowest = {0};
    bool is_victim_stalled = false;
    for (int i = 0; i < CACHE_MAX_SEQUENCES; i++) {
        const struct sequence *seq = cache_find(budgets[role].cache, 0, (uint32_t)i);
        if (!seq || seq == need->seq || (need->seq && !holds_pages(seq))) continue;
        bool is_stalled = has_stalled(seq, budgets[!role].cache, need->heard_ns);
        if (!is_stalled && (is_victim_stalled || !gives_way(seq, need))) continue;
        if (is_stalled == is_victim_stalled && rank_is_above(seq->rank, lowest)) continue;
        victim = i;
        lowest = seq->rank;
        is_victim_stalled = is_stalled;
    }
    return victim;
}

bool eviction_do_others_hold_pages(struct cache *cache, const struct sequence *seq) {
    for (uint32_t i = 0; i < CACHE_MAX_SEQUENCES; i++) {
        const struct sequence *other = cache_find(cache, 0, i);
        if (other && other != seq && holds_pages(other)) return true;
    }
    return false;
}
