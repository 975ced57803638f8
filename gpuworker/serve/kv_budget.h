/* How much of the runner's memory a program's sequences may have for each kind of state, and when
 * they give some back. */
#ifndef NTX_GPUWORKER_SERVE_KV_BUDGET_H
#define NTX_GPUWORKER_SERVE_KV_BUDGET_H

#include "gpuworker/serve/runner.h"
#include "gpuworker/state/cache.h"

struct kv_budget {
    struct runner *runner;
    enum work_role role;
    struct cache *cache; /* this and the stores from kv_budget_open to kv_budget_close */
    struct kv_loan {
        struct kv_budget *budget;
        struct store *store; /* NULL for a kind that the program lacks */
        uint64_t size_bytes;
        uint32_t n_peak; /* the most pages in use since the last tidying */
    } loans[STATE_N_KINDS];
    uint64_t tidy_ns; /* when kv_budget_tidy is due, or UINT64_MAX */
};

void kv_budget_init(struct kv_budget *k, struct runner *runner, enum work_role role);

/* Makes the cache if there is none. A program's state is known only once it is loaded. */
int kv_budget_open(struct kv_budget *k, struct err *err);
/* Frees the cache, but does not tell the runner. */
void kv_budget_close(struct kv_budget *k);

/* For the cache's calls. They hold until weights next move. */
struct cache_limits kv_budget_limits(const struct kv_budget *k);

/* Call it while sequences have taken pages, so that those are given back later. */
void kv_budget_note_use(struct kv_budget *k);

/* Drops idle prefixes until those of both programs fit in so much host memory. */
void kv_budget_cap_spill(struct kv_budget *k, uint64_t host_bytes);

/* Gives back memory that has not been needed for a while, a little at a time. */
int kv_budget_tidy(struct kv_budget *k, struct err *err);
/* Gives back at once all that it can. */
int kv_budget_shed(struct kv_budget *k, struct err *err);

/* Adds its part to the bytes, and if it is the target's, sets the counts. */
void kv_budget_add_stats(const struct kv_budget *k, struct work_stats *stats);

#endif
