/* Whose sequence is closed when a request finds no room. This reads no clock.
 *
 * Sequences are ranked: the foreground first, and then by age, which they keep when they are opened
 * again. A request takes room only from those that rank lower or have stalled, and any one sequence
 * fits alone. So the first always finishes, and no two can evict each other in turn. */
#ifndef NTX_GPUWORKER_SERVE_EVICTION_H
#define NTX_GPUWORKER_SERVE_EVICTION_H

#include "gpuworker/serve/kv_budget.h"

static inline bool rank_is_above(struct rank a, struct rank b) {
    return a.is_background != b.is_background ? b.is_background : a.ticket < b.ticket;
}

struct eviction_need {
    const struct sequence *seq; /* NULL if it is a sequence that is needed, and not pages */
    struct rank rank;
    bool is_optional;  /* it is only for speed, and no reason to evict one of its own class */
    uint64_t heard_ns; /* all requests that came before then have been seen */
};

/* The index of the victim in that role's cache, or -1: the lowest of the stalled, else the lowest.
 */
int eviction_choose(const struct kv_budget budgets[WORK_N_ROLES], enum work_role role,
                    const struct eviction_need *need);

/* Whether `seq` has anybody to wait for. */
bool eviction_do_others_hold_pages(struct cache *cache, const struct sequence *seq);

#endif
